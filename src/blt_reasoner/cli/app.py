"""LightningCLI, with settings restored from a checkpoint and with the product's defaults."""

import json
import logging
import os
import shlex
import shutil
import sys
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar as BarBase
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI, SaveConfigCallback
from lightning.pytorch.loggers import TensorBoardLogger

from blt_reasoner.callbacks import Checkpoints, ProgressBar
from blt_reasoner.callbacks.checkpoints import LAST
from blt_reasoner.cli.runs import check_source, find_checkpoint, with_shipped_configs
from blt_reasoner.cli.trainer import CommandTrainer
from blt_reasoner.datamodules import GSM8KDataModule
from blt_reasoner.errors import ReasonerError
from blt_reasoner.lightning_modules import ReasonerLightningModule
from blt_reasoner.lightning_modules.checkpoint import KEY, read_checkpoint
from blt_reasoner.precision import default_precision

CONFIG = "config.yaml"
NEEDLESS_WARNINGS = (
    ".*does not have many workers",  # batches are text
    ".*Using `DistributedSampler` with the dataloaders",  # ours repeats no row
    "Total length of `list` across ranks is zero",  # validation was turned off
    ".*is smaller than the logging interval",  # steps are counted across epochs
    ".*Couldn't infer the batch indices",
    ".*configure_optimizers` will be overridden",  # the user asked for that
    ".*isinstance\\(treespec, LeafSpec\\)",
    ".*is not supported by the model summary",
)


def run(words: list[str]) -> None:
    transformers.logging.disable_progress_bar()
    logging.getLogger("lightning.pytorch.utilities.rank_zero").addFilter(lambda r: "Tip:" not in r.getMessage())
    for message in NEEDLESS_WARNINGS:
        warnings.filterwarnings("ignore", message)
    ReasonerCLI(
        ReasonerLightningModule,
        GSM8KDataModule,
        trainer_class=CommandTrainer,
        trainer_defaults={"default_root_dir": "runs", "log_every_n_steps": 10, "num_sanity_val_steps": 0},
        save_config_callback=SaveRunConfig if words[0] == "fit" else None,
        seed_everything_default=0,
        parser_kwargs={"prog": "blt-reasoner"},
        load_from_checkpoint_support=False,  # the modules save their own settings, as plain values
        args=with_shipped_configs(words),
    )


class SaveRunConfig(SaveConfigCallback):
    """Saves once training starts, so that a run that is refused overwrites nothing."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        pass

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        path = Path(str(trainer.log_dir), CONFIG)
        if trainer.is_global_zero:
            config = self.config.clone()
            config.update(None, "ckpt_path")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.with_suffix(".partial").write_text(self.parser.dump(config, skip_none=False), encoding="utf-8")
            path.with_suffix(".partial").replace(path)


class ReasonerCLI(LightningCLI):
    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        """Only the command in hand, since building each one's parser takes time."""
        return {self.command: {"model", "datamodule", "dataloaders", "train_dataloaders", "val_dataloaders"}}

    def __init__(self, *classes: Any, args: list[str], **options: Any) -> None:
        self.command, self.words = args[0], args
        self.checkpoint: Path | None = None
        self.trained_in: str | None = None
        self.source_given = False
        super().__init__(*classes, **options)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        if self.command == "fit":
            parser.add_class_arguments(Checkpoints, "checkpoints")

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        """A checkpoint's settings go underneath the user's, where Lightning would put them on top."""
        self.config = parser.parse_args(self.words)
        given = self.config[self.command]
        self.checkpoint = find_checkpoint(given.ckpt_path and str(given.ckpt_path), given.trainer.default_root_dir)
        if self.checkpoint is not None:
            saved, earlier = read_checkpoint(self.checkpoint), self.checkpoint.with_name(CONFIG)
            self.trained_in = saved[KEY]["precision"]
            run_config = ["--config", str(earlier)] if self.command == "fit" and earlier.is_file() else []
            settings = {"model": saved["hyper_parameters"], "data": saved.get("datamodule_hyper_parameters", {})}
            restored = [*run_config, "--config", json.dumps(settings)]
            self.config = parser.parse_args([self.command, *restored, *self.words[1:]])
            self.source_given = given.data.source == self.config[self.command].data.source
            if self.command == "fit" and "source" in settings["data"]:
                check_source(settings["data"]["source"], self.config.fit.data.source, self.words)
        elif self.command != "fit":
            raise ReasonerError(f"{self.command} needs --ckpt_path: a checkpoint, or a folder of runs for its newest.")
        self.config[self.command].ckpt_path = self.checkpoint and str(self.checkpoint)

    def _parse_ckpt_path(self) -> None:
        """Done in `parse_arguments`."""

    def before_instantiate_classes(self) -> None:
        trainer = self.config[self.command].trainer
        if trainer.precision is None:
            gpu = trainer.accelerator in ("auto", "gpu", "cuda") and torch.cuda.is_available()
            cpu = trainer.accelerator == "cpu" or not torch.accelerator.is_available()
            best = default_precision("cuda" if gpu else "cpu" if cpu else "other")
            trainer.precision = "32-true" if self.trained_in == "32-true" else best

    def instantiate_trainer(self, **overrides: Any) -> Trainer:
        config = self.config_init[self.command]
        trainer, callbacks = config.trainer, config.trainer.callbacks or []
        callbacks = list(callbacks) if isinstance(callbacks, list) else [callbacks]
        if trainer.enable_progress_bar is not False and not any(isinstance(c, BarBase) for c in callbacks):
            callbacks.append(ProgressBar())
        saving = self.command == "fit" and trainer.enable_checkpointing is not False
        if saving and not any(isinstance(callback, Checkpoints) for callback in callbacks):
            callbacks.append(config.checkpoints)
        if trainer.logger in (None, True):
            trainer.logger = self.command in ("fit", "validate", "test") and self._logger(trainer.default_root_dir)
        return super().instantiate_trainer(callbacks=callbacks, **overrides)

    def _logger(self, root: str) -> TensorBoardLogger:
        """A resumed run goes on in its own folder. Any other gets a new one."""
        last = self.checkpoint.resolve() if self.command == "fit" and self.checkpoint else None
        resuming = last is not None and last.name == LAST and last.is_relative_to(Path(root).resolve())
        version = str(last.parent.relative_to(Path(root).resolve())) if last and resuming else None
        return TensorBoardLogger(root, name="", version=version, default_hp_metric=False)

    def before_test(self) -> None:
        self.datamodule.score_trained_rows = self.source_given

    def after_fit(self) -> None:
        self._print_accuracy("val")
        if not self.trainer.is_global_zero or self.trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        for callback in self.trainer.checkpoint_callbacks:
            if isinstance(callback, Checkpoints):
                print(f"Checkpoint: {callback.last_model_path.removeprefix(f'{Path.cwd()}{os.sep}')}")
        if isinstance(self.trainer.logger, TensorBoardLogger):
            beside = Path(sys.executable).with_name("tensorboard")  # the environment need not be active
            program = os.path.relpath(beside) if beside.exists() and not shutil.which(beside.name) else beside.name
            command = shlex.join([program, "--logdir", self.trainer.logger.save_dir])
            print(f"Curves:     {command}\n            then open http://localhost:6006/#custom_scalars")

    def after_validate(self) -> None:
        self._print_accuracy("val")

    def after_test(self) -> None:
        self._print_accuracy("test")

    def _print_accuracy(self, stage: str) -> None:
        logged = {tag.removeprefix(f"{stage}/"): float(value) for tag, value in self.trainer.callback_metrics.items()}
        if "accuracy" in logged and self.trainer.is_global_zero:
            accuracy, total = logged["accuracy"], round(logged["problems"])
            label = "Accuracy with its own slots:" if self.model.model.settings.num_slots else "Accuracy:"
            print(
                f"\n{label:38} {accuracy:.1%} ({round(accuracy * total)}/{total}; "
                f"95% interval {logged['accuracy_low']:.1%} to {logged['accuracy_high']:.1%})"
            )
            if "accuracy_swapped" in logged:
                print(f"Accuracy with another problem's slots: {logged['accuracy_swapped']:.1%}")
