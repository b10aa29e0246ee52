"""The checkpoint's format: Lightning's, without the frozen backbone, plus a description of the model and the run."""

import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

import torch
from fsspec import url_to_fs
from torch import nn

from blt_reasoner.errors import ReasonerError
from blt_reasoner.model.latent_model import LatentModel
from blt_reasoner.storage.classes import plain_settings
from blt_reasoner.storage.description import check_state, check_version, describe, restore, trained_state
from blt_reasoner.storage.migration import migrate_checkpoint

KEY = "blt_reasoner"
SETTINGS, DATA_SETTINGS = "hyper_parameters", "datamodule_hyper_parameters"
PREFIX = "model."
type Source = str | Path | IO  # as Lightning takes a checkpoint: a path, a URL or an open file


def check_whole(source: Source) -> None:
    """A checkpoint is a zip file with a checksum for each tensor, which torch writes and does not read."""
    with _reading(source) as file, zipfile.ZipFile(file) as archive:
        damaged = archive.testzip()
    if damaged:
        raise _unreadable(source, "a checksum is wrong")


def read_checkpoint(source: Source) -> dict[str, Any]:
    check_whole(source)
    with _reading(source) as file:
        checkpoint = torch.load(file, map_location="cpu", weights_only=True)
    upgrade(checkpoint, _name(source))
    return checkpoint


def upgrade(checkpoint: Any, source: str) -> None:
    check_version(checkpoint.get(KEY) if isinstance(checkpoint, dict) else None, source)
    migrate_checkpoint(checkpoint, checkpoint[KEY], PREFIX)


def check_class(checkpoint: dict[str, Any], kind: type) -> None:
    """A subclass may have heads and settings of its own. Its name is enough, since a class may move."""
    path = checkpoint[KEY]["classes"].get("model", kind.__name__)
    if path.rpartition(".")[2] not in [base.__name__ for base in kind.__mro__]:
        raise ReasonerError(f"The checkpoint is of the class {path}. Import it, and call its load_from_checkpoint.")


def trim(checkpoint: dict[str, Any], module: nn.Module, model: LatentModel, settings: dict[str, Any]) -> None:
    """Leave the frozen backbone out, and any setting that could not be read back without running code."""
    state = trained_state(module)
    if faulty := [key for key, value in state.items() if not value.isfinite().all()]:
        raise ReasonerError(f"{faulty[0]} is not finite, so no checkpoint was saved. Try a lower learning rate.")
    checkpoint["state_dict"], checkpoint[KEY] = state, describe(model) | {"ledger": model.ledger.state_dict()}
    checkpoint[SETTINGS] = saved_settings(checkpoint[SETTINGS], settings)
    checkpoint[DATA_SETTINGS] = plain_settings(checkpoint.get(DATA_SETTINGS, {}))


def saved_settings(hyperparameters: Mapping[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """A subclass's `save_hyperparameters` adds its own, and also puts ours back as they were given."""
    return {
        name: value for name, value in plain_settings(hyperparameters).items() if name not in ("callbacks", "compile")
    } | settings


def complete(checkpoint: dict[str, Any], module: nn.Module, model: LatentModel) -> None:
    """Check that the checkpoint fits the module, and add the frozen weights so that it loads strictly."""
    upgrade(checkpoint, "The checkpoint")
    restore(model, checkpoint[KEY], checkpoint[KEY]["ledger"], "the checkpoint")
    check_state(trained_state(module), checkpoint["state_dict"], "The checkpoint")
    saved = checkpoint["state_dict"]  # they come first, as `load_from_checkpoint` takes its device from the first
    checkpoint["state_dict"] = saved | module.state_dict() | saved


@contextmanager
def _reading(source: Source) -> Iterator[IO]:
    """An open file is left where it was."""
    try:
        path = str(source)
        with url_to_fs(path)[0].open(path) if isinstance(source, str | Path) else nullcontext(source) as file:
            start = file.tell()
            yield file
            file.seek(start)
    except FileNotFoundError:
        raise ReasonerError(f"There is no checkpoint at {source}.") from None
    except IsADirectoryError:
        raise ReasonerError(f"{source} is a folder. Give a checkpoint's file, such as version_0/last.ckpt.") from None
    except Exception as error:  # damage shows as an error of zip, I/O, Unicode or pickle, by where it lies
        raise _unreadable(source, type(error).__name__) from error


def _name(source: Source) -> str:
    return str(source) if isinstance(source, str | Path) else "The checkpoint"


def _unreadable(source: Source, cause: str) -> ReasonerError:
    return ReasonerError(
        f"{_name(source)} cannot be read: it is truncated, damaged or not a checkpoint ({cause}). "
        "Copy it again, or use the run's other checkpoint."
    )
