"""Matrix products that need no autograd, through oneDNN on an x86 CPU and through plain torch elsewhere.

On a CPU, `F.linear` lays its weight out anew for each call, which is half the cost of a product with a few
rows. In float32 it also goes to MKL, which on AMD's cores with AVX-512 runs at half of oneDNN's rate.
"""

import os
from functools import cache, cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

TYPICAL_ROWS = 32  # oneDNN chooses a layout for this many, which serves any number
PASSES_WORTH_A_LAYOUT = 8
PRIVATE_OPERATORS = "_is_mkldnn_bf16_supported", "_linear_pointwise", "_reorder_linear_weight"


def limit_kernel_caches() -> None:
    """oneDNN and torch each keep the kernels of the last 1,024 shapes, up to a gigabyte in all.

    A pack's shapes serve one step and seldom come again, so a few are enough. Both libraries take the limit
    from the environment alone, and read it at the process's first product through oneDNN.
    """
    for variable in "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY":
        os.environ.setdefault(variable, "96")


@cache
def _has_onednn(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    if not all(hasattr(torch.ops.mkldnn, name) for name in PRIVATE_OPERATORS):  # any release may drop them
        return False
    types = [torch.float32, torch.bfloat16] if torch.ops.mkldnn._is_mkldnn_bf16_supported() else [torch.float32]
    return dtype in types and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    """With AVX2 alone, it takes up to twice as long as MKL over a transposed matrix in float32."""
    if x.dtype != torch.float32 or weight.is_mkldnn or (weight.is_contiguous() and x.is_contiguous()):
        return True
    return torch.backends.cpu.get_cpu_capability() != "AVX2"


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x·weightᵀ + bias, all of one type."""
    if not torch.compiler.is_compiling() and _has_onednn(x.device, x.dtype) and _suits_onednn(x, weight):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


class Matrix:
    """A weight [out, in] for products in both directions. If it is `reused` often, it is laid out once for each."""

    def __init__(self, weight: Tensor, bias: Tensor | None, reused: bool = True) -> None:
        self.dtype, self._bias = weight.dtype, bias
        self._lay_out = reused and _has_onednn(weight.device, weight.dtype)
        self._weight = self._laid_out(weight)

    def forward(self, x: Tensor) -> Tensor:
        return linear(x.to(self.dtype), self._weight, self._bias)

    def backward(self, grad: Tensor) -> Tensor:
        """The gradient of `forward`'s input."""
        return linear(grad, self._transposed if self._lay_out else self._weight.T)

    def added_to(self, other: Tensor, x: Tensor) -> Tensor:
        """other + forward(x), in the type of `other`."""
        if other.is_cpu or self._bias is not None or other.dtype != self.dtype:
            return other + self.forward(x)
        return torch.addmm(other, x, self._weight.T)

    @cached_property
    def _transposed(self) -> Tensor:
        """Made only when first needed, by when the activations of later layers have been freed."""
        return self._laid_out(self._weight.to_dense().T)

    def _laid_out(self, weight: Tensor) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_ROWS) if self._lay_out else weight
