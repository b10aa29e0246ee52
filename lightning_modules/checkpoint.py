"""The checkpoint's format: Lightning's, without the frozen backbone, plus a description of the model."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_only

from blt_reasoner.errors import ReasonerError
from blt_reasoner.model import LatentModel
from blt_reasoner.saved import check_description, check_state, describe, saved_settings, trained_state

KEY = "blt_reasoner"
PREFIX = "model."

report = rank_zero_only(logging.getLogger(__name__).warning)


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    if not Path(path).is_file():
        raise ReasonerError(f"There is no checkpoint at {path}.")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # damage shows as an error of zip, pickle, I/O or Unicode, by where it lies
        raise ReasonerError(
            f"{path} cannot be read: it is truncated, damaged or not a checkpoint ({type(error).__name__}). "
            "Copy it again, or use best.ckpt."
        ) from error
    saved_settings(checkpoint.get(KEY) if isinstance(checkpoint, dict) else None, str(path))
    return checkpoint


def trim(checkpoint: dict[str, Any], model: LatentModel, precision: str) -> None:
    state = _trained(model)
    if faulty := [key for key, value in state.items() if not value.isfinite().all()]:
        raise ReasonerError(f"{faulty[0]} is not finite, so no checkpoint was saved. Try a lower learning rate.")
    checkpoint["state_dict"], checkpoint[KEY] = state, describe(model) | {"precision": precision}


def complete(checkpoint: dict[str, Any], model: LatentModel) -> None:
    """Check that the checkpoint fits the model, and add the frozen weights so that it loads strictly."""
    check_description(model, checkpoint.get(KEY), "the checkpoint")
    check_state(_trained(model), checkpoint["state_dict"], "The checkpoint")
    checkpoint["state_dict"] = model.state_dict(prefix=PREFIX) | checkpoint["state_dict"]


def check_resumed(saved: Mapping[str, Any], asked: Mapping[str, Any]) -> None:
    """Refuse a change of settings that could not take effect, and name each change to the loss."""
    for name in "learning_rate", "weight_decay":
        if asked[name] != saved[name]:
            raise ReasonerError(
                f"model.{name} is {asked[name]}, but a resumed run goes on with its saved "
                f"optimiser, which has {saved[name]}. Leave the setting as it was, or start a new run."
            )
    for name, value in saved["loss"].items():
        if asked["loss"][name] != value:
            report(f"model.loss.{name} was {value:g} until now, and is {asked['loss'][name]:g} from here on.")


def _trained(model: LatentModel) -> dict[str, torch.Tensor]:
    return {PREFIX + key: value for key, value in trained_state(model).items()}
