"""The benchmarks' commands run, and report what the runs logged. Nothing here is timed."""

import sys
from pathlib import Path

import pytest

from benchmarks import study
from blt_reasoner.cli import main
from tests.helpers import QUIET, scalars


def test_a_study_trains_each_arm_once_and_tabulates_its_logs(backbone, monkeypatch):
    commands = []
    monkeypatch.setattr(study.subprocess, "call", lambda words, **_: commands.append(words) or main(words[3:]))
    words = ["study", "chains", "--arms", "default", "no_cot", f"--model.backbone={backbone}", *QUIET]
    words += ["--data.chains.depth=1", "--model.max_new_tokens=3", "--trainer.max_steps=2"]
    monkeypatch.setattr(sys, "argv", words)
    study.main()
    study.main()
    assert len(commands) == 2
    root = Path("runs/studies/chains")
    _, _, default, no_cot = (root / "table.md").read_text().splitlines()
    assert f"| {scalars(root / 'default')['val/z_rms']:.3f} | never |" in default and "|  |  | never |" in no_cot
    assert (root / "curves.png").stat().st_size
    words.append("--trainer.max_steps=3")
    with pytest.raises(SystemExit, match="other flags"):
        study.main()
