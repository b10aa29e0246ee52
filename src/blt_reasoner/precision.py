"""The two precisions: float32, and bfloat16 products with float32 trainable weights."""

from contextlib import AbstractContextManager
from typing import Literal

import torch

Precision = Literal["32-true", "bf16-mixed"]


def default_precision(device_type: str) -> Precision:
    """`bf16-mixed` where the hardware multiplies in bfloat16 itself. Emulating it is slower than float32."""
    if device_type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        features = torch.cpu.get_capabilities() if device_type == "cpu" else {}
        native = any(features.get(name) for name in ("avx512_bf16", "amx_bf16"))
    return "bf16-mixed" if native else "32-true"


def autocast(device: torch.device, precision: str) -> AbstractContextManager[None]:
    return torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16-mixed")


def full_precision(device: torch.device) -> AbstractContextManager[None]:
    """`.float()` alone is not enough: autocast would round the inputs of the next product again."""
    return autocast(device, "32-true")


def compute_dtype(device: torch.device, otherwise: torch.dtype = torch.float32) -> torch.dtype:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else otherwise
