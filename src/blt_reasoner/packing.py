"""Rows of unequal length, laid end to end without padding."""

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor


class Packing:
    """Where each of B rows lies in a pack of N tokens. No row is empty."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths = list(lengths)
        sizes = torch.tensor(self.lengths)
        columns = torch.arange(max(self.lengths))
        real = columns < sizes[:, None]
        row, column = real.nonzero(as_tuple=True)
        ends = sizes.cumsum(0)
        self.sizes = sizes.to(device)  # [B]
        self.last = (ends - 1).to(device)  # [B], each row's last token
        self.real = real.to(device)  # [B, T]
        self.row, self.column = row.to(device), column.to(device)  # [N]
        self._source = torch.minimum((ends - sizes)[:, None] + columns, ends[:, None] - 1).to(device)

    def pad(self, packed: Tensor) -> Tensor:
        """[N, ...] to [B, T, ...]. Padding repeats the row's last token, so it is finite if the row is."""
        return packed.index_select(0, self._source.flatten()).unflatten(0, self._source.shape)

    def unpad(self, padded: Tensor) -> Tensor:
        return padded[self.row, self.column]

    def sum(self, packed: Tensor) -> Tensor:
        """[N, ...] to [B, ...]. Unlike `index_add`, the order of the sums is fixed on a GPU too."""
        return torch.segment_reduce(packed, "sum", lengths=self.sizes, unsafe=True)


def pack(rows: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, Packing]:
    """Token ids [N], and where each row lies."""
    ids = torch.tensor(list(chain.from_iterable(rows)), device=device)
    return ids, Packing([len(row) for row in rows], device)
