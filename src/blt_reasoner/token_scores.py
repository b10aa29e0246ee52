"""Per-token figures from a frozen output layer, without ever holding all the logits."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

ROWS = 128  # of logits at a time


class OutputLayer:
    """The backbone's output layer in the precision of the step."""

    def __init__(self, layer: nn.Linear, dtype: torch.dtype) -> None:
        self.weight = layer.weight.to(dtype)
        self.bias = None if layer.bias is None else layer.bias.to(dtype)

    def logits(self, states: Tensor) -> Tensor:
        return F.linear(states.to(self.weight.dtype), self.weight, self.bias)

    def nll(self, states: Tensor, targets: Tensor) -> Tensor:
        """−log p(target) in float32: [N, d] and [N] to [N]."""
        return _NLL.apply(states, targets, self)

    @torch.no_grad()
    def entropy(self, states: Tensor) -> Tensor:
        parts = (self.logits(part).softmax(-1, dtype=torch.float32) for part in states.split(ROWS))
        return torch.cat([torch.special.entr(part).sum(-1) for part in parts])


class _NLL(torch.autograd.Function):
    """A token's gradient is (softmax − one-hot)·W, which is taken at once, while its logits exist."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, targets: Tensor, layer: OutputLayer) -> Tensor:
        losses, slopes = [], []
        for part, ids in zip(states.split(ROWS), targets[:, None].split(ROWS), strict=True):
            log_p = layer.logits(part).log_softmax(-1, dtype=torch.float32)
            losses.append(-log_p.gather(1, ids)[:, 0])
            if ctx.needs_input_grad[0]:
                error = log_p.exp_().scatter_(1, ids, torch.expm1(-losses[-1])[:, None])
                slopes.append(error.to(layer.weight.dtype) @ layer.weight)
        if slopes:
            ctx.save_for_backward(torch.cat(slopes))
        return torch.cat(losses)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.saved_tensors[0] * grad[:, None], None, None
