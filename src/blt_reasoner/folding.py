"""LoRA folded into its layer's weight, once for all the passes of a step.

Each pass then costs one matrix product a layer, forward and backward. The adapter's gradients still come
through autograd, so DDP, accumulation and clipping see them.
"""

from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor

ROWS_WORTH_A_PRODUCT = 256


class FoldedLinear:
    """Stands in for a LoRA layer's `forward` until its parameters next change."""

    def __init__(self, layer: LoraLinear, dtype: torch.dtype) -> None:
        (adapter,) = layer.active_adapters
        a, b = (
            layer.get_parameter(f"lora_A.{adapter}.weight"),
            layer.get_parameter(f"lora_B.{adapter}.weight"),
        )
        with torch.no_grad():
            self.fold = _Fold(layer, a, b * layer.scaling[adapter], dtype)
        self.link = (
            _Adapter.apply(a, b, self.fold, layer.scaling[adapter]) if torch.is_grad_enabled() else None
        )

    def __call__(self, x: Tensor) -> Tensor:
        x = x.to(self.fold.weight.dtype)
        if self.link is None:
            return F.linear(x, self.fold.weight, self.fold.bias)
        return _Product.apply(x, self.link, self.fold)


class _Fold:
    """W + B·A, and the gradients of A and B as the passes' backward steps bring them."""

    def __init__(self, layer: LoraLinear, a: Tensor, b: Tensor, dtype: torch.dtype) -> None:
        base, transposed = layer.get_base_layer(), layer.fan_in_fan_out  # GPT-2 stores [in, out]
        weight = base.weight.to(torch.float32, copy=True)
        weight.addmm_(*((a.T, b.T) if transposed else (b, a)))
        if base.weight.dtype == torch.bfloat16:
            # W lies on the bfloat16 grid, so rounding to the nearest value would undo any small update.
            # Adding noise to the bits about to be cut keeps the update on average.
            weight.view(torch.int32).add_(_dither(weight.shape, weight.device)).bitwise_and_(-(1 << 16))
        self.weight = weight.to(dtype).T if transposed else weight.to(dtype)
        self.bias = None if base.bias is None else base.bias.to(dtype)
        self.a, self.b = a.to(dtype), b.to(dtype)
        self.waiting: list[tuple[Tensor, Tensor]] = []
        self.waiting_rows = 0
        self.gradients: list[tuple[Tensor, Tensor]] = []

    def note(self, x: Tensor, grad: Tensor) -> None:
        """A slot step has few rows, so it waits to share its products with the other steps."""
        self.waiting.append((x, grad))
        self.waiting_rows += x.numel() // x.size(-1)
        if self.waiting_rows >= ROWS_WORTH_A_PRODUCT:
            self.settle()

    def settle(self) -> None:
        if self.waiting:
            x, grad = (_rows(tensors) for tensors in zip(*self.waiting, strict=True))
            self.gradients.append(((grad @ self.b).T @ x, (F.linear(x, self.a).T @ grad).T))
            self.waiting, self.waiting_rows = [], 0


def _rows(tensors: tuple[Tensor, ...]) -> Tensor:
    return (tensors[0] if len(tensors) == 1 else torch.cat(tensors, -2)).flatten(0, -2)


@lru_cache(maxsize=16)
def _dither(shape: torch.Size, device: torch.device) -> Tensor:
    """Fixed noise, so that the same adapter always gives the same weights."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(1 << 16, shape, dtype=torch.int32, generator=generator).to(device)


class _Adapter(torch.autograd.Function):
    """Its empty output feeds every product, so its backward step runs after all of theirs."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, fold: _Fold, scaling: float) -> Tensor:
        ctx.fold, ctx.scaling = fold, scaling
        return a.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, Tensor, None, None]:
        ctx.fold.settle()
        parts, ctx.fold.gradients = ctx.fold.gradients, []
        grad_a, grad_b = (torch.stack(part).sum(0, dtype=torch.float32) for part in zip(*parts, strict=True))
        return grad_a, grad_b * ctx.scaling, None, None


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, link: Tensor, fold: _Fold) -> Tensor:
        ctx.save_for_backward(x)
        ctx.fold = fold
        return F.linear(x, fold.weight, fold.bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None]:
        ctx.fold.note(*ctx.saved_tensors, grad)
        return grad @ ctx.fold.weight if ctx.needs_input_grad[0] else None, None, None
