"""What checkpoints and exports hold of a model, and the checks made before they are loaded."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from torch import Tensor

from blt_reasoner.errors import ReasonerError
from blt_reasoner.model import LatentModel
from blt_reasoner.settings import ModelSettings

FORMAT_VERSION = 1


def trained_state(model: LatentModel) -> dict[str, Tensor]:
    """The adapters, heads and buffers: everything but the frozen backbone."""
    state = model.state_dict()
    return {key: value for key, value in state.items() if not key.startswith("backbone.") or ".lora_" in key}


def describe(model: LatentModel) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "settings": asdict(model.settings),
        "backbone_fingerprint": model.backbone.fingerprint,
    }


def saved_settings(description: Any, source: str) -> ModelSettings:
    version = description.get("format_version") if isinstance(description, dict) else None
    if not isinstance(version, int):
        raise ReasonerError(f"{source} was not written by BLT-Reasoner: it has no format version.")
    if version > FORMAT_VERSION:
        raise ReasonerError(
            f"{source} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade blt-reasoner."
        )
    return ModelSettings(**description["settings"])


def check_description(model: LatentModel, description: Any, source: str) -> None:
    """Refuse weights that were trained for another backbone or architecture."""
    saved = saved_settings(description, source)
    if description["backbone_fingerprint"] != model.backbone.fingerprint:
        raise ReasonerError(
            f"{source} was trained on the backbone {saved.backbone}, and the weights now at "
            f"{model.settings.backbone} are not the same. Give the backbone that it was trained on."
        )
    asked = model.settings.architecture()
    for name, value in saved.architecture().items():
        if asked[name] != value:
            raise ReasonerError(
                f"model.{name} is {asked[name]}, but {source} was trained with {value}. "
                "Leave the setting as it was, or train a new model."
            )


def check_state(expected: Mapping[str, Tensor], found: Mapping[str, Tensor], source: str) -> None:
    """Lenient loading would leave part of a model at random, without a word."""
    faults = {
        "missing": expected.keys() - found.keys(),
        "unexpected": found.keys() - expected.keys(),
        "misshapen": {key for key in expected.keys() & found.keys() if expected[key].shape != found[key].shape},
    }
    for fault, keys in faults.items():
        if keys:
            raise ReasonerError(f"{source} has {len(keys)} {fault} weights, such as {min(keys)}.")
