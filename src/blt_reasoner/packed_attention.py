"""Attention for a pack of rows: each token sees its row's memory, and its row up to itself."""

import torch
import torch.nn.functional as F
from torch import Tensor

from blt_reasoner.memory import Memory
from blt_reasoner.packing import Packing


def attends_by_row(device: torch.device) -> bool:
    """A CPU pays for padding and little for a call. On a GPU it is the other way round."""
    return device.type == "cpu"


class PackedAttention:
    """Serves every layer of one pass, and keeps the pass's keys and values if asked to."""

    def __init__(self, packing: Packing, memory: Memory | None, keep: bool) -> None:
        self.packing, self.memory, self.keep = packing, memory, keep
        self.kept: dict[int, Tensor] = {}
        self.by_row = attends_by_row(packing.row.device)
        widths = packing.lengths if self.by_row else [max(packing.lengths)]
        self.masks: list[Tensor | None] = [None] * len(widths)
        if memory is not None:
            self.masks = [_mask(*pair) for pair in zip(self._groups(memory.visible), widths, strict=True)]

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """[N, H, D], [N, G, D] and [N, G, D] to [N, H, D]."""
        pairs = torch.stack([key.to(value.dtype), value], 1)
        if self.keep:
            self.kept[layer] = self.packing.pad(pairs)
        # The CPU's kernel is faster in float32 than in bfloat16.
        dtype = torch.float32 if self.by_row else value.dtype
        groups = self._split(pairs.to(dtype))
        if self.memory is not None:
            earlier = self._groups(self.memory.layers[layer].to(dtype))
            groups = [torch.cat(pair, 1) for pair in zip(earlier, groups, strict=True)]
        with torch.autocast(query.device.type, enabled=False):
            parts = zip(self._split(query.to(dtype)), groups, self.masks, strict=True)
            outputs = [self._attend(*part, scale) for part in parts]
        joined = torch.cat(outputs, 1).squeeze(0) if self.by_row else self.packing.unpad(outputs[0])
        return joined.to(value.dtype)

    def release(self, position: Tensor) -> Memory:
        """The pass's memory. Nothing is kept afterwards, when activation checkpointing repeats the calls."""
        layers, self.kept, self.keep = list(self.kept.values()), {}, False
        return Memory(layers, self.packing.real, position)

    def _groups(self, padded: Tensor) -> list[Tensor]:
        return list(padded.split(1)) if self.by_row else [padded]

    def _split(self, packed: Tensor) -> list[Tensor]:
        return (
            list(packed[None].split(self.packing.lengths, 1)) if self.by_row else [self.packing.pad(packed)]
        )

    def _attend(self, query: Tensor, pairs: Tensor, mask: Tensor | None, scale: float) -> Tensor:
        if not self.by_row:  # CUDA's fused kernels do not take a mask together with grouped heads
            pairs = pairs.repeat_interleave(query.size(2) // pairs.size(3), 3)
        key, value = pairs.permute(2, 0, 3, 1, 4)
        output = F.scaled_dot_product_attention(
            query.transpose(1, 2),
            key,
            value,
            mask,
            is_causal=mask is None,
            scale=scale,
            enable_gqa=self.by_row,
        )
        return output.transpose(1, 2)


def _mask(visible: Tensor, width: int) -> Tensor:
    """[B, S] to [B, 1, width, S + width]: the visible memory, then a causal triangle."""
    causal = torch.ones(width, width, dtype=torch.bool, device=visible.device).tril()
    return torch.cat([visible[:, None].expand(-1, width, -1), causal.expand(len(visible), -1, -1)], 2)[
        :, None
    ]
