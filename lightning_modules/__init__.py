from blt_reasoner.lightning_modules.reasoner import ReasonerLightningModule

__all__ = ["ReasonerLightningModule"]
