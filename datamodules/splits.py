"""Which rows train and which validate."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow.compute as pc
from datasets import Dataset

from blt_reasoner.problems import Problem

DEFAULT_VAL_SIZE = 256


@dataclass(frozen=True)
class Split(Sequence[Problem]):
    """Some rows of a table, in some order. A problem is put together when it is asked for."""

    table: Dataset
    label: str
    rows: np.ndarray
    make: Callable[..., Problem]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice | np.ndarray):
            return replace(self, rows=self.rows[index])
        row = self.table[int(self.rows[index])]
        return self.make(row["question"], row["steps"], row["answer"], f"{self.label}, row {row['row']}")

    def shuffled(self) -> "Split":
        """Always the same order. Validation takes its first rows, and each row's donor is the next."""
        return self[np.random.default_rng(0).permutation(len(self))]

    def questions(self) -> Iterator[str]:
        """In a form that ignores spacing and letter case."""
        for first in range(0, len(self), 4096):
            for question in self.table.data["question"].take(self.rows[first : first + 4096]).to_pylist():
                yield " ".join(question.casefold().split())

    def without(self, other: "Split") -> "Split":
        taken = set(other.questions())
        return self[np.fromiter((question not in taken for question in self.questions()), bool, len(self))]

    def digest(self) -> str:
        """Recognises the same questions under another file name, or in another format."""
        digest = hashlib.sha256()
        for question in self.questions():
            digest.update(question.encode() + b"\n")
        return digest.hexdigest()

    def unanswered(self) -> "Split":
        return self[pc.equal(self.table.data["answer"], "").to_numpy()[self.rows]]

    def has_steps(self) -> bool:
        return bool(pc.list_value_length(self.table.data["steps"]).to_numpy()[self.rows].any())

    def sizes(self) -> np.ndarray:
        """Bounds the bytes of each question and solution together."""
        data = self.table.data
        texts = data["question"], pc.binary_join(data["steps"], "\n\n"), data["answer"]
        return np.sum([pc.binary_length(text).to_numpy() for text in texts], 0)[self.rows] + len("\n#### ")


def default_val_size(rows: int) -> int:
    """256, or a tenth of a small set."""
    return min(DEFAULT_VAL_SIZE, max(rows // 10, min(2, rows - 1)))
