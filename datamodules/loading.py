"""Batches of problems, shared out over ranks so that each row is seen exactly once an epoch."""

import math
import signal
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from blt_reasoner.problems import Batch, Problem


class Share(NamedTuple):
    """A `Batch`, by row numbers."""

    rows: list[int]
    start: int
    filler: bool
    follower: int | None


@dataclass(frozen=True)
class Order:
    """An endless stream of `size` rows an epoch. A place in it is a count of rows, so it is all the state."""

    size: int
    batch_size: int  # over all ranks
    seed: int | None = None  # of each epoch's shuffle; None keeps the rows in order

    def after(self, place: int) -> int:
        """Where the batch that starts at `place` ends. An epoch's last batch may be short."""
        return min(place + self.batch_size, (place // self.size + 1) * self.size)

    def epoch(self, number: int) -> np.ndarray:
        if self.seed is None:
            return np.arange(self.size)
        return np.random.default_rng([self.seed, number]).permutation(self.size)


class Shares(DistributedSampler):
    """One rank's part of an epoch's worth of batches. Lightning leaves a `DistributedSampler` in place."""

    def __init__(self, order: Order, rank: int, ranks: int, place: Callable[[], int], donors: bool) -> None:
        super().__init__(range(order.size), ranks, rank, shuffle=False)  # type: ignore[arg-type]
        self.order, self.place, self.donors = order, place, donors and order.size > 1

    def __len__(self) -> int:
        return math.ceil(self.order.size / self.order.batch_size)

    def __iter__(self) -> Iterator[Share]:
        order, place, current = self.order, self.place(), None
        for _ in range(len(self)):
            epoch, first = divmod(place, order.size)
            if epoch != current:
                current, rows = epoch, order.epoch(epoch)
            count = order.after(place) - place
            place += count
            start, end = (first + math.ceil(count * rank / self.num_replicas) for rank in (self.rank, self.rank + 1))
            filler = start == end
            if filler:
                start, end = first, first + 1
            follower = int(rows[end % order.size]) if self.donors else None
            yield Share(rows[start:end].tolist(), start, filler, follower)


class Batches(Dataset):
    def __init__(self, problems: Sequence[Problem]) -> None:
        self.problems = problems

    def __getitem__(self, share: Share) -> Batch:
        follower = None if share.follower is None else self.problems[share.follower]
        return Batch([self.problems[row] for row in share.rows], share.start, share.filler, follower)


class Loader(DataLoader):
    """The data module saves the place in the stream. The two empty methods tell Lightning that it resumes."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


def make_loader(problems: Sequence[Problem], shares: Shares, num_workers: int) -> Loader:
    return Loader(
        Batches(problems),
        batch_size=None,
        sampler=shares,
        num_workers=num_workers,
        worker_init_fn=_outlast_signals,
        generator=torch.Generator(),  # or each epoch would draw from the global random stream
    )


def _outlast_signals(worker: int) -> None:
    """A signal often reaches every process. A worker that died of it would stop the run before it has saved."""
    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, signal.SIG_IGN)
