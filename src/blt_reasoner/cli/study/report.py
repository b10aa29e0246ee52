"""A study's table, its CSV file and its curves, from its scored runs."""

import csv
import io
import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import mean
from typing import Any

from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from blt_reasoner.cli.study.plan import Run
from blt_reasoner.diagnostics.statistics import proportion
from blt_reasoner.storage.files import check_output, replacing, write_text

FILES = TABLE, CSV, CURVES = "table.md", "results.csv", "curves.png"
HEADER = (
    "Arm",
    "Accuracy",
    "95% interval",
    "By seed",
    "Slots swapped",
    "Unfinished",
    "Training, minutes",
    "ms an answer",
)
FIRST_COLUMNS = "arm", "seed", "split", "problems", "accuracy", "accuracy_low", "accuracy_high", "accuracy_swapped"
MAKER = "blt-reasoner study"
SIGNS = {TABLE: b"| Arm | Accuracy |", CSV: b"arm,seed,split,", CURVES: MAKER.encode()}  # near the start of our own
Row = dict[str, Any]


def check_folder(root: Path) -> None:
    for name in FILES:
        check_output(root / name, "a study's results", lambda path: SIGNS[path.name] in path.read_bytes()[:200])


def write(root: Path, runs: Sequence[Run], split: str, figures: Sequence[str]) -> str:
    """Returns the table."""
    rows = [_row(run, split) for run in runs]
    arms = defaultdict(list)
    for row in rows:
        arms[row["arm"]].append(row)
    lines = [[*HEADER, *(f"`{tag}`" for tag in figures)], ["---"] * (len(HEADER) + len(figures))]
    lines += [_cells(seeds, figures) for seeds in arms.values()]
    counts = " or ".join(f"{count:,}" for count in sorted({row["problems"] for row in rows}))
    table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    table += f"\nMeans over seeds, on {counts} {'test' if split == 'test' else 'validation'} problems.\n"
    logged = list(dict.fromkeys(name for row in rows for name in row))
    if absent := [tag for tag in figures if tag not in logged]:
        table += f"No run logged {', '.join(f'`{tag}`' for tag in absent)}. {CSV} has every figure's name.\n"
    write_text(root / TABLE, table)
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys([*FIRST_COLUMNS, *logged])))
    writer.writeheader()
    writer.writerows(rows)
    write_text(root / CSV, text.getvalue())
    with replacing(root / CURVES) as file:
        _figure(runs).savefig(file, format="png", dpi=110, metadata={"Software": MAKER})
    return table


def _row(run: Run, split: str) -> Row:
    record, scores = run.record(), json.loads(run.scores(split).read_bytes())
    facts = {"arm": run.arm, "seed": run.seed, "split": split, "steps": record["steps"]}
    scores["problems"] = round(scores["problems"])
    return (
        facts
        | {"training_seconds": record["seconds"]}
        | {name: float(f"{x:.6g}") if isinstance(x, float) else x for name, x in scores.items()}
    )


def _cells(seeds: list[Row], figures: Sequence[str]) -> list[str]:
    """The seeds share their problems, so the interval is that of one run with the mean accuracy."""

    def cell(name: str, form: str, factor: float = 1) -> str:
        values = [row[name] for row in seeds if name in row]
        return format(factor * mean(values), form) if values else ""

    problems = seeds[0]["problems"]
    _, low, high = proportion(round(mean(row["accuracy"] for row in seeds) * problems), problems)
    return [
        f"`{seeds[0]['arm']}`",
        cell("accuracy", ".1%"),
        f"{low:.1%} to {high:.1%}",
        ", ".join(f"{row['accuracy']:.1%}" for row in seeds),
        cell("accuracy_swapped", ".1%"),
        cell("unfinished", ".1%"),
        cell("training_seconds", ".1f", 1 / 60),
        cell("ms_an_answer", ".1f"),
        *(cell(tag, ".3f") for tag in figures),
    ]


def _figure(runs: Sequence[Run]) -> Figure:
    """On the right, the slots of the first run that has a figure for each."""
    curves, arms = [run.record()["curves"] for run in runs], list(dict.fromkeys(run.arm for run in runs))

    def points(curve: dict[str, dict[str, float]], tag: str) -> tuple[list[int], list[float]]:
        steps = sorted(int(step) for step, figures in curve.items() if tag in figures)
        return steps, [curve[str(step)][tag] for step in steps]

    slotted = next((pair for pair in zip(runs, curves, strict=True) if points(pair[1], "acc_slot_1")[0]), None)
    figure = Figure((9, 3.6), layout="constrained")
    axes = figure.subplots(1, 2 if slotted else 1, sharex=True, sharey=True, squeeze=False)[0]
    lines = {}
    for run, curve in zip(runs, curves, strict=True):
        place = arms.index(run.arm)
        style = {"color": f"C{place}", "linestyle": ("-", "--", ":")[place // 10 % 3]}
        (lines[run.arm],) = axes[0].plot(*points(curve, "accuracy"), marker=".", **style)
    axes[0].set(title="Validation accuracy, a line for each seed", ylim=(0, 1.03))
    axes[0].yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(lines.values(), lines, loc="outside lower left", ncols=8, frameon=False, fontsize="small")
    if slotted:
        run, curve = slotted
        count = len({tag for figures in curve.values() for tag in figures if tag.startswith("acc_slot_")})
        for slot in range(1, count + 1):
            colour = colormaps["viridis"](0.9 * (slot - 1) / max(count - 1, 1))
            axes[1].plot(*points(curve, f"acc_slot_{slot}"), marker=".", color=colour, label=f"slot {slot}")
        axes[1].set(title=f"Each slot finds its step ({run})")
        axes[1].legend(frameon=False, ncols=1 + count // 9, fontsize="small")
    for plot in axes:
        plot.set_xlabel("steps")
        plot.set_xlim(left=0)
        plot.locator_params("x", integer=True)
        plot.spines[["top", "right"]].set_visible(False)
    return figure
