"""LightningCLI makes a command of each trainer method, so the product's own commands are methods here."""

from itertools import count
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from blt_reasoner.audit import audit
from blt_reasoner.callbacks import PredictionWriter
from blt_reasoner.datamodules import GSM8KDataModule
from blt_reasoner.errors import ReasonerError
from blt_reasoner.exports import export
from blt_reasoner.lightning_modules import ReasonerLightningModule
from blt_reasoner.lightning_modules.checkpoint import read_checkpoint
from blt_reasoner.precision import autocast


class CommandTrainer(Trainer):
    def predict(  # type: ignore[override]
        self,
        model: ReasonerLightningModule,
        datamodule: GSM8KDataModule,
        ckpt_path: str | None = None,
        output: str | None = None,
    ) -> None:
        """Answer questions, one JSON line each.

        Args:
            ckpt_path: A checkpoint, or a folder of runs for its newest.
            output: The file to write, or to replace. By default predictions.jsonl, numbered if that exists.
        """
        output = output or _unused("predictions", ".jsonl")
        path, source = Path(output).resolve(), Path(datamodule.name)
        among_data = path.parent == source and path.stem.lower() in ("train", "valid", "validation", "test")
        if path.is_dir() or path == source or among_data or path.suffix == ".ckpt":
            raise ReasonerError(f"--output {output} is a folder, a checkpoint or the data. Name a new file.")
        self.callbacks.append(PredictionWriter(output))  # type: ignore[attr-defined]
        super().predict(model, datamodule=datamodule, ckpt_path=ckpt_path, return_predictions=False)
        self.print(f"Wrote {output}")

    def audit(
        self,
        model: ReasonerLightningModule,
        datamodule: GSM8KDataModule,
        ckpt_path: str | None = None,
        output: str | None = None,
    ) -> None:
        """Test whether a checkpoint's slots matter, and write a report.

        Args:
            ckpt_path: A checkpoint, or a folder of runs for its newest.
            output: The folder for report.html and audit.json. By default audit, numbered if that exists.
        """
        output = output or _unused("audit")
        datamodule.load_state_dict(_restore(model, ckpt_path).get("GSM8KDataModule", datamodule.state_dict()))
        datamodule.model, device = model.to(self.strategy.root_device).eval().model, self.strategy.root_device
        batches = list(datamodule.scoring_dataloader())
        Path(output).mkdir(parents=True, exist_ok=True)
        with autocast(device, self.precision):
            result = audit(model.model, batches, progress=self.progress_bar_callback is not None)
        result.findings.update(checkpoint=ckpt_path, source=datamodule.name)
        result.write(output)
        print(f"{result.summary()}\n\nWrote {Path(output, 'report.html')} and {Path(output, 'audit.json')}")

    def export(
        self,
        model: ReasonerLightningModule,
        datamodule: GSM8KDataModule,
        ckpt_path: str | None = None,
        output: str = "export",
    ) -> None:
        """Write a checkpoint as a folder for `Reasoner.from_pretrained`.

        Args:
            ckpt_path: A checkpoint, or a folder of runs for its newest.
            output: The folder to write. It must be new or empty.
        """
        _restore(model, ckpt_path)
        export(model.model, output)
        print(f"Wrote {output}")


def _unused(stem: str, suffix: str = "") -> str:
    names = (f"{stem}-{number}{suffix}" if number > 1 else stem + suffix for number in count(1))
    return next(name for name in names if not Path(name).exists())


def _restore(module: ReasonerLightningModule, path: str | None) -> dict[str, Any]:
    checkpoint = read_checkpoint(str(path))
    module.on_load_checkpoint(checkpoint)
    module.load_state_dict(checkpoint["state_dict"])
    return checkpoint
