"""Files of format 1 open, give the answers that they gave, and resume.

The fixture holds a tiny backbone, its data, a run and an export, all written by commit 8ef830c. The InfoNCE heads'
matrices were kept at simple values, so that it compresses.
"""

import json
import tarfile
from pathlib import Path

import pytest
import torch

from blt_reasoner import Reasoner
from blt_reasoner.cli import main
from blt_reasoner.lightning_modules import ReasonerLightningModule
from blt_reasoner.storage.checkpoint_format import read_checkpoint
from tests.helpers import ROOT, events, last_checkpoint, lines, write_rows


@pytest.fixture(autouse=True)
def unpacked(isolated):
    with tarfile.open(ROOT / "tests/fixtures/format_1.tar.xz") as archive:
        archive.extractall(filter="data")


def scored(*flags):
    main(["test", "--ckpt_path=run", "--output=results.json", *flags])
    return [
        (figures["problems"], figures["trained"]) for figures in json.loads(Path("results.json").read_text())["sets"]
    ]


def test_the_checkpoint_the_export_and_a_new_export_give_the_stored_answers():
    stored = json.loads(Path("answers.json").read_text())
    main(["export", "--ckpt_path=run", "--output=again"])
    module = ReasonerLightningModule.load_from_checkpoint("run/last.ckpt")
    for reasoner in Reasoner.from_pretrained("export"), Reasoner.from_pretrained("again"), Reasoner(module.model):
        solutions = reasoner.solve([row["question"] for row in stored], return_slots=True, return_forecast=True)
        for solution, row in zip(solutions, stored, strict=True):
            assert solution.text == row["text"]
            found = [*solution.slots[:, 0].tolist(), float(solution.forecast[0])]
            assert found == pytest.approx([*row["slots"], row["forecast"]], abs=2e-3)


def test_the_checkpoint_keeps_its_loss_from_a_url_and_from_an_open_file():
    path = Path("run/last.ckpt").resolve()
    with path.open("rb") as file:
        for source in path.as_uri(), file:
            assert ReasonerLightningModule.load_from_checkpoint(source).model.settings.loss.lambda_words == 0


def test_the_run_resumes_with_its_optimiser_its_place_and_its_held_out_rows(caplog):
    before = read_checkpoint("run/last.ckpt")
    main(["fit", "--ckpt_path=run", "--trainer.max_steps=151", "--trainer.log_every_n_steps=1"])
    after = last_checkpoint("run")
    assert after["blt_reasoner"]["position"] == {"epoch": 21, "row": 32, "size": 52, "seed": 0}
    assert events("run").Scalars("val/accuracy")[-1].value == 1 and "unknown" not in caplog.text
    assert "trainer.max_steps was 150 until now" in caplog.text and "lambda" not in caplog.text
    old, new = (saved["optimizer_states"][0]["state"] for saved in (before, after))
    for index, state in new.items():  # the second moment moves by a thousandth a step
        assert state["step"] == 151 and (state["exp_avg_sq"] >= 0.998 * old[index]["exp_avg_sq"]).all()
    torch.testing.assert_close(after["state_dict"], before["state_dict"], atol=1e-2, rtol=0)
    assert scored() == [(8, 52)]


def test_overlap_is_known_while_the_data_is_unchanged_and_said_to_be_unknown_after(capsys, caplog):
    records = lines("rows.jsonl")
    write_rows("sorted.jsonl", records[::-1])
    assert scored("--sources", "sorted.jsonl", "rows.jsonl") == [(8, 52)] * 2 and "unknown" not in caplog.text
    write_rows("rows.jsonl", records[::-1])
    assert scored() == [(60, None)]
    assert "Overlap with the training data is unknown" in caplog.text and "unknown" in capsys.readouterr().out
    main(["fit", "--ckpt_path=run", "--trainer.max_steps=151"])
    assert scored()[0][1] is None
