"""An export's model card, in the format of the Hugging Face Hub."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2
from huggingface_hub import EvalResult, ModelCardData

from blt_reasoner.backbone.loading import is_hub_id
from blt_reasoner.model.latent_model import LatentModel
from blt_reasoner.storage.description import own_parts
from blt_reasoner.storage.reports import Report

CARD = "README.md"


class History(NamedTuple):
    """What a model does not know of itself."""

    data: str | None = None  # the source that it was trained on
    steps: int | None = None
    reports: Sequence[Report] = ()


def card(model: LatentModel, name: str, history: History) -> str:
    data, steps, reports = history
    settings, scores = model.settings, [report for report in reports if report["kind"] != "audit"]
    results = [
        EvalResult(
            task_type="text-generation",
            dataset_type=_public(score["source"]),
            dataset_name=_public(score["source"]),
            dataset_split=score["kind"],
            metric_type="accuracy",
            metric_value=round(score["accuracy"], 4),
        )
        for score in scores
    ]
    header = ModelCardData(
        base_model=settings.backbone if is_hub_id(settings.backbone) else None,
        datasets=[data] if data and is_hub_id(data) else None,
        library_name="blt-reasoner",
        pipeline_tag="text-generation",
        tags=["lora", "latent-reasoning"],
        model_name=name,
        eval_results=results or None,
    )
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"code": _code, "public": _public, "percent": "{:.1%}".format}
    return environment.from_string(Path(__file__).with_name("card.md").read_text(encoding="utf-8")).render(
        header=header.to_yaml(),
        name=name,
        settings=settings,
        backbone_on_hub=is_hub_id(settings.backbone),
        terms=model.named_terms(),
        own=own_parts(model),
        data=data,
        steps=steps,
        scores=scores,
        audits=[report for report in reports if report["kind"] == "audit"],
    )


def _public(source: str) -> str:
    """A path is of no use to a stranger, and may say more than its owner means to."""
    return source if is_hub_id(source) else Path(source).name


def _code(text: str) -> str:
    """As a span of code, in which Markdown reads nothing but a table's bar."""
    return "`" + " ".join(text.replace("`", "'").replace("|", "¦").split()) + "`"
