"""Makes sure that the last figures of a run describe its last weights."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer


class FinalValidation(Callback):
    """Lightning validates when a run is asked to stop, but not when it runs out of steps or epochs."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.every_n_epochs = trainer.check_val_every_n_epoch

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
        if trainer.global_step == trainer.max_steps or (last_epoch and trainer.is_last_batch):
            trainer.should_stop = True
        if trainer.should_stop and self.every_n_epochs is not None:
            trainer.check_val_every_n_epoch = 1

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.check_val_every_n_epoch = self.every_n_epochs
