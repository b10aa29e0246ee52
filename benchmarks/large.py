"""Trains on a generated file through the command line, and prints the time to the first step and peak memory.

python -m benchmarks.large --rows 385000 --steps 400
"""

import argparse
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer


class Watch(Callback):
    def __init__(self, launched: float) -> None:
        self.launched = launched

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        if trainer.global_step == 1 or trainer.global_step % 50 == 0:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
            print(f"| {trainer.global_step} | {time.time() - self.launched:.1f} | {peak:.2f} |", flush=True)


def row(generator: random.Random) -> dict[str, Any]:
    """In the layout of whynlp/gsm8k-aug. Nearly every step is new, so the target cache keeps growing."""
    total, steps = generator.randint(10, 999), []
    question = f"A shop opens the week with {total} boxes in its store room."
    for _ in range(generator.randint(1, 4)):
        more = generator.randint(10, 999)
        question += f" Then a lorry brings {more} more."
        steps.append(f"<<{total}+{more}={total + more}>>")
        total += more
    return {"question": f"{question} How many boxes are there now?", "steps": steps, "answer": str(total)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=385_000)
    parser.add_argument("--steps", type=int, default=400)
    args, generator = parser.parse_args(), random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "rows.jsonl")
        with source.open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(row(generator)) + "\n" for _ in range(args.rows))
        print("| Step | Seconds since launch | Peak GiB |\n|---|---|---|", flush=True)
        flags = ["--config=gsm8k", "--config=cpu", f"--data.source={source}", f"--trainer.default_root_dir={folder}"]
        flags += [f"--trainer.max_steps={args.steps}", "--trainer.limit_val_batches=0"]
        flags += ["--trainer.enable_progress_bar=false", "--trainer.enable_model_summary=false"]
        flags += ["--trainer.callbacks+=benchmarks.large.Watch", f"--trainer.callbacks.launched={time.time()}"]
        subprocess.run([sys.executable, "-m", "blt_reasoner", "fit", *flags], check=True)


if __name__ == "__main__":
    main()
