"""The data module: questions x, solutions y, and y in chunks for the slots."""

import copy
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property, partial
from typing import get_args

from lightning.pytorch import LightningDataModule

from blt_reasoner.backbone.loading import locate
from blt_reasoner.batches.ledger import Ledger
from blt_reasoner.batches.loader import Loader
from blt_reasoner.batches.problem_set import ProblemSet
from blt_reasoner.datamodules.generated import GENERATORS, Chains
from blt_reasoner.datamodules.layouts import Columns
from blt_reasoner.datamodules.sources import Source
from blt_reasoner.datamodules.splits import Split, carve
from blt_reasoner.datamodules.steps import Target, make_problem
from blt_reasoner.distributed import say
from blt_reasoner.errors import ReasonerError, require_at_least, require_one_of
from blt_reasoner.model.latent_model import LatentModel
from blt_reasoner.problems import Chunking

FINDS_ROWS = "source", "subset", "columns", "chains"


class GSM8KDataModule(LightningDataModule):
    """Word problems with worked solutions, in GSM8K's layout or a related one.

    Args:
        source: A Hub id, a folder of train, valid and test files, one file, or a built-in generator.
        subset: The Hub data set's configuration, if it has several.
        batch_size: Problems for each device.
        val_size: Validation problems. By default all of the source's own or, if it has none, a seeded 256
            from train (a tenth of a small set). 0 turns validation off.
        target: What y is: the `solution` in prose, its `equations`, or the final `answer` alone.
        chunking: With fewer steps than slots: give each slot one `step`, give a step's `result` a slot of its own,
            or `spread` the words over all.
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
        chunking: Chunking = "result",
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
        self.name: str = _located(source)
        self.seed = seed
        self.subset, self.batch_size, self.val_size = subset, batch_size, val_size
        self.target, self.chunking, self.num_workers = target, chunking, num_workers
        self.chains = Chains(**chains) if isinstance(chains, dict) else chains
        self.columns = Columns(**columns) if isinstance(columns, dict) else columns
        plain = {"source": self.name, "columns": asdict(self.columns), "chains": asdict(self.chains), "seed": seed}
        names = "subset", "batch_size", "val_size", "target", "chunking", "num_workers"
        self.save_hyperparameters(plain | {name: getattr(self, name) for name in names})
        self.model: LatentModel | None = None  # for the questions that it knows
        self.scores_whole_file = True  # False where `val_size` was given for this command, and not for training
        self._sets: dict[str, ProblemSet] = {}

    def setup(self, stage: str) -> None:
        """Rows are read later, when a checkpoint has had its say on which of them were trained on."""
        if self.trainer is not None:
            self.model, self._sets = self.trainer.lightning_module.model, {}  # type: ignore[assignment]

    def train_dataloader(self) -> Loader:
        everything, validation, label = self._problems("train"), self._validation(), self.source.label("train")
        training = everything[~everything.among(validation) & ~self._ledger().sort(everything)[1]]
        if extra := len(everything) - len(training) - (0 if "valid" in self.source else len(validation)):
            say(f"Left out of training, because the same question is held out for validation: {extra} of its rows.")
        if not len(training):
            raise ReasonerError(f"Validation leaves no row of {label} to train on. Lower data.val_size.")
        self._ledger().add_held_out(validation[~self._ledger().sort(validation)[0]])
        if not everything.source.has_steps():
            say(
                f"No row of {label} has steps, so only final answers are learned. If a column holds "
                "them, name it with data.columns.steps."
            )
        return Loader(training, self.batch_size, True, self.seed, self.num_workers)

    def val_dataloader(self) -> Loader | list[Loader]:
        """Outside training, one file is scored whole, unless `val_size` asks for fewer than its held-out rows."""
        fitting = self.trainer is not None and self.trainer.state.fn == "fit"
        if self.source.one_file and self.scores_whole_file and not fitting:
            held_out = self._ledger().sort(self._problems("train"))[1].sum()
            if not self.val_size or self.val_size >= held_out:
                return self.test_dataloader()
        if len(validation := self._validation()) or fitting:
            return self._loader(validation) if len(validation) else []
        raise ReasonerError("There are no validation rows that were not trained on. Name a file with data.source.")

    def test_dataloader(self) -> Loader:
        self._ledger()
        return self._loader(self._problems("train" if self.source.one_file else "test").shuffled())

    def predict_dataloader(self) -> Loader:
        self._ledger()
        return self._loader(self._problems("train" if self.source.one_file else "test"))

    def with_source(self, source: str) -> "GSM8KDataModule":
        """The same settings on other data. A subset or columns that were named for this source may not fit it."""
        other = copy.copy(self)
        other.name, other._sets = _located(source), {}
        try:
            other._read(self.subset, self.columns)
        except ReasonerError:
            if (self.subset, self.columns) == (None, Columns()):
                raise
            other._read(None, Columns())
        return other

    @cached_property
    def source(self) -> Source:
        return Source(self.name, self.subset, self.columns, self.chains)

    def _read(self, subset: str | None, columns: Columns) -> None:
        self.source = Source(self.name, subset, columns, self.chains)
        self.source["train" if self.source.one_file else "test"]

    def _problems(self, split: str) -> ProblemSet:
        if split not in self._sets:
            make = partial(make_problem, target=self.target, chunking=self.chunking)
            self._sets[split] = ProblemSet.of(Split(self.source[split], self.source.label(split), make))
            if unused := self.source.unused(split):
                say(f"Columns of {self.source.label(split)} that are not used: {', '.join(map(repr, unused))}.")
        return self._sets[split]

    def _validation(self) -> ProblemSet:
        ledger = self._ledger()
        if "valid" in self.source:
            return self._problems("valid").shuffled()[: self.val_size]
        return carve(self._problems("train"), ledger, self.val_size)

    def _loader(self, problems: ProblemSet) -> Loader:
        return Loader(problems, self.batch_size, num_workers=self.num_workers)

    def _ledger(self) -> Ledger:
        """A checkpoint of format 1 has one digest, which gives its questions if its data is here unchanged."""
        ledger = self.model.ledger if self.model else Ledger()
        if clue := ledger.unrecorded:
            ledger.unrecorded = {}
            for data in self, GSM8KDataModule(**{k: v for k, v in clue["data"].items() if k in FINDS_ROWS}):
                with suppress(ReasonerError):
                    if (rows := data._problems("train")).source.whole_digest() == clue["digest"]:
                        own = "valid" in data.source
                        held_out = data._problems("valid").shuffled() if own else rows.shuffled()[: clue["held_out"]]
                        held_out = held_out[: clue["data"].get("val_size") if own else None]
                        ledger.add_trained(rows[~rows.among(held_out)])
                        ledger.add_held_out(held_out)
                        ledger.unrecorded = None
                        break
        return ledger


def _located(source: str) -> str:
    return source if source in GENERATORS else locate(source)
