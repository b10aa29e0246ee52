"""The terminal's progress bar."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import TQDMProgressBar

SHORT_NAMES = {
    "train/loss": "loss",
    "train/acc_z2y": "z2y",
    "val/accuracy": "acc",
    "val/accuracy_swapped": "swapped",
    "val/swap_gap": "gap",
    "val/spread": "spread",
}


class ProgressBar(TQDMProgressBar):
    """Short names, so that the loss and the main diagnostics fit on a line."""

    BAR_FORMAT = "{l_bar}{bar}| {n_fmt}/{total_fmt} {elapsed}<{remaining}{postfix}"

    def get_metrics(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, Any]:
        metrics = super().get_metrics(trainer, pl_module)
        ours = {short: f"{metrics.pop(tag):.2f}" for tag, short in SHORT_NAMES.items() if tag in metrics}
        return ours | {name: value for name, value in metrics.items() if name != "v_num"}

    @property
    def total_train_batches(self) -> int | float:
        """Of this epoch, which `max_steps` may cut short."""
        trainer, total = self.trainer, super().total_train_batches
        if trainer.max_steps < 0:
            return total
        left = (trainer.max_steps - trainer.global_step) * trainer.accumulate_grad_batches
        return min(total, trainer.fit_loop.epoch_loop.batch_progress.current.completed + left)
