"""What the two sides of a comparison share: their flags, their rows, and the line that they print.

A baseline script takes the same flags, and prints `seconds_per_batch` and `peak_gib` as JSON.
"""

import argparse
import json
import resource
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from blt_reasoner.datamodules import GSM8KDataModule
from blt_reasoner.lightning_modules import ReasonerLightningModule
from blt_reasoner.problems import Problem
from blt_reasoner.settings import LoraSettings

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def parser(description: str | None) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(description=description)
    flags.add_argument("job", choices=["train", "generate"])
    flags.add_argument("data", type=Path)
    flags.add_argument("--backbone", default="HuggingFaceTB/SmolLM2-135M")
    flags.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    for name, default in ("batch-size", 16), ("slots", 16), ("rank", 16), ("batches", 3):
        flags.add_argument(f"--{name}", type=int, default=default)
    return flags


def precision(args: argparse.Namespace) -> Any:
    return "bf16-mixed" if args.dtype == "bfloat16" else "32-true"


def prepare(args: argparse.Namespace, **options: Any) -> tuple[ReasonerLightningModule, list[list[Problem]]]:
    """The model, and the file's first batches: one to warm up, then those that are timed."""
    module = ReasonerLightningModule(args.backbone, args.slots, lora=LoraSettings(args.rank), **options)
    data = GSM8KDataModule(str(args.data), batch_size=args.batch_size)
    data.model = module.model
    return module, [batch.problems for batch in data.predict_dataloader()][: args.batches + 1]


def now() -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def time_batches(work: Callable[[list[Problem]], Any], batches: list[list[Problem]]) -> list[float]:
    seconds = []
    for batch in batches:
        start = now()
        work(batch)
        seconds.append(now() - start)
    return seconds[1:]


def report(seconds: Sequence[float], **more: float) -> None:
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = torch.cuda.max_memory_allocated() if DEVICE.type == "cuda" else resident
    print(json.dumps({"seconds_per_batch": sum(seconds) / len(seconds), "peak_gib": peak / 2**30, **more}))
