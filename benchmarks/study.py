"""Trains a study's arms and seeds, then makes its table and curves from the runs' logs.

python -m benchmarks.study chains --seeds 0 1 2

Finished runs are skipped and stopped ones resumed. Flags that are not known here go to every `fit`.
"""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks import study_report


class Study(NamedTuple):
    flags: str
    arms: dict[str, str]
    tags: str  # under val/, for the table
    timed: bool = False


CONTROLS = "no_cot", "explicit_cot", "pause", "no_infonce", "global_only"
EVEN = "--model.loss.lambda_lm 1"
DECORRELATED = "--model.loss.lambda_decor 50 --model.slot_scale 16"  # at a scale of 1, its gradients explode
STUDIES = {
    "chains": Study(
        "--config chains",
        {"default": ""} | {name: f"--config {name}" for name in CONTROLS},
        "accuracy accuracy_swapped z_rms",
        timed=True,
    ),
    "gsm8k": Study(
        "--config gsm8k --config cpu --trainer.max_epochs 1 --trainer.val_check_interval 1000",
        {
            "default": "",
            "global_only": f"--config global_only {EVEN}",
            "step": f"--data.chunking step {EVEN}",
            "spread": f"--data.chunking spread {EVEN}",
            "global_decorrelated": f"--config global_only {EVEN} {DECORRELATED}",
            "step_decorrelated": f"--data.chunking step {EVEN} {DECORRELATED}",
            "global_weighted": "--config global_only",
        },
        "nll accuracy accuracy_low accuracy_high acc_z2y acc_z2y_swapped acc_within_problem "
        "acc_within_problem_swapped stable_rank stable_rank_centred spread swap_gap mah_error mah_error_constant "
        "mah_rank_correlation entropy_rank_correlation",
    ),
}


def train(folder: Path, flags: list[str], threads: int) -> None:
    """`finished` holds the flags, so that a run made with others is never taken for this one."""
    finished, described = folder / "finished", " ".join(flags)
    if finished.exists():
        if finished.read_text(encoding="utf-8") != described:
            sys.exit(f"{folder} was trained with other flags. Name another --output.")
        return
    folder.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "blt_reasoner", "fit", *flags, f"--trainer.default_root_dir={folder}"]
    print(f"Training {folder}", flush=True)
    with (folder / "fit.log").open("a") as log:
        environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
        if subprocess.call([*command, "--ckpt_path=auto"], stdout=log, stderr=log, env=environment):
            sys.exit(f"{folder} did not finish; see {log.name}")
    finished.write_text(described, encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--arms", nargs="+", help="by default all")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time, which share the cores")
    parser.add_argument("--output", type=Path, default=Path("runs/studies"))
    args, more = parser.parse_known_args()
    study, root = STUDIES[args.study], args.output / args.study
    if unknown := set(args.arms or ()) - study.arms.keys():
        parser.error(f"there is no arm {', '.join(sorted(unknown))}; there are: {', '.join(study.arms)}")

    with ThreadPoolExecutor(args.jobs) as pool:
        jobs = [
            pool.submit(
                train,
                root / arm / f"seed_{seed}",
                [*f"{study.flags} {study.arms[arm]} --seed_everything {seed}".split(), *more],
                max((os.cpu_count() or 1) // args.jobs, 1),
            )
            for arm in args.arms or study.arms
            for seed in args.seeds
        ]
    for job in jobs:
        job.result()
    runs = {arm: [mark.parent for mark in sorted(root.glob(f"{arm}/*/finished"))] for arm in study.arms}
    print(
        study_report.write(root, {arm: found for arm, found in runs.items() if found}, study.tags.split(), study.timed)
    )


if __name__ == "__main__":
    main()
