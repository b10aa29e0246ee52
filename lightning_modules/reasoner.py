"""The Lightning module: the model, the weighted sum of the loss, and the optimiser."""

import pkgutil
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import torch
from lightning.pytorch import Callback, LightningModule
from torch import Tensor

from blt_reasoner.backbone.loading import DEFAULT_COMPILING, Compiling, locate
from blt_reasoner.distributed import say
from blt_reasoner.errors import require_at_least
from blt_reasoner.lightning_modules.feed import Feed
from blt_reasoner.lightning_modules.resuming import Resuming
from blt_reasoner.lightning_modules.run_folder import RunFolder
from blt_reasoner.lightning_modules.schedule import Schedule, Stages, run_progress, warmup_length
from blt_reasoner.lightning_modules.trainer_checks import check_trainer
from blt_reasoner.model.asking import Answered, Asking, answer
from blt_reasoner.model.batch_pass import ENDED, BatchPass
from blt_reasoner.model.parts import SlotProjector, Term
from blt_reasoner.ops.randomness import seeded
from blt_reasoner.problems import Batch, Problem
from blt_reasoner.settings import ModelSettings
from blt_reasoner.storage import checkpoint_format
from blt_reasoner.storage.classes import revived
from blt_reasoner.storage.description import own_parts
from blt_reasoner.storage.starting import Start, read_start, start_from
from blt_reasoner.training import objective
from blt_reasoner.training.assembly import assemble
from blt_reasoner.training.calibration import calibrate
from blt_reasoner.training.clipping import clip

DEFAULT_CALLBACKS = "blt_reasoner.callbacks.default_callbacks"


class ReasonerLightningModule(LightningModule):
    """A LoRA language model that reads a question, thinks in K continuous slots, and writes the solution.

    It also takes the settings of `ModelSettings`, such as `backbone` and `num_slots`.

    Args:
        learning_rate: AdamW's peak rate.
        weight_decay: AdamW's weight decay.
        warmup_steps: Steps to the peak rate; at most a tenth of the run.
        terms: Your own terms of the loss, by name.
        projector: Your own map from a state to a slot.
        callbacks: The import path of a function that gives a trainer's default callbacks; null for none.
        compile: `graphs` replays the slot and token steps as CUDA graphs. True also runs them through `torch.compile`.
    """

    def __init__(
        self,
        *args: Any,
        learning_rate: float = 5e-4,
        weight_decay: float = 0.01,
        warmup_steps: int = 50,
        terms: dict[str, Term] | None = None,
        projector: SlotProjector | None = None,
        callbacks: str | None = DEFAULT_CALLBACKS,
        compile: Compiling = DEFAULT_COMPILING,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        rates = {"learning_rate": learning_rate, "weight_decay": weight_decay, "warmup_steps": warmup_steps}
        require_at_least(0, **rates)
        settings = ModelSettings(*args, **kwargs)
        self.model = assemble(
            settings.with_backbone(locate(settings.backbone)),
            {name: revived(term, Term, f"model.terms.{name}") for name, term in (terms or {}).items()},
            projector and revived(projector, SlotProjector, "model.projector"),
        )
        self.model.backbone.compile_steps(compile)
        # Plain values, for `weights_only=True`. `callbacks` is left out: opening a file must not run code.
        self.settings: dict[str, Any] = asdict(self.model.settings) | own_parts(self.model) | rates
        self.save_hyperparameters(self.settings)
        self.default_callbacks = callbacks
        self.asking = Asking()  # how `predict` answers
        self.run_folder, self.feed = RunFolder(), Feed(self.model)
        self.resuming, self.stages = Resuming(self.feed), Stages()
        self._kept: list[str] = []  # the parts that `init_from` took
        self._unstepped: list[Problem] = []  # whose gradients wait for the optimiser

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Tensor]:
        progress, seed = run_progress(self.trainer), hash((self.feed.position.seed, self.global_step, batch_idx))
        with seeded(self.device, hash((seed, self.global_rank))):  # so that a resumed run draws the same
            batch = objective.presented(self.model, self.feed.training_batch(batch), progress)
            step = BatchPass(self.model, batch, progress=progress, cache=self.run_folder.targets("train", self))
            values, weights = objective.term_values(step), objective.term_weights(self.model, progress)

        loss = sum(weights[name] * value for name, value in values.items())

        figures = {f"loss_{name}": value for name, value in values.items()} | {"loss": torch.as_tensor(loss)}
        logged = {name: objective.over_ranks(name, value, step) for name, value in step.logged.items()}
        seen = objective.on_host(figures | logged)
        objective.require_finite({name: seen[name] for name in figures}, step.everyone, self.global_step + 1)
        self._unstepped += step.everyone
        self._log(seen | {f"weight_{name}": weights[name] for name in objective.scheduled(self.model)})
        return {"loss": objective.reaching_every_weight(figures["loss"], self), "z": step.all_z.detach()}

    def validation_step(self, batch: Batch, batch_idx: int) -> BatchPass:  # type: ignore[override]
        """The diagnostics ask it for what they need."""
        progress = run_progress(self.trainer) if self.trainer.state.fn == "fit" else ENDED
        return BatchPass(self.model, batch, progress=progress, cache=self.run_folder.targets("evaluation", self))

    test_step = validation_step  # type: ignore[assignment]

    def predict_step(self, batch: Batch, batch_idx: int) -> list[Answered]:
        parts = () if batch.filler else answer(self.model, self.model.runner(), batch.problems, self.asking)
        return [own for part in parts for own in part.each]

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(
            [weight for weight in self.parameters() if weight.requires_grad],
            lr=self.settings["learning_rate"],
            weight_decay=self.settings["weight_decay"],
            fused=True,
        )
        schedule = Schedule(optimizer, self.trainer, self.settings["warmup_steps"])
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        problems, self._unstepped = self._unstepped, []
        norm = clip(
            self, self.model, gradient_clip_val, gradient_clip_algorithm == "value", problems, self.global_step + 1
        )
        self._log({"grad_norm": norm, "learning_rate": optimizer.param_groups[0]["lr"]})

    def _log(self, figures: Mapping[str, Tensor | float]) -> None:
        """As tensors on the host. Lightning would send a number to the device, and wait to get it back."""
        for name, value in figures.items():
            value = torch.as_tensor(value, dtype=torch.float32)
            self.log(f"train/{name}", value, prog_bar=name in ("loss", "acc_z2y"), batch_size=1)

    def configure_callbacks(self) -> list[Callback]:
        check_trainer(self.trainer)
        present = self.trainer.callbacks  # type: ignore[attr-defined]
        needed = [own for own in (self.run_folder, self.feed, self.resuming, self.stages) if own not in present]
        return needed + (pkgutil.resolve_name(self.default_callbacks)(self.trainer) if self.default_callbacks else [])

    @property
    def warming_up(self) -> bool:
        """Until then, and before a method's last stage, poor figures in validation are no sign of a collapse."""
        progress = run_progress(self.trainer)
        staged = objective.stages(self.model, progress) != objective.stages(self.model, ENDED)
        return staged or self.global_step <= warmup_length(self.settings["warmup_steps"], progress)

    def on_train_start(self) -> None:
        self._unstepped = []
        if not self.model.calibrated:
            calibrate(self.model, self.feed.sample, self._kept)

    def init_from(self, source: str | Path | Start) -> None:
        """Take the weights of a checkpoint, a folder of runs or an export, and its record of what was trained on."""
        start = source if isinstance(source, Start) else read_start(source)
        self._kept, fresh = start_from(start, self, self.model)
        say(f"Taken from {start.source}: {', '.join(self._kept)}. Fresh: {', '.join([*fresh, 'the optimiser'])}.")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint_format.trim(checkpoint, self, self.model, self.settings)
        checkpoint[checkpoint_format.KEY] |= self.resuming.record(self.trainer)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint_format.complete(checkpoint, self, self.model)

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        saved = checkpoint_format.read_checkpoint(checkpoint_path)
        checkpoint_format.check_class(saved, cls)
        # Lightning builds the module before any migration, so a weight that the file lacks would get today's default.
        kwargs.setdefault("loss", saved[checkpoint_format.KEY]["settings"]["loss"])
        kwargs.setdefault("callbacks", DEFAULT_CALLBACKS)  # never one that the file names
        return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)
