"""A trained model as a folder to share: PEFT's adapter files, the rest as safetensors, and a JSON config."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

from peft import get_peft_model_state_dict, set_peft_model_state_dict
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from blt_reasoner.backbone import locate
from blt_reasoner.errors import ReasonerError, first_line
from blt_reasoner.model import LatentModel
from blt_reasoner.saved import check_description, check_state, describe, saved_settings, trained_state

CONFIG, WEIGHTS, ADAPTER = "reasoner_config.json", "reasoner.safetensors", "adapter_model.safetensors"


def export(model: LatentModel, folder: str | Path) -> None:
    """The folder appears whole or not at all."""
    folder = Path(folder).resolve()
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise ReasonerError(f"{folder} exists and is not an empty folder. Name a new one.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch, "export")
        model.backbone.peft.save_pretrained(draft, save_embedding_layers=False)
        (draft / "README.md").unlink(missing_ok=True)  # PEFT's blank model card
        save_file({key: value.contiguous() for key, value in _rest(model).items()}, draft / WEIGHTS)
        (draft / CONFIG).write_text(json.dumps(describe(model), indent=2) + "\n", encoding="utf-8")
        draft.replace(folder)


def load_export(folder: str | Path, backbone: str | Path | None = None) -> LatentModel:
    folder = Path(folder).expanduser()
    try:
        description = json.loads((folder / CONFIG).read_text(encoding="utf-8"))
        rest, adapter = load_file(folder / WEIGHTS), load_file(folder / ADAPTER)
    except (OSError, ValueError, SafetensorError) as error:
        raise ReasonerError(
            f"{folder} is not a whole export ({first_line(error)}). Make one with `blt-reasoner export`."
        ) from error
    settings = saved_settings(description, str(folder))
    model = LatentModel(replace(settings, backbone=locate(backbone)) if backbone else settings)
    peft = model.backbone.peft
    check_description(model, description, str(folder))
    check_state(_rest(model), rest, str(folder / WEIGHTS))
    check_state(get_peft_model_state_dict(peft, save_embedding_layers=False), adapter, str(folder / ADAPTER))
    model.load_state_dict(rest, strict=False)  # the keys have just been compared
    set_peft_model_state_dict(peft, adapter)
    return model


def _rest(model: LatentModel) -> dict[str, Tensor]:
    return {key: value for key, value in trained_state(model).items() if not key.startswith("backbone.")}
