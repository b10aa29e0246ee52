"""Where a run lives, who may write there, and what a resumed run does about changed settings."""

import io
import json
import os
import re
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import Logger
from lightning.pytorch.strategies import DDPStrategy

from blt_reasoner.callbacks import Checkpoints
from blt_reasoner.cli import main
from blt_reasoner.datamodules import GSM8KDataModule
from blt_reasoner.errors import ReasonerError
from blt_reasoner.lightning_modules import ReasonerLightningModule
from tests import processes
from tests.helpers import (
    QUIET,
    contents,
    events,
    fit_flags,
    last_checkpoint,
    make_module,
    make_trainer,
    rows,
    write_rows,
)


class Elsewhere(Logger):
    """As W&B's and MLflow's loggers do, it calls the working folder its own."""

    name, version, save_dir = "project", "a1b2", "."

    def log_metrics(self, metrics, step=None):
        pass

    def log_hyperparams(self, params, *args, **kwargs):
        pass


@pytest.fixture
def fit(backbone, data_folder):
    """An epoch is 6 steps."""
    quick = "--data.val_size=0", "--trainer.log_every_n_steps=1"
    return lambda *more: main(fit_flags(backbone, data_folder, *quick, *more))


def curve(tag, folder="runs"):
    return [event.value for event in events(folder).Scalars(tag)]


@pytest.mark.parametrize("logger", ["tests.lightning_modules.test_runs.Elsewhere", "false"])
def test_the_folder_does_not_depend_on_the_logger(fit, logger):
    Path("config.yaml").write_text("mine: true")
    for steps in 1, 2:
        fit(f"--trainer.logger={logger}", f"--trainer.max_steps={steps}", "--ckpt_path=auto")
    assert sorted(path.name for path in Path().iterdir()) == ["config.yaml", "runs"]
    assert Path("config.yaml").read_text() == "mine: true"
    assert last_checkpoint("runs/version_0")["global_step"] == 2 and len(list(Path("runs").iterdir())) == 1


@pytest.mark.parametrize("logger", [Elsewhere(), False, True])
def test_nor_does_it_from_python(backbone, data_folder, logger):
    trainer = make_trainer(max_steps=1, logger=logger, default_root_dir="mine", limit_val_batches=0)
    trainer.fit(make_module(backbone), GSM8KDataModule(str(data_folder)))
    assert list(Path().rglob("last.ckpt")) == [Path("mine/lightning_logs/version_0/last.ckpt")]


@pytest.mark.parametrize(("taken", "put"), [("runs", "copy"), ("runs/version_0", "far/away")])
def test_a_copied_run_goes_on_where_it_lies(fit, taken, put):
    fit("--trainer.max_steps=1")
    shutil.copytree(taken, put)
    Path("root.yaml").write_text("trainer: {default_root_dir: runs}")
    before = contents("runs")
    main(["fit", f"--ckpt_path={put}", "--config=root.yaml", "--trainer.max_steps=2"])
    assert (
        contents("runs") == before and last_checkpoint(put)["global_step"] == 2 and len(curve("train/loss", put)) == 2
    )


def test_a_checkpoint_beside_the_users_own_config_goes_on_in_a_new_folder(fit):
    fit("--trainer.max_steps=1", "--trainer.default_root_dir=first")
    shutil.copy("first/version_0/last.ckpt", ".")
    Path("config.yaml").write_text("mine: true")
    main(["fit", "--ckpt_path=last.ckpt", "--trainer.max_steps=2", *QUIET])
    assert Path("config.yaml").read_text() == "mine: true" and last_checkpoint("runs")["global_step"] == 2


def test_a_second_process_is_refused_and_a_killed_one_holds_no_lock(backbone, data_folder):
    flags = fit_flags(backbone, data_folder, "--data.val_size=0", "--checkpoints.every_n_steps=1", "--ckpt_path=auto")
    (first,), deadline = processes.start([*flags, "--trainer.max_steps=100000"]), time.monotonic() + 60
    try:
        while not list(Path().glob("runs/*/last.ckpt")):
            assert first.is_alive() and time.monotonic() < deadline
            time.sleep(0.02)
        with pytest.raises(SystemExit, match="Another process is training in"):
            main(flags)
        assert first.is_alive() and len(list(Path().rglob("events.*"))) == 1
    finally:
        first.kill()
        first.join()
    steps = last_checkpoint("runs")["global_step"] + 1
    main([*flags, f"--trainer.max_steps={steps}"])
    assert last_checkpoint("runs")["global_step"] == steps


def test_a_refused_command_leaves_nothing_behind(fit, backbone):
    with pytest.raises(SystemExit, match="there is no answer"):
        main(
            fit_flags(
                backbone, write_rows("bare.jsonl", [{"question": f"{n}?"} for n in range(9)]), "--trainer.max_steps=1"
            )
        )
    assert not Path("runs").exists()
    fit("--trainer.max_steps=1")
    before = contents(".")
    for command, flag in (
        ("fit", "--model.num_slots=9"),
        ("fit", "--data.source=bare.jsonl"),
        ("test", "--data.source=no"),
    ):
        with pytest.raises(SystemExit, match="error"):
            main([command, "--ckpt_path=runs", flag])
    assert contents(".") == before


@pytest.mark.parametrize("command", ["validate", "test"])
def test_scores_are_logged_in_the_run_that_they_are_of(checkpoint, command):
    shutil.copytree(checkpoint.parent, "mine")
    main([command, "--ckpt_path=mine", *QUIET])
    assert len(curve("test/nll" if command == "test" else "val/nll", f"mine/{command}")) == 1
    assert [path.name for path in Path().iterdir()] == ["mine"]


@pytest.mark.parametrize(("change", "left"), [("--data.batch_size=11", 1 + 4), ("--data.batch_size=2", 5 + 22)])
def test_another_batch_size_keeps_the_epochs_and_the_rates_course(backbone, data_folder, change, left):
    """The run stops 12 rows into the second of four epochs of 21."""
    flags = fit_flags(backbone, data_folder, "--data.val_size=0", "--trainer.log_every_n_steps=1")
    processes.run([*flags, "--trainer.max_epochs=4", *processes.callback("Terminate", batch=9)], code=143)
    main(["fit", "--ckpt_path=runs", change])
    rates = curve("train/learning_rate")[-left:]
    assert last_checkpoint("runs")["global_step"] == 9 + left
    assert rates[0] == pytest.approx(5e-4) and rates == sorted(rates, reverse=True) and 0 < rates[-1] < 3e-4
    assert last_checkpoint("runs")["blt_reasoner"]["position"]["epoch"] == 4 == curve("epoch")[-1] + 1


@pytest.mark.parametrize(("limit", "steps"), [("max_epochs", 6), ("max_steps", 1)])
def test_a_finished_run_is_extended_at_a_useful_rate(fit, caplog, limit, steps):
    fit(f"--trainer.{limit}=1")
    main(["fit", "--ckpt_path=runs", f"--trainer.{limit}=2"])
    rates = curve("train/learning_rate")
    assert len(rates) == 2 * steps and rates[steps] == pytest.approx(5e-4)
    assert f"trainer.{limit} was 1 until now, and is 2" in caplog.text and "50% into the run" in caplog.text


def test_epochs_are_counted_right_across_stops_in_their_middle(fit):
    for steps in 2, 4, 6, 9, 14:
        fit(f"--trainer.max_steps={steps}", "--ckpt_path=auto")
    logged = events("runs").Scalars("epoch")
    assert [(event.step, event.value) for event in logged] == [(step, step // 6) for step in range(14)]
    with pytest.raises(SystemExit, match=r"max_epochs is now 3, but the run has reached its trainer\.max_steps of 14"):
        main(["fit", "--ckpt_path=runs", "--trainer.max_epochs=3"])
    main(["fit", "--ckpt_path=runs", "--trainer.max_epochs=3", "--trainer.max_steps=-1"])
    assert last_checkpoint("runs")["global_step"] == 18


def test_each_setting_that_changes_is_printed_and_no_other(fit, caplog):
    fit("--trainer.max_steps=1")
    changes = {
        "data": {"target": "answer", "chunking": "spread"},
        "model": {"loss": {"lambda_lm": 2}, "warmup_steps": 3},
        "trainer": {"max_steps": 2, "log_every_n_steps": 5},
        "checkpoints": {"every_n_steps": 7},
    }
    Path("other.yaml").write_text(json.dumps(changes))
    main(["fit", "--ckpt_path=runs", "--config=other.yaml"])
    printed = [message for message in caplog.messages if "until now" in message]
    assert "model.loss.lambda_lm was 8 until now, and is 2 from here on." in printed
    names = "data.target data.chunking model.loss.lambda_lm model.warmup_steps trainer.max_steps"
    names += " trainer.log_every_n_steps checkpoints.every_n_steps"
    assert sorted(message.split()[0] for message in printed) == sorted(names.split())


def test_changes_are_printed_from_python_too(backbone, data_folder, caplog):
    for steps, size in (1, 4), (2, 5):
        data, last = GSM8KDataModule(str(data_folder), batch_size=size), next(Path().rglob("last.ckpt"), None)
        make_trainer(max_steps=steps, limit_val_batches=0, callbacks=[Checkpoints()]).fit(
            make_module(backbone), data, ckpt_path=last
        )
    assert "data.batch_size was 4 until now" in caplog.text and "trainer.max_steps was 1 until now" in caplog.text


SGD = "--optimizer=torch.optim.SGD", "--optimizer.lr=0.01"
STEPPED = "--lr_scheduler=torch.optim.lr_scheduler.StepLR", "--lr_scheduler.step_size=1"


@pytest.mark.parametrize(
    ("first", "then", "message"),
    [
        ((), SGD, "optimizer.* saved optimiser"),
        (SGD, ["--optimizer.lr=0.5"], r"optimizer\.lr is 0\.5, but the run has 0\.01"),
        (SGD, STEPPED, "lr_scheduler.* saved optimiser"),
        ((), STEPPED, "lr_scheduler needs an optimizer"),
        (SGD, ["--model.learning_rate=0.5"], "would have no effect"),
        ((), ["--seed_everything=3"], "seed_everything is 3, but the run has 0"),
    ],
)
def test_a_flag_that_cannot_take_effect_on_a_resume_is_refused(fit, first, then, message):
    fit("--trainer.max_steps=1", *first)
    with pytest.raises(SystemExit, match=message):
        main(["fit", "--ckpt_path=runs", "--trainer.max_steps=2", *then])
    main(["fit", "--ckpt_path=runs", "--trainer.max_steps=2"])
    assert last_checkpoint("runs")["global_step"] == 2


def test_a_scheduler_beside_an_optimizer_takes_effect(fit):
    fit("--trainer.max_epochs=2", *SGD, *STEPPED)
    assert curve("train/learning_rate")[5:7] == pytest.approx([0.01, 0.001])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (
            ["fit", "--model.num_slot", "4", "--data.batch_sise=2"],
            r"Did you mean --(model.num_slots|data.batch_size)\?",
        ),
        (["fit", "--max_steps=4"], r"no setting max_steps. Did you mean --trainer.max_steps\?"),
        (["fit", "--model.loss.lambda_lk=4"], r"Did you mean --model.loss.lambda_(kl|lm)\?"),
        (["fit", "--config=typo.yaml"], r"Did you mean --model.bottleneck\?"),
        (["fit", "--ckpt=runs"], r"Did you mean --ckpt_path\?"),
        (["fit", "--zzzzqq"], "--help lists"),
        (["fit", "--model.num_slots=many"], "model.num_slots.*many"),
        (["fit", "--trainer.strategy=fsdp"], "FSDP is not supported"),
        (["fit", "--trainer.strategy=deepspeed_stage_2"], "DeepSpeed is not supported"),
        (["fit", "--trainer.strategy=FSDPStrategy"], "FSDP is not supported"),
    ],
)
def test_a_mistake_gets_one_line(words, message, capsys):
    Path("typo.yaml").write_text("model: {bottlenek: open}")
    with pytest.raises(SystemExit, match=message) as caught:
        main(words)
    assert len(str(caught.value).strip().splitlines()) == 1 and not capsys.readouterr().err


def test_a_sharding_strategy_is_refused_from_python(backbone, data_folder):
    strategy = type("MyFSDPStrategy", (DDPStrategy,), {"_configure_launcher": lambda self: None})()
    with pytest.raises(ReasonerError, match="FSDP is not supported"):
        make_trainer(strategy=strategy, max_steps=1).fit(make_module(backbone), GSM8KDataModule(str(data_folder)))


def test_only_ddp_takes_every_device(capsys):
    for name in "gsm8k", "aug_1b", "aug_gpt2", "demo", "chains", "ddp":
        with pytest.raises(SystemExit, match="0"):
            main(["fit", f"--config={name}", "--print_config"])
        assert re.search(r"devices: (\w+)", capsys.readouterr().out)[1] == ("auto" if name == "ddp" else "1")


def test_nothing_is_scored_in_inference_mode(backbone, data_folder):
    module, modes = make_module(backbone), []
    module.model.projector.register_forward_hook(lambda *_: modes.append(torch.is_inference_mode_enabled()))
    for command in "validate", "test", "predict":
        getattr(make_trainer(logger=False), command)(module, GSM8KDataModule(str(data_folder), val_size=2))
    assert modes and not any(modes)


def test_slurms_signal_saves_between_steps_and_only_a_requeued_job_takes_that_up(backbone, data_folder):
    Path("scontrol").write_text('#!/bin/sh\necho "$@" > requeued\n')
    Path("scontrol").chmod(0o755)
    slurm = {"SLURM_NTASKS": "1", "SLURM_JOB_NAME": "job", "SLURM_JOB_ID": "77", "PATH": f"{Path.cwd()}:{os.defpath}"}
    slurm |= dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"), "0")
    flags = fit_flags(
        backbone, data_folder, "--data.val_size=0", "--trainer.max_steps=5", "--trainer.log_every_n_steps=1"
    )
    number = int(signal.SIGUSR1)
    processes.run([*flags, *processes.callback("Terminate", batch=2, number=number)], code=128 + number, **slurm)
    assert Path("requeued").read_text() == "requeue 77\n" and last_checkpoint("runs")["global_step"] == 2
    processes.run(flags, **slurm, SLURM_RESTART_COUNT="1")
    processes.run(flags, **slurm)
    assert len(curve("train/loss", "runs/version_1")) == 5
    requeued, fresh = (last_checkpoint(f"runs/version_{run}")["state_dict"] for run in (0, 1))
    torch.testing.assert_close(requeued, fresh, atol=0, rtol=0)


def test_a_loaded_module_goes_where_map_location_put_the_saved_weights(checkpoint):
    """Lightning moves it to the device of the first tensor, which must not be one of the backbone's."""
    saved = torch.load(checkpoint)
    first = next(iter(saved["state_dict"].values()))
    ReasonerLightningModule.load_from_checkpoint(checkpoint).on_load_checkpoint(saved)
    assert next(iter(saved["state_dict"].values())) is first


def test_a_folder_of_the_wrong_depth_is_answered_with_what_to_give(checkpoint):
    shutil.copytree(checkpoint.parent, "study/ours/seed_0/version_0")
    for folder in "study", "study/ours":
        with pytest.raises(SystemExit, match="Give one run, such as study/ours/seed_0"):
            main(["test", f"--ckpt_path={folder}"])
    with pytest.raises(ReasonerError, match="is a folder"):
        ReasonerLightningModule.load_from_checkpoint("study/ours/seed_0")


def test_a_flipped_byte_is_refused_wherever_a_checkpoint_is_opened(checkpoint, backbone, data_folder):
    content = bytearray(checkpoint.read_bytes())
    weight = torch.load(checkpoint)["state_dict"]["model.projector.linear.weight"].numpy().tobytes()
    content[content.index(weight) + 4] ^= 1
    Path("flipped.ckpt").write_bytes(content)
    with pytest.raises(SystemExit, match="checksum is wrong"):
        main(["test", "--ckpt_path=flipped.ckpt"])
    for source in "flipped.ckpt", Path("flipped.ckpt").absolute().as_uri(), io.BytesIO(content):
        with pytest.raises(ReasonerError, match="checksum is wrong"):
            ReasonerLightningModule.load_from_checkpoint(source)
    with pytest.raises(ReasonerError, match="checksum is wrong"):
        make_trainer().test(make_module(backbone), GSM8KDataModule(str(data_folder)), ckpt_path="flipped.ckpt")


def test_a_backbone_with_another_tokenizer_is_refused(checkpoint, backbone):
    path = Path(shutil.copytree(backbone, "changed"), "tokenizer.json")
    description = json.loads(path.read_text())
    vocabulary = description["model"]["vocab"]
    vocabulary["8"], vocabulary["9"] = vocabulary["9"], vocabulary["8"]
    path.write_text(json.dumps(description))
    with pytest.raises(SystemExit, match=r"tokenizer .* is not the same"):
        main(["predict", f"--ckpt_path={checkpoint}", "--model.backbone=changed"])


def test_added_rows_do_not_move_a_run_to_another_epoch(backbone):
    main(fit_flags(backbone, write_rows("all.jsonl", rows(14)), "--data.val_size=2", "--trainer.max_epochs=2"))
    write_rows("all.jsonl", rows(22))
    main(["fit", "--ckpt_path=runs", "--trainer.max_epochs=3"])
    assert last_checkpoint("runs")["global_step"] == 3 + 3 + 5
