"""`blt-reasoner study`."""

import csv
import json
import os
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml

from blt_reasoner.cli import main
from blt_reasoner.cli.study import job, plan, pool
from blt_reasoner.diagnostics.statistics import proportion
from tests import processes
from tests.helpers import ROOT, contents, fit_flags, last_checkpoint, scalars


def write_study(backbone, source, arms, *more, **keys):
    flags = fit_flags(backbone, source, "--trainer.max_steps=2", "--data.val_size=5", *more)[1:]
    Path("mine.yaml").write_text(yaml.safe_dump({"flags": " ".join(flags), "arms": arms} | keys, sort_keys=False))
    return ["study", "mine.yaml", "--output=out"]


def results():
    with Path("out/results.csv").open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def started(monkeypatch):
    """The commands that the study starts. They run in this process, which spares each its imports."""
    commands = []

    def run(words, stdout, **_):
        folder, *command = words[len(pool.JOB) :]
        commands.append(command)
        code = 0
        try:
            job.main(Path(folder), command)
        except SystemExit as error:
            code = stdout.write(f"{error}\n".encode())
        return SimpleNamespace(returncode=code, poll=lambda: code, wait=lambda: code, communicate=lambda: None)

    monkeypatch.setattr(pool, "subprocess", SimpleNamespace(Popen=run, PIPE=None))
    monkeypatch.setattr(pool, "POLL_SECONDS", 0)
    monkeypatch.setattr(job, "_stop_with_the_study", lambda: None)
    return commands


def test_each_run_is_trained_once_and_the_table_has_what_it_logged(backbone, data_folder, checkpoint, started):
    """The runs start from a model that gets some answers right."""
    arms = {"ours": None, "plain": "--config no_cot --optimizer torch.optim.SGD --optimizer.lr 0"}
    flags = f"--init_from={checkpoint}", "--data.target=answer", "--data.val_size=19"
    words = write_study(backbone, data_folder, arms, *flags, figures=["typo", "val/z_rms"])
    main(words)
    main([*words, "--arms", "ours", "--seeds", "0", "1"])
    assert [command[0] for command in started] == ["fit", "fit", "validate", "validate", "fit", "validate"]
    assert [(row["arm"], row["seed"]) for row in results()] == [("ours", "0"), ("ours", "1"), ("plain", "0")]
    logged = [scalars(f"out/ours/seed_{seed}") for seed in (0, 1)]
    for row, run in zip(results(), logged, strict=False):
        for name in "accuracy", "accuracy_swapped", "nll":
            assert float(row[name]) == pytest.approx(run[f"val/{name}"], abs=1e-4)
        assert float(row["training_seconds"]) > 0 and float(row["ms_an_answer"]) > 0
    accuracy, rms = (sum(run[f"val/{name}"] for run in logged) / 2 for name in ("accuracy", "z_rms"))
    _, _, ours, plain, _, note, absent = Path("out/table.md").read_text().splitlines()
    assert accuracy > 0 and f"| `ours` | {accuracy:.1%} | {proportion(round(accuracy * 19), 19)[1]:.1%} to " in ours
    assert ours.endswith(f"| {rms:.3f} |") and plain.endswith("|  |") and "19 validation problems" in note
    assert absent.startswith("No run logged `typo`.") and Path("out/curves.png").stat().st_size
    main([*words, "--test"])
    assert [command[0] for command in started[6:]] == ["test"] * 3
    assert {(row["split"], row["problems"]) for row in results()} == {("test", "7")}
    before = contents("out")
    with pytest.raises(SystemExit, match=r"trained with trainer\.max_steps 2, and that is now 3"):
        main([*words, "--trainer.max_steps=3"])
    assert contents("out") == before


def test_a_failed_arm_is_named_the_others_go_on_and_it_can_be_mended(backbone, data_folder, started):
    with pytest.raises(SystemExit, match=r"bad, seed 0: num_slots is -1.*fit\.log"):
        main(write_study(backbone, data_folder, {"bad": "--model.num_slots=-1", "good": ""}))
    assert [row["arm"] for row in results()] == ["good"]
    main(write_study(backbone, data_folder, {"bad": "--model.num_slots=1", "good": ""}))
    assert [row["arm"] for row in results()] == ["bad", "good"]


def test_a_study_with_a_users_term_survives_a_kill(backbone, data_folder, started, caplog):
    """Only the study is killed. Its run saves and stops by itself, and the next study takes it up."""
    shutil.copy(ROOT / "examples/smooth_slots.py", "study_terms.py")
    arms = {"smooth": "--model.terms.smooth study_terms.SmoothSlots"}
    words = write_study(backbone, data_folder, arms, "--trainer.max_steps=30", "--trainer.check_val_every_n_epoch=9")
    (study,), folder, deadline = processes.start(words), Path("out/smooth/seed_0"), time.monotonic() + 120
    while not (folder / plan.RECORD).exists():
        assert study.is_alive() and time.monotonic() < deadline, Path("rank0.log").read_text()
        time.sleep(0.005)
    with pytest.raises(SystemExit, match="Another study is running"):
        main(words)
    study.kill()
    study.join()
    main(words)
    assert "Stopped by SIGTERM" in (folder / "fit.log").read_text() and "Going on from step" in caplog.text
    assert last_checkpoint(folder)["global_step"] == 30 and float(results()[0]["loss_smooth"]) > 0


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("arm: {a: ''}", "the key 'arm'"),
        ("flags: --config demo", "needs `arms`"),
        ("arms: {../a: ''}", "needs a name"),
        ("arms: {=a: ''}", "needs a name"),
        ("arms: {no: ''}", "in quotes"),
        ("arms: {a: '', A: ''}", "two arms"),
        ("arms: {a: codi}", "--config codi"),
        ("arms: {a: --config cody}", "arm a: The config cody is not a file"),
        ("arms: {a: {model: {num_slots: 2}}}", "must be text"),
        ("arms: {a: --data.source 'x}", "closing quotation"),
        ("arms: {a: '', b: --model.num_slot 3}", "The arm b: There is no setting model.num_slot"),
        ("arms: {a: --config codi --model.terms.teacher.wieght 3}", "terms.teacher.wieght. Teacher takes: weight"),
        ("arms: {a: --seed_everything 3}", "sets --seed_everything itself"),
    ],
)
def test_a_bad_study_is_refused_before_anything_is_written(text, cause):
    Path("mine.yaml").write_text(text)
    with pytest.raises(SystemExit, match=cause):
        main(["study", "mine.yaml"])
    assert not Path("runs").exists()


def test_a_users_own_table_is_never_replaced():
    Path("table.md").write_text("My notes")
    with pytest.raises(SystemExit, match="something other than a study's results"):
        main(["study", "chains", "--output=."])


@pytest.mark.parametrize("name", plan.shipped())
def test_every_arm_of_a_shipped_study_has_settings_of_its_own(name):
    study = plan.read_study(name)
    runs = [study.run(Path(), arm, 0) for arm in study.arms]
    assert len({json.dumps(run.settings(), sort_keys=True) for run in runs}) == len(runs) > 1


@pytest.mark.parametrize(
    ("visible", "runs", "jobs", "expected"),
    [("4,5,7", 9, None, ["4", "5", "7"]), ("4,5,7", 2, None, ["4,7", "5"]), ("4,5,7", 9, 4, ["4", "5", "7", "4"])],
)
def test_runs_are_spread_over_the_visible_gpus(monkeypatch, visible, runs, jobs, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    assert [share["CUDA_VISIBLE_DEVICES"] for share in pool.shares(runs, jobs)] == expected


def test_without_a_gpu_runs_share_the_cores(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    monkeypatch.setattr(pool, "BYTES_A_RUN", 1)
    assert pool.shares(2, None) == [{"OMP_NUM_THREADS": "4"}] * 2
    assert pool.shares(20, None) == [{"OMP_NUM_THREADS": "1"}] * 8
