"""Loading backbones, refusing those that could leak, tokenising, and encoding targets."""

import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from blt_reasoner.backbone import loading as backbone_module
from blt_reasoner.backbone.fast import block
from blt_reasoner.errors import ReasonerError
from blt_reasoner.losses import LossWeights
from blt_reasoner.model import target_cache
from blt_reasoner.model.batch_pass import BatchPass
from blt_reasoner.model.target_cache import TargetCache
from blt_reasoner.model.targets import encode_answer_for_infonce, encode_chunks_per_slot
from blt_reasoner.problems import Problem
from blt_reasoner.settings import LoraSettings
from tests import oracle
from tests.helpers import DEVICE, make_model, make_module, problems

HYBRID = {"layer_types": ["conv", "full_attention", "conv"]}


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("lfm2", HYBRID, "hybrid state"),
        ("granite", {"logits_scaling": 4.0}, "scales its logits"),
        ("bloom", {}, "not supported"),
    ],
)
def test_unsupported_backbones_are_refused_by_name(save_backbone, family, changes, reason):
    with pytest.raises(ReasonerError, match=f"{family}.*{reason}"):
        make_module(save_backbone(family, **changes))


def test_a_leak_that_the_config_does_not_show_is_found_by_running(save_backbone, monkeypatch):
    monkeypatch.setattr(backbone_module, "check_config", lambda *_: None)
    with pytest.raises(ReasonerError, match="carries state"):
        make_module(save_backbone("lfm2", **HYBRID))


def test_a_leak_is_found_in_a_late_block_whose_weights_hide_it(save_backbone, monkeypatch):
    monkeypatch.setattr(backbone_module, "check_config", lambda *_: None)
    folder = save_backbone("lfm2", layer_types=["full_attention", "full_attention", "conv"])
    lm = AutoModelForCausalLM.from_pretrained(folder)
    lm.model.layers[2].conv.out_proj.weight.data.zero_()  # until its adapter has learned
    lm.save_pretrained(folder)
    with pytest.raises(ReasonerError, match="carries state"):
        make_module(folder)


def test_weights_that_magnify_rounding_are_no_reason_to_refuse(save_backbone):
    make_module(save_backbone("llama", torch.bfloat16, initializer_range=0.5, num_hidden_layers=32))


def test_a_small_fault_in_our_block_is_refused(backbone, monkeypatch):
    turn = block.Block._turn
    monkeypatch.setattr(block.Block, "_turn", lambda *arguments: turn(*arguments[:-1], direction=1.1))
    with pytest.raises(ReasonerError, match="other states"):
        make_module(backbone)


@pytest.mark.parametrize(
    ("declared", "expected"),
    [([0], "<|endoftext|>"), ([0, "chat"], "<|im_end|>"), ([7], "<|im_end|>"), ([50256], "<|im_end|>")],
    ids=["base model", "chat model", "an ordinary token", "a default of another vocabulary"],
)
def test_solutions_end_with_a_token_that_the_model_writes(save_backbone, tokenizer, declared, expected):
    ids = [len(tokenizer) if index == "chat" else index for index in declared]
    folder = save_backbone("qwen3", vocab_size=len(tokenizer) + 1, eos_token_id=ids)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>"})
    tokenizer.save_pretrained(folder)
    (solution,) = make_module(folder).model.backbone.tokens.solutions(problems(1))
    assert tokenizer.decode(solution[-1]) == expected


def test_a_folder_without_a_tokenizer_or_a_model_is_refused(backbones):
    shutil.copytree(backbones["gpt2"], "bare", ignore=shutil.ignore_patterns("token*"))
    with pytest.raises(ReasonerError, match="tokenizer"):
        make_module("bare")
    with pytest.raises(ReasonerError, match=r"Cannot load the backbone \./nowhere"):
        make_module("./nowhere")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_slots": 0}, "Use bottleneck 'open'"),
        ({"pause": True, "bottleneck": "strict"}, "never see the question"),
        ({"bottleneck": "tight"}, "one of: masked, strict, open"),
        ({"num_slots": -1}, "num_slots is -1"),
        ({"learning_rate": float("nan")}, "learning_rate is nan"),
        ({"lora": LoraSettings(targets=["nothing"])}, "lora.targets"),
        ({"lora": LoraSettings(targets=["q_proj", "lm_head"])}, "stay frozen"),
    ],
)
def test_bad_settings_name_their_cause(backbone, options, message):
    with pytest.raises(ReasonerError, match=message):
        make_module(backbone, **options)


def test_a_term_of_weight_zero_has_no_head(backbone):
    model = make_module(backbone, loss=LossWeights(lambda_id=0, lambda_slot=0, lambda_words=0, lambda_mah=0)).model
    assert list(model.terms) == ["lm", "kl"]


def test_dropout_is_off_and_the_model_stays_an_ordinary_one(backbones):
    model, ids = make_model(backbones["gpt2"]).train(), torch.tensor([[1, 2, 3]], device=DEVICE)
    before = model.backbone.peft(ids).logits
    assert torch.equal(BatchPass(model, problems(3)).nll(), BatchPass(model, problems(3)).nll())
    assert torch.equal(model.backbone.peft(ids).logits, before)


def test_end_of_text_in_the_data_stays_text(backbone):
    tokens, problem = (
        make_module(backbone).model.backbone.tokens,
        Problem("a <|endoftext|>", ["b <|endoftext|> c"], "1"),
    )
    assert tokens.end not in tokens.questions([problem])[0]
    assert tokens.solutions([problem])[0].count(tokens.end) == 1
    assert tokens.text(tokens.solutions([problem])) == [problem.solution]


def test_targets_ignore_adapters_and_dropout_in_any_peft_model(backbones, tokenizer):
    config = LoraConfig(target_modules="all-linear", init_lora_weights=False, fan_in_fan_out=True)
    peft = get_peft_model(AutoModelForCausalLM.from_pretrained(backbones["gpt2"]), config).train()
    reference = make_model(backbones["gpt2"])
    short, long = (oracle.encode(reference, text).cpu() for text in ("a", "Box 1 holds pens. " * 9))
    chunks = encode_chunks_per_slot(peft, tokenizer, [["a", "Box 1 holds pens. " * 9], ["a"]], "cpu")
    expected = torch.stack([short, long, short, 0 * short]).view(2, 2, -1)
    torch.testing.assert_close(chunks, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(encode_answer_for_infonce(peft, tokenizer, ["a"], "cpu"), chunks[1, :1])
    assert peft.training and not chunks.requires_grad


def test_a_text_is_encoded_once_even_after_reopening(backbone, monkeypatch):
    model, encoded, encode = make_model(backbone), [], target_cache.encode_texts
    monkeypatch.setattr(target_cache, "encode_texts", lambda *args: encoded.extend(args[2]) or encode(*args))
    first = TargetCache(model.backbone, Path("targets")).lookup([["a", "b"], ["a"]], device=DEVICE)
    second = TargetCache(model.backbone, Path("targets")).lookup([["b", "c"]], device=DEVICE)
    assert encoded == ["a", "b", "c"]
    assert torch.equal(first.vectors[0, 1], second.vectors[0, 0])
    assert first.ids[0, 0] == first.ids[1, 0] != first.ids[0, 1] and first.ids[1, 1] == -1
    next(Path("targets").iterdir()).write_bytes(b"damaged" * 100)
    with pytest.raises(ReasonerError, match="delete it"):
        TargetCache(model.backbone, Path("targets")).lookup([["a"]], device=DEVICE)
