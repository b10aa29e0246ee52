"""Keeps `last.ckpt` and `best.ckpt`, and saves before giving way to SIGTERM or Ctrl-C."""

import logging
import os
import signal
import threading
import time
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from blt_reasoner import ranks
from blt_reasoner.errors import ReasonerError, first_line, require_at_least

log = logging.getLogger(__name__)
LAST, BEST = "last.ckpt", "best.ckpt"


class Checkpoints(Checkpoint):
    """Saves `last.ckpt` at intervals, after each validation, on SIGTERM or Ctrl-C, and at the end.

    `best.ckpt` has the highest validation accuracy and, among equals, the lowest NLL.

    Args:
        every_n_seconds: Save when this long has passed since the last save.
        every_n_steps: Also save at multiples of this many optimiser steps.
    """

    def __init__(self, every_n_seconds: float = 300.0, every_n_steps: int | None = None) -> None:
        require_at_least(0, every_n_seconds=every_n_seconds)
        require_at_least(1, every_n_steps=every_n_steps)
        self.every_n_seconds, self.every_n_steps = every_n_seconds, every_n_steps
        self.last_model_path = self.best_model_path = ""
        self.best_score: list[float] | None = None
        self.signal = 0

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        last = Path(str(trainer.log_dir), LAST).resolve()
        resuming = trainer.ckpt_path is not None and Path(trainer.ckpt_path).resolve() == last
        foreign = last.exists() and not resuming and str(last) != self.last_model_path
        if trainer.strategy.broadcast(foreign and not trainer.fast_dev_run):  # type: ignore[attr-defined]
            raise ReasonerError(f"{last} belongs to another run. Resume from it, or use another default_root_dir.")
        self.last_model_path, self.best_model_path = str(last), str(last.with_name(BEST))
        if not trainer.strategy.broadcast(last.with_name(BEST).exists()):
            self.best_score = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.step, self.saved_at, self.signal = trainer.global_step, time.monotonic(), 0
        if threading.current_thread() is threading.main_thread():
            # In place of Lightning's handling, which does not save. Lightning restores the original handlers.
            for number in signal.SIGTERM, signal.SIGINT:
                signal.signal(number, self._note_signal)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        if trainer.global_step == self.step:
            return  # gradients are accumulating, and a checkpoint would not hold them
        self.step = trainer.global_step
        due = time.monotonic() - self.saved_at >= self.every_n_seconds
        self._save_or_stop(trainer, due or bool(self.every_n_steps and self.step % self.every_n_steps == 0))

    def on_validation_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        if self._between_steps(trainer) and not trainer.should_stop:
            self._save_or_stop(trainer, due=False)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit" or trainer.sanity_checking:
            return
        logged = trainer.callback_metrics
        score = [float(logged.get("val/accuracy", 0)), -float(logged.get("val/nll", 0))]
        paths = [self.last_model_path] if self._between_steps(trainer) else []
        if self.best_score is None or score >= self.best_score:
            self.best_score = score
            paths.append(self.best_model_path)
        self._save(trainer, *paths)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.interrupted:
            self._save_or_stop(trainer, due=True, ended=True)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """A validation that was cut short starts again from its first row, not from where it stood."""
        progress = checkpoint.get("loops", {}).get("fit_loop", {}).get("epoch_loop.val_loop.batch_progress")
        if progress and trainer.validating:
            progress["current"] = dict.fromkeys(progress["current"], 0)

    def state_dict(self) -> dict[str, Any]:
        return {"best_score": self.best_score}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best_score = state_dict["best_score"]

    def _note_signal(self, number: int, frame: Any) -> None:
        self.signal = number
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a second Ctrl-C does not wait

    def _between_steps(self, trainer: Trainer) -> bool:
        return trainer.state.fn == "fit" and not trainer.sanity_checking and not trainer.fit_loop._should_accumulate()

    def _save_or_stop(self, trainer: Trainer, due: bool, ended: bool = False) -> None:
        """Ranks decide together: one that saved or stopped alone would leave the others waiting."""
        votes = [due, self.signal == signal.SIGTERM, self.signal == signal.SIGINT]
        due, terminated, interrupted = ranks.total(torch.tensor(votes).long().to(trainer.strategy.root_device)).tolist()
        stop = terminated or interrupted
        if due or stop:
            self._save(trainer, self.last_model_path)
        if stop and (ended or not trainer.should_stop):  # a resumed run would not make up the last validation
            if trainer.is_global_zero:
                cause = "SIGTERM" if terminated else "Ctrl-C"
                log.warning(f"\nStopped by {cause} after step {trainer.global_step}. Saved {self.last_model_path}")
            raise SystemExit(128 + (signal.SIGTERM if terminated else signal.SIGINT))

    def _save(self, trainer: Trainer, *paths: str) -> None:
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        # `trainer.save_checkpoint` writes in the system's temporary folder and moves the file, which is not
        # atomic across file systems.
        checkpoint, failure = trainer._checkpoint_connector.dump_checkpoint(weights_only=False), ""
        for path in paths if trainer.is_global_zero else ():
            try:
                _write(checkpoint, Path(path))
            except (OSError, RuntimeError) as error:  # torch wraps the system's error in its own
                cause = first_line(error.__context__ or error)
                failure = f"Could not write {path}: {cause}. Earlier checkpoints are whole; free some space and resume."
        if failure := trainer.strategy.broadcast(failure):
            raise ReasonerError(failure)
        self.saved_at = time.monotonic()


def _write(checkpoint: dict[str, Any], path: Path) -> None:
    """Whenever the process dies, `path` holds either the old checkpoint or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            torch.save(checkpoint, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
