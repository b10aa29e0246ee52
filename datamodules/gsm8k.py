"""The data module: questions x, solutions y, and y in chunks for the slots."""

import logging
import os
from dataclasses import asdict
from functools import cached_property, partial
from typing import Any, get_args

import numpy as np
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import rank_zero_only

from blt_reasoner.backbone import locate
from blt_reasoner.datamodules.generated import GENERATORS, Chains
from blt_reasoner.datamodules.loading import Loader, Order, Shares, make_loader
from blt_reasoner.datamodules.rows import Columns
from blt_reasoner.datamodules.sources import Source
from blt_reasoner.datamodules.splits import Split, default_val_size
from blt_reasoner.datamodules.steps import Chunking, Target, make_problem
from blt_reasoner.errors import ReasonerError, require_at_least, require_one_of
from blt_reasoner.model import LatentModel
from blt_reasoner.problems import Batch

report = rank_zero_only(logging.getLogger(__name__).warning)


class GSM8KDataModule(LightningDataModule):
    """Word problems with worked solutions, in GSM8K's layout or a related one.

    Args:
        source: A Hub id, a folder of train, valid and test files, one file, or a built-in generator.
        subset: The Hub data set's configuration, if it has several.
        batch_size: Problems for each device.
        val_size: Validation problems. By default all of the source's own or, if it has none, a seeded 256
            from train (a tenth of a small set). 0 turns validation off.
        target: What y is: the `solution` in prose, its `equations`, or the final `answer` alone.
        chunking: With fewer steps than slots, give each slot one `step`, or `spread` the words over all.
        columns: Names for columns that are not found by their usual ones.
        chains: The options of the generator of that name.
        seed: Of the training order. By default that of `seed_everything`, or 0. The split never changes.
        num_workers: Loader processes. Batches are text, so 0 is usually the fastest.
    """

    def __init__(
        self,
        source: str = "openai/gsm8k",
        subset: str | None = None,
        batch_size: int = 16,
        val_size: int | None = None,
        target: Target = "solution",
        chunking: Chunking = "step",
        columns: Columns = Columns(),
        chains: Chains = Chains(),
        seed: int | None = None,
        num_workers: int = 0,
    ) -> None:
        super().__init__()
        require_at_least(1, batch_size=batch_size)
        require_at_least(0, val_size=val_size, seed=seed, num_workers=num_workers)
        require_one_of("target", target, get_args(Target))
        require_one_of("chunking", chunking, get_args(Chunking))
        self.name: str = source if source in GENERATORS else locate(source)
        self.subset, self.batch_size, self.val_size = subset, batch_size, val_size
        self.target, self.chunking, self.num_workers = target, chunking, num_workers
        self.chains = Chains(**chains) if isinstance(chains, dict) else chains
        self.columns = Columns(**columns) if isinstance(columns, dict) else columns
        plain = {"source": self.name, "columns": asdict(self.columns), "chains": asdict(self.chains), "seed": seed}
        names = "subset", "batch_size", "val_size", "target", "chunking", "num_workers"
        self.save_hyperparameters(plain | {name: getattr(self, name) for name in names}, logger=False)
        self.model: LatentModel | None = None  # for its number of slots and its limit on length
        self.score_trained_rows = False  # whether `test` may use all of the one file that was trained on
        self._seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) if seed is None else seed
        self._place = 0
        self._trained_on: str | None = None
        self._held_out = 0

    def setup(self, stage: str) -> None:
        """Rows are read later, when a checkpoint has had its say on which of them were trained on."""
        if self.trainer is not None:
            self.model = self.trainer.lightning_module.model  # type: ignore[assignment]
            if stage == "fit" and self.trainer.global_step == 0:
                self._place, self._trained_on = 0, None

    def train_dataloader(self) -> Loader:
        everything, validation = self._split("train"), self._validation()
        taken = 0 if "valid" in self.source else len(validation)
        training = everything.without(validation)
        if repeats := len(everything) - taken - len(training):
            report(f"Left out of training, because validation has the same question: {repeats} of its rows.")
        if not len(training):
            raise ReasonerError(f"Validation leaves no row of {everything.label} to train on. Lower data.val_size.")
        loader = self._loader(training, seed=self._seed)
        if not training.has_steps():
            report(
                f"No row of {everything.label} has steps, so only final answers are learned. If a column holds "
                "them, name it with data.columns.steps."
            )
        if self._trained_on != self._digest:
            self._place = 0
        self._trained_on, self._held_out = self._digest, taken
        return loader

    def val_dataloader(self) -> Loader | list[Loader]:
        if self.trainer is not None and self.trainer.state.fn != "fit":
            return self.scoring_dataloader()
        return self._loader(validation) if (validation := self._validation()) else []

    def scoring_dataloader(self) -> Loader:
        """The rows of `validate` and `audit`: the validation rows, or all of one file that was not trained on."""
        if self.source.one_file and self._trained_on != self._digest:
            return self._loader(self._split("train").shuffled())
        if not (validation := self._validation()):
            raise ReasonerError("There are no validation rows, as data.val_size is 0. Name a file with data.source.")
        return self._loader(validation)

    def test_dataloader(self) -> Loader:
        if self.source.one_file and self._trained_on == self._digest:
            if self.score_trained_rows:
                report(f"The model was trained on {self.name}, so this score says nothing about new problems.")
            elif validation := self._validation():
                report(f"The model was trained on {self.name}: scoring only its {len(validation)} held-out rows.")
                return self._loader(validation)
            else:
                raise ReasonerError(f"The model was trained on all of {self.name}. Name a test file with data.source.")
        return self._loader(self._split("train" if self.source.one_file else "test").shuffled())

    def predict_dataloader(self) -> Loader:
        return self._loader(self._split("train" if self.source.one_file else "test"), scored=False)

    def on_before_batch_transfer(self, batch: Batch, dataloader_idx: int) -> Batch:
        """Counts batches as they are used; the loader's workers run ahead of that."""
        if self.trainer is not None and self.trainer.training:
            self._place = self._order.after(self._place)
        return batch

    def state_dict(self) -> dict[str, Any]:
        return {"place": self._place, "seed": self._seed, "trained_on": self._trained_on, "held_out": self._held_out}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._place, self._trained_on, self._held_out = (state_dict[key] for key in ("place", "trained_on", "held_out"))
        if self.hparams["seed"] is None:
            self._seed = state_dict["seed"]

    @cached_property
    def source(self) -> Source:
        return Source(self.name, self.subset, self.columns, self.chains)

    @cached_property
    def _digest(self) -> str:
        return self._split("train").digest()

    def _split(self, name: str) -> Split:
        table, slots = self.source[name], self.model.settings.num_slots if self.model else None
        make = partial(make_problem, target=self.target, chunking=self.chunking, slots=slots)
        return Split(table, self.source.label(name), np.arange(len(table)), make)

    def _validation(self) -> Split:
        if "valid" in self.source:
            return self._split("valid").shuffled()[: self.val_size]
        everything = self._split("train")
        size = default_val_size(len(everything)) if self.val_size is None else self.val_size
        if self._trained_on == self._digest and size > self._held_out:
            raise ReasonerError(
                f"data.val_size is {size}, but only {self._held_out} rows of {everything.label} were held out of "
                "training. Use at most that many, or name another file with data.source."
            )
        return everything.shuffled()[:size]

    def _loader(self, split: Split, *, seed: int | None = None, scored: bool = True) -> Loader:
        """With a seed it is the training loader."""
        if scored and (unanswered := split.unanswered()):
            raise ReasonerError(
                f"{unanswered[0].origin}: there is no answer. Only `predict` "
                "works without answers. If they are in another column, name it with data.columns.answer."
            )
        if self.model is not None:
            tokens, slots = self.model.backbone.tokens, self.model.settings.num_slots
            tokens.check_fit(split[~tokens.surely_fits(split.sizes(), slots)], slots, with_solutions=scored)
        rank, ranks = (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)
        order = Order(len(split), self.batch_size * ranks, seed)
        if seed is None:
            return make_loader(split, Shares(order, rank, ranks, int, donors=scored), self.num_workers)
        self._order = order
        return make_loader(split, Shares(order, rank, ranks, self._start, donors=False), self.num_workers)

    def _start(self) -> int:
        return 0 if getattr(self.trainer, "overfit_batches", 0) else self._place
