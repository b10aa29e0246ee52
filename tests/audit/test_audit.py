"""The audit's interventions, verdicts and report."""

import csv
import html
import json
import re
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from blt_reasoner import Reasoner
from blt_reasoner.audit import audit
from blt_reasoner.audit.forecast_check import _probe
from blt_reasoner.audit.interventions import intervened, mean_slots
from blt_reasoner.audit.outcomes import outcomes_of
from blt_reasoner.audit.verdict import CARRY, COLLAPSED, IGNORED, UNDECIDED, verdict
from blt_reasoner.cli import main
from blt_reasoner.datamodules import GSM8KDataModule
from blt_reasoner.errors import ReasonerError
from blt_reasoner.lightning_modules import ReasonerLightningModule
from blt_reasoner.losses import LossWeights
from blt_reasoner.model.batch_pass import BatchPass
from blt_reasoner.problems import Attempt, Batch
from blt_reasoner.settings import ModelSettings
from tests import planted
from tests.helpers import QUIET, fit_flags, make_model, problems, rows, scalars, write_rows


def findings(model, size=24, batch_size=24):
    data = GSM8KDataModule(write_rows("rows.jsonl", rows(size)), batch_size=batch_size)
    data.model = model
    result = audit(model.eval(), list(data.val_dataloader()))
    return result.findings


def test_slots_that_were_trained_to_carry_the_question_are_found_to(backbone, capsys, caplog):
    records = [{"question": f"Box {n} holds {n % 4}", "answer": f"Now {n % 4}\n#### {n % 4}"} for n in range(120)]
    options = ("--model.bottleneck=strict", "--model.learning_rate=0.01", "--data.target=answer", "--data.val_size=32")
    options += "--data.batch_size=16", "--trainer.max_steps=120", "--trainer.check_val_every_n_epoch=10"
    main(fit_flags(backbone, write_rows("rows.jsonl", records), *options))
    main(["audit", "--ckpt_path=last", *QUIET])
    result, logged = json.loads(Path("audit/audit.json").read_text()), scalars("runs")
    assert result["verdict"] == CARRY and CARRY in capsys.readouterr().out and "Collapse" not in caplog.text
    none, swap = result["interventions"]["none"], result["interventions"]["swap"]
    assert none["accuracy"] > 0.9 > 0.5 > swap["accuracy"] and swap["accuracy_change_interval"][1] < 0
    expected = [logged[f"val/{name}"] for name in ("accuracy", "accuracy_swapped", "nll", "swap_gap")]
    assert [none["accuracy"], swap["accuracy"], none["nll"], swap["nll_change"]] == pytest.approx(expected, abs=1e-4)
    assert all(row["slots"][0]["nearest"][0]["step"] == row["slots"][0]["gold"] for row in result["readout"])


def test_an_untrained_model_ignores_its_slots(backbone):
    assert findings(make_model(backbone, lora_b=0), size=48)["verdict"] == IGNORED


@pytest.mark.parametrize(
    ("plant", "bottleneck", "expected"),
    [
        (planted.constant_z, "strict", COLLAPSED),
        (planted.constant_z, "masked", COLLAPSED),
        (planted.deaf_decoder, "open", IGNORED),
    ],
)
def test_planted_failures_get_their_verdicts(backbone, plant, bottleneck, expected):
    model = make_model(backbone, bottleneck=bottleneck)
    plant(model)
    assert findings(model)["verdict"] == expected


@pytest.mark.parametrize(
    ("nll", "interval", "size", "expected"),
    [
        (2, [0.05, 0.3], 16, CARRY),
        (2, [0.05, 0.3], 15, UNDECIDED),
        (2, [0.03, 0.3], 99, UNDECIDED),
        (2, [0.01, 0.03], 99, IGNORED),
        (0.001, [0.001, 0.002], 99, IGNORED),
    ],
)
def test_the_verdict_follows_from_the_interval(nll, interval, size, expected):
    interventions = {"none": {"nll": nll}, "swap": {"nll_change": sum(interval) / 2, "nll_change_interval": interval}}
    assert verdict(interventions, {}, size, ModelSettings("x"))["verdict"] == expected


@pytest.mark.parametrize(("texts", "expected"), [("1 + 1\n#### 2", UNDECIDED), ("#### 2", IGNORED)])
def test_rows_without_steps_cannot_show_that_a_writer_of_steps_ignores_its_slots(backbone, texts, expected):
    model = make_model(backbone, bottleneck="open")
    model.backbone.tokens.attempts = lambda ids: [Attempt(texts, True)] * len(ids)
    planted.deaf_decoder(model)
    batch = problems(17, "answer")
    assert audit(model, [Batch(batch[:-1], swap_donor=batch[-1])]).findings["verdict"] == expected


@torch.no_grad()
def test_under_masked_interventions_replace_keys_and_values_and_recompute_nothing(backbone):
    batch = problems(5)
    reading = BatchPass(make_model(backbone), Batch(batch[:4], swap_donor=batch[4]), aligned=True)
    memories = dict(intervened(reading, mean_slots([reading]), 0))
    found = {name: torch.stack(memory.layers, 2) for name, memory in memories.items()}  # [B, K, layers, 2, G, D]
    own = found["none"]
    assert torch.equal(found["swap"][:-1], own[1:]) and not found["zero"].any()
    assert torch.equal(found["replace_2"], torch.stack([own[:, 0], found["swap"][:, 1], own[:, 2]], 1))
    torch.testing.assert_close(found["mean"], own.mean(0).expand_as(own))
    torch.testing.assert_close(found["noise"].norm(dim=-1), own.norm(dim=-1))
    assert memories["first_2"].visible.tolist() == [[True, True, False]] * 4


@torch.no_grad()
@pytest.mark.parametrize("bottleneck", ["masked", "strict", "open"])
def test_every_intervention_reaches_the_decoder(backbone, bottleneck):
    batch = problems(5)
    reading = BatchPass(make_model(backbone, bottleneck=bottleneck), Batch(batch[:4], swap_donor=batch[4]))
    for name, memory in intervened(reading, mean_slots([reading]), 0):
        assert ((reading.nll(memory) - reading.nll()).abs().max() > 0.01) == (name != "none"), name


@torch.no_grad()
@pytest.mark.parametrize(("bottleneck", "limit"), [("masked", 9), ("strict", 9), ("open", 9), ("masked", 3)])
def test_sharing_the_work_changes_no_token(checkpoint, bottleneck, limit, monkeypatch):
    monkeypatch.setattr("blt_reasoner.audit.outcomes.ROWS_AT_ONCE", 20)
    model = ReasonerLightningModule.load_from_checkpoint(checkpoint, map_location="cpu").model
    model.settings, batch = replace(model.settings, bottleneck=bottleneck, max_new_tokens=limit), problems(13, "answer")
    reading, counts = BatchPass(model, Batch(batch[:-1], swap_donor=batch[-1]), aligned=True), []
    memories, generate = dict(intervened(reading, mean_slots([reading]), 0)), reading.generate
    monkeypatch.setattr(reading, "generate", lambda memory: counts.append(len(memory.position)) or generate(memory))
    for name, found in outcomes_of(reading, memories.items()).items():
        assert found.ids == generate(memories[name]), name
        torch.testing.assert_close(found.nll, reading.nll(memories[name]))
    assert max(counts) <= 20 and (bottleneck == "open" or sum(counts) <= 12 * (len(memories) - 2))


def test_the_batch_size_changes_no_finding(backbone):
    first, second = (findings(make_model(backbone), 9, size)["interventions"] for size in (9, 4))
    assert {k: v["nll"] for k, v in first.items()} == pytest.approx({k: v["nll"] for k, v in second.items()}, abs=1e-4)


def test_models_without_heads_or_with_one_row_are_audited_and_those_without_slots_refused(backbone):
    bare = findings(make_model(backbone, num_slots=1, loss=LossWeights(lambda_slot=0, lambda_mah=0)), size=1)
    assert (bare["verdict"], bare["readout"], bare["mah"]) == (UNDECIDED, [], None)
    with pytest.raises(ReasonerError, match="no slots to audit"):
        findings(make_model(backbone, num_slots=0, bottleneck="open"))


def test_the_probe_finds_a_linear_signal_and_cannot_see_its_own_fold():
    torch.manual_seed(0)
    states, noise, folds = torch.randn(400, 60).double(), torch.randn(400).double(), torch.arange(400) % 4
    assert (_probe(states, states[:, 0] + 3, folds) - states[:, 0] - 3).square().mean() < 0.01
    assert (_probe(states, noise, folds) - noise).square().mean() > 0.97 * noise.var()


def test_the_report_needs_no_network_and_users_text_stays_text(checkpoint):
    hostile = "<script>alert(1)</script> $x$ 2*3*4 {{ 7*7 }}"
    records = [{"question": f"={hostile} {n}", "answer": f"{hostile}\n#### 3"} for n in range(5)]
    main(
        [
            "audit",
            f"--ckpt_path={checkpoint}",
            f"--data.source={write_rows('a.jsonl', records)}",
            "--data.chunking=step",
            "--output=out",
            *QUIET,
        ]
    )
    page = Path("out/report.html").read_text()
    assert "<script" not in page and page.count(html.escape(hostile)) >= 12
    assert set(re.findall(r'(?:src|href)="(.{10})', page)) == {"data:image"}
    with Path("out/problems.csv").open(newline="", encoding="utf-8") as file:
        table, found = list(csv.DictReader(file)), json.loads(Path("out/audit.json").read_text())
    assert len(table) == 5 * len(found["interventions"]) and table[0]["question"].startswith(f"'={hostile}")
    for name, figures in found["interventions"].items():
        nll, tokens = (
            sum(float(row[key]) for row in table if row["intervention"] == name) for key in ("nll", "tokens")
        )
        assert nll / tokens == pytest.approx(figures["nll"], abs=1e-4)
    assert [ElementTree.parse(path).getroot().tag[-3:] for path in Path("out").glob("*.svg")] == ["svg"] * 4


def test_the_curve_of_thinking_is_what_solve_gives(checkpoint):
    model = ReasonerLightningModule.load_from_checkpoint(checkpoint, map_location="cpu").model
    batch, points = problems(12), findings(model, 12, 5)["thinking"]
    assert [point["slots"] for point in points] == [1, 2, 3, 6]
    for point in points:
        solutions = Reasoner(model).solve([problem.question for problem in batch], num_slots=point["slots"])
        assert point["accuracy"] == sum(s.answer == p.answer for s, p in zip(solutions, batch, strict=True)) / 12
