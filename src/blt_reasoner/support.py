"""Refuses a backbone unless the bottleneck can be shown to hold for it."""

from typing import Any

import torch

from blt_reasoner.errors import ReasonerError, first_line
from blt_reasoner.packing import pack
from blt_reasoner.runner import Runner


def check_config(name: str, config: Any) -> None:
    """What the configuration gives away, before any weights are fetched."""
    kinds = set(getattr(config, "layer_types", None) or ())
    if others := sorted(kinds - {"full_attention", "sliding_attention"}):
        raise _refusal(name, config, f"it has hybrid state ({', '.join(others)} layers), which no mask controls")
    if "sliding_attention" in kinds or (not kinds and getattr(config, "sliding_window", None)):
        raise _refusal(name, config, "it uses sliding windows")
    if any(value for key, value in config.to_dict().items() if "softcap" in key or "soft_cap" in key):
        raise _refusal(name, config, "it uses soft caps")


@torch.no_grad()
def check_behaviour(name: str, lm: Any) -> None:
    """Run a few tokens: rows must not touch each other, and must come out as they do from transformers."""
    row = [4, 5, 6, 7]
    try:
        runner, results = Runner(lm), []
        for neighbour in [1, 2, 3], [3, 1, 2]:
            ids, packing = pack([neighbour, row], runner.device)
            results.append(runner.read(runner.embedding(ids), packing).last[len(neighbour) :])
    except Exception as error:  # other architectures fail in ways of their own
        raise _refusal(name, lm.config, f"it cannot run on packed rows ({first_line(error)})") from error
    if not torch.allclose(results[0], results[1], rtol=1e-5, atol=1e-5):
        raise _refusal(name, lm.config, "it carries state between positions outside the attention that we mask")
    plain = {"input_ids": torch.tensor([row]), "use_cache": False}
    states = lm.base_model(**plain).last_hidden_state
    if (results[0] - states[0]).norm() > 0.1 * states.norm():  # loose, since the weights may be bfloat16
        raise _refusal(name, lm.config, "it gives other states on packed rows than on plain ones")
    if not torch.allclose(runner.output.logits(states).float(), lm(**plain).logits.float(), rtol=0.01, atol=1e-4):
        raise _refusal(name, lm.config, "it scales or caps its logits after the output layer")


def _refusal(name: str, config: Any, reason: str) -> ReasonerError:
    return ReasonerError(
        f"The backbone {name} ({config.model_type}) is not supported: {reason}. "
        "Use one of the GPT-2, Llama or Qwen3 families."
    )
