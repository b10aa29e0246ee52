"""Finding shipped configs, and the checkpoints of earlier runs."""

from pathlib import Path

import blt_reasoner.configs
from blt_reasoner.backbone import locate
from blt_reasoner.callbacks.checkpoints import LAST
from blt_reasoner.errors import ReasonerError


def with_shipped_configs(words: list[str]) -> list[str]:
    """Replace the name of a shipped config, after `--config`, by its path."""
    shipped = {path.stem: str(path) for path in Path(blt_reasoner.configs.__file__).parent.glob("*.yaml")}
    words = [part for word in words for part in (word.split("=", 1) if word.startswith("--config=") else [word])]
    for index, word in enumerate(words[1:], 1):
        if words[index - 1] in ("--config", "-c") and not Path(word).is_file():
            if word not in shipped:
                raise ReasonerError(f"The config {word} is not a file, nor one of: {', '.join(sorted(shipped))}.")
            words[index] = shipped[word]
    return words


def find_checkpoint(given: str | None, root: str) -> Path | None:
    """`last` and `auto` mean the newest run under `root`, and a folder the newest run in it."""
    if given is None:
        return None
    folder = Path(root if given in ("last", "auto") else given).expanduser()
    if given not in ("last", "auto") and not folder.is_dir():
        return folder
    found = [path for depth in ("", "version_*/", "lightning_logs/*/") for path in folder.glob(depth + LAST)]
    if not found and given != "auto":
        raise ReasonerError(f"There is no {LAST} in {folder}. To resume if there is one and else start, use auto.")
    return max(found, key=lambda path: path.stat().st_mtime_ns, default=None)


def check_source(saved: str, asked: str, words: list[str]) -> None:
    """A run often overrides its config's source, and resuming with that config alone must not move it to other data."""
    if saved not in (asked, locate(asked)) and not any(word.partition("=")[0] == "--data.source" for word in words):
        raise ReasonerError(
            f"This run was trained on {saved}, but the config names {asked}. "
            "Add --data.source with the one that it should go on with."
        )
