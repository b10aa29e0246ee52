"""A run's folder: its files, finding one, and holding one for a single process."""

import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from blt_reasoner.errors import ReasonerError

LAST, BEST, CONFIG, TARGETS, LOCK = "last.ckpt", "best.ckpt", "config.yaml", "targets", ".lock"
PYTHON_RUNS = "lightning_logs"  # under the root, where a plain Trainer logs


def find_checkpoint(given: str | None, root: str) -> Path | None:
    """`last` and `auto` mean the newest run under `root`, and a folder the newest run in it."""
    if given is None:
        return None
    folder = Path(root if given in ("last", "auto") else given).expanduser()
    if given not in ("last", "auto") and not folder.is_dir():
        return folder
    found = [path for depth in ("", "version_*/", f"{PYTHON_RUNS}/*/") for path in folder.glob(depth + LAST)]
    if not found and any(folder.glob("adapter_config.json")):
        raise ReasonerError(
            f"{folder} is an export, for Reasoner.from_pretrained or --init_from. Give the run that it was made from."
        )
    if not found and given != "auto":
        deeper = min(folder.glob(f"*/seed_*/*/{LAST}"), default=None) or min(folder.glob(f"*/*/{LAST}"), default=None)
        advice = f"Give one run, such as {deeper.parents[1]}" if deeper else "For `fit` to start afresh, use auto"
        raise ReasonerError(f"There is no {LAST} in {folder}. {advice}.")
    return max(found, key=lambda path: path.stat().st_mtime_ns, default=None)


class Claim:
    """A folder that one process may write in. The system lifts the lock when the process ends, however it does."""

    def __init__(self, parent: Path, folder: Path | None = None) -> None:
        """Without a `folder`, it takes a new `version_N` in `parent`."""
        inner = (folder or parent).resolve()
        self._made = [path for path in (inner, *inner.parents) if not path.exists()]
        inner.mkdir(parents=True, exist_ok=True)
        if folder is None:
            inner = _new_version(inner)
            self._made.insert(0, inner)
        self.path, self._earlier = inner, set(inner.iterdir())
        self._lock = FileLock(inner / LOCK, timeout=0, thread_local=False)
        try:
            self._lock.acquire()
        except Timeout:
            raise ReasonerError(f"Another process is training in {inner}. Wait for it to end, or stop it.") from None

    def release(self) -> None:
        self._lock.release()

    def undo(self) -> None:
        """Leave things as they were found, for a command that was refused."""
        for path in set(self.path.iterdir()) - self._earlier:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        self.release()
        with suppress(OSError):  # another run may have started beside it
            for path in self._made:
                path.rmdir()


def _new_version(parent: Path) -> Path:
    numbers = (path.name.removeprefix("version_") for path in parent.glob("version_*"))
    for number in count(max((int(text) for text in numbers if text.isdecimal()), default=-1) + 1):
        with suppress(FileExistsError):  # another process was quicker
            (parent / f"version_{number}").mkdir()
            break
    return parent / f"version_{number}"
