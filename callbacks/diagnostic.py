"""What the diagnostics share: values are kept row by row, and figures come from the whole split in order.

That is why no figure depends on the batch size or on the number of ranks.
"""

import textwrap
from collections.abc import Iterable
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from blt_reasoner.evaluation import Evaluation

Columns = dict[str, Tensor]
ON_THE_BAR = "spread", "swap_gap", "accuracy", "accuracy_swapped"


class Rows(Metric):
    """Named columns from all ranks, sorted by `place`. Rows whose place is −1 are dropped."""

    full_state_update = False

    def __init__(self, names: Iterable[str]) -> None:
        super().__init__()
        self.names = list(names)
        for name in self.names:
            self.add_state(name, [], dist_reduce_fx="cat")

    def update(self, columns: Columns) -> None:
        for name, values in columns.items():
            getattr(self, name).append(values)

    def compute(self) -> Columns:
        places, order = dim_zero_cat(self.place).sort(stable=True)  # type: ignore[arg-type]
        return {name: dim_zero_cat(getattr(self, name))[order[places >= 0]] for name in self.names}


class Diagnostic(Callback):
    """Logs `val/NAME` in validation and `test/NAME` in a test."""

    rows: Rows | None = None

    def measure(self, evaluation: Evaluation) -> Columns:
        """Values for the batch's rows; none if the diagnostic does not apply. `place` defaults to the rows'."""
        raise NotImplementedError

    def figures(self, columns: Columns) -> dict[str, Any]:
        raise NotImplementedError

    def show(self, columns: Columns, writer: SummaryWriter, stage: str, step: int) -> None:
        """Add pictures or text."""

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.rows = None

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *args: Any, **kwargs: Any
    ) -> None:
        if trainer.sanity_checking:
            return
        with trainer.precision_plugin.forward_context():
            columns = self.measure(outputs)
        if columns:
            columns = {"place": outputs.places()} | columns
            if self.rows is None:
                self.rows = Rows(columns).to(pl_module.device)
            self.rows.update(columns)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.rows is None:
            return
        # torchmetrics turns a column of one value into a scalar.
        columns = {name: torch.atleast_1d(values) for name, values in self.rows.compute().items()}
        stage, self.rows = "test" if trainer.testing else "val", None
        for name, value in self.figures(columns).items():
            pl_module.log(f"{stage}/{name}", float(value), prog_bar=name in ON_THE_BAR, sync_dist=True)
        for writer in writers(trainer):
            self.show(columns, writer, stage, trainer.global_step)

    def on_test_start(self, *args: Any) -> None:
        self.on_validation_start(*args)

    def on_test_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self.on_validation_batch_end(*args, **kwargs)

    def on_test_epoch_end(self, *args: Any) -> None:
        self.on_validation_epoch_end(*args)


def writers(trainer: Trainer) -> list[SummaryWriter]:
    """TensorBoard's writers, on the first rank only."""
    loggers = trainer.loggers if trainer.is_global_zero else []
    return [logger.experiment for logger in loggers if isinstance(logger, TensorBoardLogger)]


def verbatim(text: str) -> str:
    """TensorBoard renders Markdown, which would mangle `2*3*4` and `#### 24`. Indented text stays as it is."""
    lines = (textwrap.fill(line, 120, break_on_hyphens=False) for line in text.splitlines())  # the page wraps none
    return textwrap.indent("\n".join(lines), "    ")
