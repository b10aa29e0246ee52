"""Whether generated answers are right."""

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.utils.tensorboard import SummaryWriter

from blt_reasoner.answers import is_correct
from blt_reasoner.callbacks.diagnostic import Columns, Diagnostic, verbatim
from blt_reasoner.evaluation import Evaluation
from blt_reasoner.statistics import proportion


class AnswerAccuracy(Diagnostic):
    """Logs `accuracy`, its 95% interval `accuracy_low` to `accuracy_high`, `accuracy_swapped` and `problems`.

    Args:
        examples: How many generated solutions to show beside the gold ones, as `solutions`.
    """

    def __init__(self, examples: int = 4) -> None:
        self.examples = examples
        self.shown: list[str] = []

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_validation_start(trainer, pl_module)
        self.shown = []

    def measure(self, evaluation: Evaluation) -> Columns:
        problems = evaluation.batch.problems
        own, swapped = evaluation.reading.own_and_swapped_texts()
        for row in range(min(self.examples - len(self.shown), evaluation.batch.count)):
            parts = {"Question": problems[row].question, "Gold": problems[row].solution, "Generated": own[row]}
            parts |= {"With another problem's slots": swapped[row]} if swapped else {}
            self.shown.append("\n\n".join(f"**{name}**\n\n{verbatim(text)}" for name, text in parts.items()))
        return {
            name: torch.tensor([is_correct(text, p.answer) for text, p in zip(texts, problems, strict=True)]).to(
                evaluation.reading.model.device, torch.long
            )
            for name, texts in (("own", own), ("swapped", swapped))
            if texts is not None
        }

    def figures(self, columns: Columns) -> dict[str, float]:
        total = len(columns["own"])
        accuracy, low, high = proportion(int(columns["own"].sum()), total)
        figures = {"accuracy": accuracy, "accuracy_low": low, "accuracy_high": high, "problems": total}
        return figures | ({"accuracy_swapped": int(columns["swapped"].sum()) / total} if "swapped" in columns else {})

    def show(self, columns: Columns, writer: SummaryWriter, stage: str, step: int) -> None:
        writer.add_text(f"{stage}/solutions", "\n\n---\n\n".join(self.shown), step)
