"""A study's file, and the runs that it stands for."""

import json
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import blt_reasoner.configs
from blt_reasoner.cli.flags import without_training_flags
from blt_reasoner.cli.layers import merged, read_config, read_layers
from blt_reasoner.errors import ReasonerError
from blt_reasoner.storage.files import write_text

SETTINGS, RECORD, FINISHED = "settings.json", "record.json", "finished"
KEYS = "flags", "arms", "figures"
OUR_FLAGS = "seed_everything", "ckpt_path", "trainer.default_root_dir"
CALLBACKS = "blt_reasoner.cli.study.records"


@dataclass(frozen=True)
class Run:
    arm: str
    seed: int
    folder: Path
    flags: list[str]

    def __str__(self) -> str:
        return f"{self.arm}, seed {self.seed}"

    @property
    def finished(self) -> bool:
        return (self.folder / FINISHED).exists()

    def scores(self, split: str) -> Path:
        return self.folder / f"{split}.json"

    def record(self) -> dict[str, Any]:
        path = self.folder / RECORD
        return json.loads(path.read_bytes()) if path.exists() else {"share": 0.0}

    def check(self) -> None:
        """A run made with other settings must never be taken for this one."""
        now, path = self.settings(), self.folder / SETTINGS
        started = self.finished or any(self.folder.glob("*/*.ckpt"))
        if started and not path.exists():
            raise ReasonerError(f"{self.folder} holds a run that no study made. Name another --output.")
        before = json.loads(path.read_bytes()) if started else now
        if changed := [name for name in before | now if before.get(name) != now.get(name)]:
            raise ReasonerError(
                f"{self.folder} was trained with {changed[0]} {before.get(changed[0], 'at its default')}, and that is "
                f"now {now.get(changed[0], 'at its default')}. Rename the arm, or name another --output."
            )

    def begin(self) -> list[str]:
        """Notes the settings, and returns the command that trains."""
        write_text(self.folder / SETTINGS, json.dumps(self.settings(), indent=2) + "\n")
        return ["fit", *self.flags, "--ckpt_path=auto", *self._own("Record", self.folder / RECORD)]

    def scoring(self, split: str) -> list[str]:
        command = "test" if split == "test" else "validate"
        last = ["--ckpt_path=last", "--trainer.logger=false", "--trainer.devices=1"]
        return [command, *without_training_flags(self.flags), *last, *self._own("Scores", self.scores(split))]

    def _own(self, callback: str, path: Path) -> list[str]:
        return [
            f"--seed_everything={self.seed}",
            f"--trainer.default_root_dir={self.folder}",
            "--trainer.enable_progress_bar=false",
            f"--trainer.callbacks+={CALLBACKS}.{callback}",
            f"--trainer.callbacks.path={path}",
        ]

    def settings(self) -> dict[str, Any]:
        layers = read_layers(self.flags)
        added = {
            f"{name} ({index})": value
            for index, layer in enumerate(layers)
            for name, value in merged([layer]).items()
            if name.endswith("+")
        }
        return json.loads(json.dumps(merged(layers) | added, default=str))


@dataclass(frozen=True)
class Study:
    name: str
    arms: dict[str, list[str]]  # each one's flags, with those of the whole study
    figures: list[str]  # more tags for the table, without their `val/`

    def run(self, root: Path, arm: str, seed: int) -> Run:
        return Run(arm, seed, root / arm / f"seed_{seed}", self.arms[arm])

    def finished(self, root: Path) -> list[Run]:
        """With whichever seeds they were trained."""
        marks = {arm: (root / arm).glob(f"seed_*/{FINISHED}") for arm in self.arms}
        seeds = {arm: [mark.parent.name.removeprefix("seed_") for mark in found] for arm, found in marks.items()}
        return [
            self.run(root, arm, seed) for arm in seeds for seed in sorted(map(int, filter(str.isdecimal, seeds[arm])))
        ]


def shipped() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(blt_reasoner.configs.__file__).parent.glob("studies/*.yaml"))}


def read_study(name: str, more: Sequence[str] = ()) -> Study:
    """`more` are flags that come after those of the file."""
    if not Path(name).is_file() and name not in shipped():
        raise ReasonerError(f"The study {name} is not a file, nor one of: {', '.join(shipped())}.")
    path = Path(name) if Path(name).is_file() else shipped()[name]
    written = read_config(path)
    if unknown := [key for key in written if key not in KEYS]:
        raise ReasonerError(f"{path} has the key {unknown[0]!r}, but a study has only: {', '.join(KEYS)}.")
    if not isinstance(given := written.get("arms"), dict) or not given:
        raise ReasonerError(f'{path} needs `arms`, each with its flags, as in: arms: {{ours: "", codi: --config codi}}')
    arms, common = dict[str, list[str]](), _words(written.get("flags"), f"{path}: flags")
    for arm, flags in given.items():
        if isinstance(arm, bool) or not re.fullmatch(r"\w[\w.+=-]*", str(arm)):
            raise ReasonerError(f"{path}: the arm {arm!r} needs a name of letters, digits and _ . + = -, in quotes.")
        if str(arm).casefold() in map(str.casefold, arms):
            raise ReasonerError(f"{path}: two arms are named {arm}, letter case aside, and would share a folder.")
        own = _words(flags, f"{path}: arms.{arm}")
        for words in common, own, list(more):
            _check_flags(words, f"{path}, arm {arm}")
        arms[str(arm)] = [*common, *own, *more]
    figures = _words(written.get("figures"), f"{path}: figures")
    return Study(path.stem, arms, [tag.removeprefix("val/") for tag in figures])


def _words(value: Any, origin: str) -> list[str]:
    parts = value if isinstance(value, list) else [value or ""]
    if any(isinstance(part, dict | list) for part in parts):
        raise ReasonerError(f"{origin} must be text as on a command line, such as --model.num_slots 8.")
    try:
        return [word for part in parts for word in shlex.split(str(part))]
    except ValueError as error:
        raise ReasonerError(f"{origin} cannot be split into words: {error}.") from error


def _check_flags(words: list[str], origin: str) -> None:
    if words and not words[0].startswith("-"):
        raise ReasonerError(f"{origin}: {words[0]!r} is not a flag. A config is given as --config {words[0]}.")
    try:
        named = merged([layer for layer in read_layers(words) if layer.flag])
    except ReasonerError as error:
        raise ReasonerError(f"{origin}: {error}") from error
    if ours := [name for name in OUR_FLAGS if name in named]:
        raise ReasonerError(f"{origin}: the study sets --{ours[0]} itself, from --seeds and --output.")
