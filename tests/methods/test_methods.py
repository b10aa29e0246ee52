"""Coconut, CODI and SIM-CoT: each against its plain version, and through all that our own method has."""

import ast
import json
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st

import blt_reasoner
from blt_reasoner import BatchPass, Progress, Reasoner, ReasonerError
from blt_reasoner.cli import main
from blt_reasoner.methods.coconut import Curriculum
from blt_reasoner.settings import LoraSettings
from blt_reasoner.training.calibration import calibrate
from tests import processes
from tests.gradients import loss_and_gradients
from tests.helpers import (
    DEVICE,
    QUIET,
    ROOT,
    events,
    fit_flags,
    last_checkpoint,
    lines,
    problems,
    relative_error,
    scalars,
)
from tests.methods import plain
from tests.methods.building import METHODS, method_loss, method_module


def make_method(backbone, name):
    torch.manual_seed(0)
    model = method_module(name, backbone, lora=LoraSettings(4)).model
    for key, weight in model.named_parameters():
        if "lora_B" in key or key == "markers":
            weight.data += 0.05 * torch.randn_like(weight)
    calibrate(model.to(DEVICE), problems(8))
    return model


def method_flags(backbone, source, name, *more):
    """An epoch is 6 batches of 4."""
    _, *sizes = (flag for flag in fit_flags(backbone, source, "--data.val_size=5") if "slots" not in flag)
    return ["fit", f"--config={name}", *sizes, "--trainer.log_every_n_steps=1", *more]


@pytest.mark.parametrize("family", ["gpt2", "qwen3"])
@pytest.mark.parametrize(
    ("name", "share", "expected"),
    [
        *(("coconut", 0.1 + 0.2 * stage, partial(plain.coconut, stage=stage)) for stage in (0, 1, 3, 4)),
        ("codi", 0, plain.codi),
        ("sim_cot", 0, plain.sim_cot),
    ],
)
def test_loss_and_every_gradient_match_the_plain_version(backbones, family, name, share, expected):
    """No slot changes when the probe and MAH train beside it, so they are left out of the plain version."""
    model, batch = make_method(backbones[family], name), problems(7, target="answer")
    fast = loss_and_gradients(partial(method_loss, progress=Progress(0, share, 10)), model, batch)
    truth = loss_and_gradients(expected, model, batch)
    readers = tuple(f"terms.{name}." for name, term in model.named_terms().items() if term.only_reads)
    compared = [key for key in truth if not key.startswith((*readers, "loss"))]
    assert len(readers) == 2 and "markers" in compared and all(truth[key].norm() > 0 for key in compared)
    for key in compared:
        assert relative_error(fast[key], truth[key]) < 1e-4, key
    with torch.no_grad():
        own = method_loss(model, batch, progress=Progress(0, share, 10), readers=False)
    assert relative_error(own, truth["loss"]) < 1e-4


@torch.no_grad()
def test_generation_reads_the_markers_as_training_does(backbone):
    batch = BatchPass(make_method(backbone, "codi"), problems(4))
    ids = batch.generate(batch.memory, 4)
    forced = batch.model.decode(batch.runner, batch.memory, ids)
    assert batch.runner.output.logits(forced.states.last).argmax(-1).tolist() == [i for row in ids for i in row]
    batch.model.markers[1] += 1
    assert batch.generate(batch.memory, 4) != ids


@pytest.mark.parametrize("name", METHODS)
def test_a_method_resumes_exactly_and_goes_through_every_command(backbone, data_folder, name):
    """Coconut is stopped at the end of its second stage."""
    flags = method_flags(backbone, data_folder, name, "--trainer.max_steps=10")
    main([*flags, "--trainer.default_root_dir=whole"])
    processes.run([*flags, *processes.callback("Terminate", batch=4)], code=143)
    main(["fit", "--ckpt_path=runs"])
    torch.testing.assert_close(*(last_checkpoint(run)["state_dict"] for run in ("runs", "whole")), atol=0, rtol=0)
    assert {"val/swap_gap", "val/acc_z2y", "val/acc_result", "val/spread", "val/mah_error"} <= scalars("runs").keys()
    main(["audit", "--ckpt_path=runs", *QUIET])
    assert json.loads(Path("audit/audit.json").read_text())["readout"]
    for command in "predict", "export":
        main([command, "--ckpt_path=runs", *QUIET])
    solutions = Reasoner.from_pretrained("export").solve([line["question"] for line in lines()], return_readout=True)
    assert [solution.text for solution in solutions] == [line["text"] for line in lines()]
    from_lens = [said.startswith("next: ") for said in solutions[0].readout]
    assert from_lens and all(from_lens) == (name != "sim_cot")  # which has a decoder of steps
    assert f"blt_reasoner.methods.{name}." in Path("export/README.md").read_text()


@pytest.mark.parametrize("name", ["coconut", "sim_cot"])
def test_two_ranks_end_at_the_weights_of_one_process(backbone, data_folder, name):
    """SIM-CoT has all of CODI's terms. The last batch of an epoch leaves the second rank without a row."""
    flags = method_flags(backbone, data_folder, name, "--trainer.max_steps=5", "--trainer.limit_val_batches=0")
    flags += ["--optimizer=torch.optim.SGD", "--optimizer.lr=0.002"]
    main([*flags, "--data.batch_size=10", "--trainer.default_root_dir=one"])
    processes.run([*flags, "--data.batch_size=5"], ranks=2)
    torch.testing.assert_close(*(last_checkpoint(run)["state_dict"] for run in ("runs", "one")), atol=1e-5, rtol=0)


def test_coconuts_optimiser_forgets_at_each_stage_and_only_then(backbone, data_folder):
    main(method_flags(backbone, data_folder, "coconut", "--trainer.max_steps=15", "--trainer.limit_val_batches=0"))
    assert [event.value for event in events("runs").Scalars("train/stage_coconut")] == [s // 3 for s in range(15)]
    assert {int(state["step"]) for state in last_checkpoint("runs")["optimizer_states"][0]["state"].values()} == {3}


@given(st.integers(1, 8), st.integers(1, 40), st.integers(0, 5), st.integers(1, 9))
def test_each_stage_gets_its_share_of_any_run(replaced, each, first, last):
    steps = first + replaced * each + last
    term = Curriculum(first_stage=first / steps, last_stage=last / steps)
    term.replaced = replaced
    stages = [term.stage(Progress(step, step / steps, steps)) for step in range(steps)]
    assert stages == [0] * first + [1 + step // each for step in range(replaced * each)] + [replaced + 1] * last


def test_coconut_refuses_slots_and_shares_that_make_no_stages(backbone):
    with pytest.raises(ReasonerError, match=r"num_slots \(5\) to be a multiple of per_step \(2\)"):
        method_module("coconut", backbone, num_slots=5)
    with pytest.raises(ReasonerError, match="below 1"):
        Curriculum(first_stage=0.8)
    with pytest.raises(ReasonerError, match=r"needs trainer\.max_steps"):
        Curriculum().stage(Progress())


@pytest.mark.parametrize(
    ("configs", "rate", "weight"),
    [(["aug_gpt2", "codi"], 3e-3, 1), (["aug_1b", "sim_cot"], 8e-4, 20), (["chains", "codi"], 1e-3, 1)],
)
def test_the_papers_settings_come_only_with_their_configs(configs, rate, weight, capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["fit", *(f"--config={name}" for name in configs), "--print_config"])
    model = yaml.safe_load(capsys.readouterr().out)["model"]
    assert (model["learning_rate"], model["terms"]["distillation"]["init_args"]["weight"]) == (rate, weight)
    assert model["lora"]["alpha"] == (None if "chains" in configs else 32) and model["loss"]["lambda_slot"] == 0


@pytest.mark.parametrize("name", METHODS)
def test_a_method_is_short_and_imports_public_names(name):
    text = (ROOT / f"src/blt_reasoner/methods/{name}.py").read_text()
    ours = [n for n in ast.walk(ast.parse(text)) if isinstance(n, ast.ImportFrom) and n.module.startswith("blt_")]
    assert [node.module for node in ours] == ["blt_reasoner"] and len(text.splitlines()) <= 150
    assert {name.name for name in ours[0].names} <= set(blt_reasoner.__all__)
