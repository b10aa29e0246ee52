"""The fast path against the plain one."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch

from blt_reasoner.backbone.fast import folding, packed_attention, products
from blt_reasoner.losses import LossWeights
from blt_reasoner.model.batch_pass import BatchPass
from blt_reasoner.precision import autocast
from blt_reasoner.settings import LoraSettings
from tests import oracle
from tests.gradients import fast_loss, loss_and_gradients
from tests.helpers import BOTTLENECKS, DEVICE, FAMILIES, make_model, problems, relative_error

ALL_TERMS = LossWeights(lambda_id=0.7, lambda_slot=1.3, lambda_kl=0.01, lambda_decor=0.5, lambda_mah=0.9)


def assert_matches(model, batch, plain=oracle.loss):
    expected = loss_and_gradients(plain, model, batch)
    for name, value in loss_and_gradients(fast_loss, model, batch).items():
        assert expected[name].norm() > 0, name
        assert relative_error(value, expected[name]) < 1e-4, name


@pytest.mark.parametrize("bottleneck", BOTTLENECKS)
@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_every_gradient_match(backbones, family, bottleneck):
    assert_matches(make_model(backbones[family], bottleneck=bottleneck, loss=ALL_TERMS), problems(7))


@pytest.mark.parametrize("family", ["gpt2", "qwen3"])
@pytest.mark.parametrize(
    "options",
    [
        {"num_slots": 0, "bottleneck": "open"},
        {"pause": True, "bottleneck": "open"},
        {"num_slots": 1, "bottleneck": "strict"},
        {"num_slots": 8, "slot_scale": 4.0},
        {"activation_checkpointing": True},
        {"activation_checkpointing": True, "bottleneck": "strict"},
        {"parallel_passes": 2},
        {"parallel_passes": 5, "bottleneck": "strict"},
    ],
    ids=str,
)
def test_controls_and_options_match(backbones, family, options):
    model = make_model(backbones[family], loss=ALL_TERMS, **options)
    assert_matches(model, problems(5))


@pytest.mark.parametrize("chunking", ["step", "result"])
def test_the_term_on_words_matches(backbone, chunking):
    model = make_model(backbone, num_slots=5, loss=LossWeights(lambda_words=2))
    assert_matches(model, [replace(problem, chunking=chunking) for problem in problems(4)])


def test_answer_alone_matches(backbone):
    assert_matches(make_model(backbone), problems(5, target="answer"))


def test_adapters_on_some_layers_match(backbone):
    assert_matches(make_model(backbone, lora=LoraSettings(4, 3, ["q_proj", "down_proj"])), problems(5))


def test_qwen2_with_its_biases_matches(save_backbone):
    assert_matches(make_model(save_backbone("qwen2")), problems(5))


@pytest.mark.parametrize("bottleneck", BOTTLENECKS)
def test_the_layout_for_a_gpu_matches(backbone, bottleneck, monkeypatch):
    monkeypatch.setattr(packed_attention, "is_launch_bound", lambda device: True)
    monkeypatch.setattr(products, "_has_onednn", lambda device, dtype: False)
    assert_matches(make_model(backbone, bottleneck=bottleneck), problems(7))


@pytest.mark.parametrize(
    ("family", "bottleneck", "lora_b"),  # each value comes twice
    [(FAMILIES[i], BOTTLENECKS[j], (0.05, 1e-3, 1e-5)[(i + j) % 3]) for i in range(3) for j in range(3) if i != j],
)
def test_bfloat16_errs_at_most_twice_as_much_as_plain_peft(backbones, family, bottleneck, lora_b):
    """Rounding is a matter of luck, which the slot loop amplifies, so errors are pooled over four models."""
    results = {"truth": [], "plain": [], "fast": []}
    for seed in range(4):
        model, batch = make_model(backbones[family], lora_b, bottleneck=bottleneck, seed=seed), problems(6)
        for name, runs in results.items():
            precision = "32-true" if name == "truth" else "bf16-mixed"
            runs.append(loss_and_gradients(fast_loss if name == "fast" else oracle.loss, model, batch, precision))
            runs[-1]["tokens"] = token_losses(model, batch, precision, fast=name == "fast")
    for group in "tokens", "lora_A", "lora_B", "projector", "terms.id", "terms.slot", "terms.mah":
        truth, plain, fast = (
            torch.cat([value.flatten() for run in runs for name, value in run.items() if group in name])
            for runs in results.values()
        )
        assert relative_error(fast, truth) <= 2 * relative_error(plain, truth), group


@torch.no_grad()
def token_losses(model, batch, precision, fast):
    tokens = model.backbone.tokens
    with autocast(DEVICE, precision):
        if fast:
            return BatchPass(model, batch).decoded.packed_nll
        context = oracle.think(model, tokens.questions(batch))[1]
        logits, targets, real = oracle.teacher_force(model, context, tokens.solutions(batch))
    return torch.nn.functional.cross_entropy(logits.float().mT, targets, reduction="none")[real.bool()]


def test_an_update_far_below_bfloat16s_step_survives_the_fold(save_backbone):
    model = make_model(save_backbone("llama", torch.bfloat16, intermediate_size=2048), lora_b=3e-5)
    with autocast(DEVICE, "bf16-mixed"):
        layer = model.runner().blocks[0].mlp.up_proj
    frozen = layer.base_layer.weight
    update = (2 * layer.lora_B["default"].weight @ layer.lora_A["default"].weight).detach()
    ((fold, _),) = folding.Folder(torch.bfloat16, reused=True)([[layer]])
    folded = fold.forward(torch.eye(frozen.size(1), device=DEVICE)).T

    def share_kept(weight):
        return float(((weight.float() - frozen.float()) * update).sum() / update.square().sum())

    assert share_kept((frozen + update).bfloat16()) < 0.3
    assert share_kept(folded) == pytest.approx(1, abs=0.1)


def test_fewer_parallel_passes_settle_only_the_first_slots(backbone):
    with torch.no_grad():
        loop, jacobi = (
            BatchPass(make_model(backbone, num_slots=4, parallel_passes=passes), problems(3)).thought.z
            for passes in (None, 1)
        )
    torch.testing.assert_close(jacobi[:, :2], loop[:, :2], atol=1e-4, rtol=1e-4)
    assert relative_error(jacobi[:, 2:], loop[:, 2:]) > 0.01


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_step_is_freed_without_the_garbage_collector(backbone, checkpointing):
    model = make_model(backbone, activation_checkpointing=checkpointing)
    BatchPass(model, problems(3)).decoded.packed_nll.sum().backward()  # first calls import, which leaves cycles
    gc.disable()
    try:
        reading = BatchPass(model, problems(3))
        fold = weakref.ref(reading.runner.stack.folded)
        reading.decoded.packed_nll.sum().backward()
        del reading
        assert fold() is None
    finally:
        gc.enable()


def test_checkpointing_saves_less(backbone):
    def saved(checkpointing):
        model, sizes = make_model(backbone, activation_checkpointing=checkpointing), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
            BatchPass(model, problems(6)).nll()
        return sum(sizes)

    assert saved(True) < saved(False) / 3
