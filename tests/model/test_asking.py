"""Another number of slots, samples and their vote, and readouts."""

import json
from collections import Counter
from itertools import combinations
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from blt_reasoner import BatchPass, Problem, Reasoner, ReasonerError
from blt_reasoner.answers import majority
from blt_reasoner.cli import main
from blt_reasoner.losses import LossWeights
from blt_reasoner.model import asking
from blt_reasoner.model.asking import Answered
from blt_reasoner.problems import Attempt
from blt_reasoner.training.calibration import calibrate
from blt_reasoner.training.objective import term_values
from blt_reasoner.training.words import StepWords
from tests import oracle
from tests.helpers import BOTTLENECKS, QUIET, lines, make_model, make_module, problems, rows

QUESTIONS = [row["question"] for row in rows(5)]


@pytest.mark.parametrize("count", [1, 7])
@pytest.mark.parametrize("bottleneck", BOTTLENECKS)
def test_another_number_of_slots_answers_as_a_model_of_that_many_would(backbone, bottleneck, count):
    model = make_model(backbone, bottleneck=bottleneck)
    tokens, tokens.end = model.backbone.tokens, -1
    found = Reasoner(model).solve(QUESTIONS, num_slots=count, return_slots=True)
    object.__setattr__(model.settings, "num_slots", count)
    assert [s.text for s in found] == tokens.text(oracle.generate(model, tokens.questions(problems(5)), 6).tolist())
    assert len(found[0].slots) == count


@pytest.mark.parametrize("options", [{}, {"slot_noise": 0.5}, {"slot_noise": 0.5, "temperature": 0.7}], ids=str)
@pytest.mark.parametrize("bottleneck", ["masked", "open"])
def test_a_seed_gives_the_same_samples_in_any_batch_and_order(backbone, bottleneck, options, monkeypatch):
    reasoner = Reasoner(make_model(backbone, bottleneck=bottleneck))
    first = reasoner.solve(QUESTIONS, samples=4, seed=3, **options)
    assert len(set(first[0].samples)) > 1 and reasoner.solve(QUESTIONS, samples=4, **options) != first
    assert reasoner.solve(QUESTIONS[::-1], samples=4, seed=3, batch_size=2, **options) == first[::-1]
    monkeypatch.setattr(asking, "MOST", 5)
    assert [s.samples for s in reasoner.solve(QUESTIONS, samples=2, seed=3, **options)] == [
        s.samples[:2] for s in first
    ]


def test_a_question_is_read_once_for_all_its_samples(backbone, monkeypatch):
    model, read = make_model(backbone), []
    monkeypatch.setattr(model, "ask", lambda runner, ids, real=model.ask: read.append(len(ids)) or real(runner, ids))
    Reasoner(model).solve(QUESTIONS, samples=8, slot_noise=0.1)
    assert read == [5]


@torch.no_grad()
def test_tokens_are_drawn_as_often_as_the_temperature_says(backbone):
    model = make_model(backbone)
    batch = BatchPass(model, problems(1))
    truth = (batch.runner.output.logits(batch.decoded.states.last[:1])[0] / 0.3).softmax(0)
    parts = (
        asking.answer(model, batch.runner, batch.problems, asking.Asking(None, 256, 0.3, seed=s), 1) for s in range(4)
    )
    counts = Counter(sample.text for (part,) in parts for sample in part.each[0].samples)
    expected = Counter()
    for text, share in zip(batch.tokens.text([[token] for token in range(len(truth))]), truth.tolist(), strict=True):
        expected[text] += share
    assert all(counts[text] / 1024 == pytest.approx(share, abs=0.045) for text, share in expected.items())


def test_equal_values_vote_together_and_the_first_wins_a_tie():
    assert majority(["7", None, "1,000", None, None, "$1000.0"]) == (2, 2)
    assert majority([None, "8", "7", "7", "8"]) == (1, 2)
    assert majority([None, ""]) == (0, 0)


@given(st.lists(st.sampled_from("123"), min_size=1, max_size=7))
def test_pass_at_k_is_the_share_of_subsets_that_hold_a_right_answer(answers):
    answered = Answered([Attempt(f"#### {answer}", True) for answer in answers], torch.empty(0), None)
    for name, value in answered.scores(Problem("?", [], "1")).items():
        subsets = list(combinations(answers, k := int(name[5:])))
        share = sum("1" in subset for subset in subsets) / len(subsets)
        assert value == pytest.approx(
            share if name.startswith("pass") else float(Counter(answers[:k]).most_common(1)[0][0] == "1")
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"samples": 0}, "samples is 0"),
        ({"samples": 10**6}, "up to 256"),
        ({"samples": 2.5}, "whole number"),
        ({"temperature": "0.7"}, "temperature is '0.7', but must be a number"),
        ({"return_readout": "false"}, "True or False"),
        ({"num_slots": True}, "whole number"),
        ({"samples": 4, "temperature": 0}, "would be the same"),
        ({"temperature": float("inf")}, "finite"),
        ({"num_slots": 0}, "only through the slots"),
        ({"num_slots": 256}, "too long"),
        ({"num_slots": 4, "return_forecast": True}, "no forecast beyond"),
    ],
)
def test_what_cannot_be_asked_is_named(backbone, options, message):
    with pytest.raises(ReasonerError, match=message):
        Reasoner(make_model(backbone)).solve("How many?", **options)


def test_a_trained_term_on_words_reads_each_steps_result_back(backbone):
    model = make_model(backbone, loss=LossWeights(lambda_words=1))
    batch = [
        Problem(f"Box {n} is a red box.", [f"{n} pens", f"pens 1 {3 - n}"], "1", chunking="result") for n in (1, 2)
    ]
    term = model.term(StepWords)
    term.calibrate(model, [batch])
    optimizer = torch.optim.Adam(term.parameters(), 0.03)
    with torch.no_grad():
        reading = BatchPass(model, batch)
        assert reading.z.numel()
    for _ in range(150):
        optimizer.zero_grad()
        term(reading).values.mean().backward()
        optimizer.step()
    found = Reasoner(model).solve([problem.question for problem in batch], return_readout=True)
    assert [solution.readout for solution in found] == [["1", "pens 1", "2"], ["2", "pens 1", "1"]]


def test_without_gold_steps_the_term_on_words_is_zero_and_leaves_the_readout_to_the_output_layer(backbone):
    model, batch = make_module(backbone).model, [Problem(f"Box {n} is a red box.", [], "1") for n in (1, 2)]
    calibrate(model, batch)
    assert term_values(BatchPass(model, batch))["words"] == 0
    assert all(said.startswith("next: ") for said in Reasoner(model).solve("A box?", return_readout=True)[0].readout)


def test_solve_predict_and_test_agree(checkpoint, data_folder, capsys):
    options = {"num_slots": 2, "samples": 4, "temperature": 0.5, "slot_noise": 0.2, "seed": 1, "return_readout": True}
    flags = f"--ckpt_path={checkpoint}", *QUIET, *(f"--{name}={json.dumps(value)}" for name, value in options.items())
    main(["predict", *flags, f"--data.source={data_folder / 'test.jsonl'}"])
    main(["test", *flags, "--output=results.json", "--data.batch_size=3", "--trainer.logger=false"])
    main(["export", f"--ckpt_path={checkpoint}", *QUIET])
    predicted, (tested,) = lines(), json.loads(Path("results.json").read_text())["sets"]
    solved = Reasoner.from_pretrained("export", device="cpu").solve([line["question"] for line in predicted], **options)
    assert [(s.text, s.votes, s.readout) for s in solved] == [(p["text"], p["votes"], p["readout"]) for p in predicted]
    assert tested["correct"] == sum(line["correct"] for line in predicted) and len(solved[0].readout) == 2
    for name in "vote@1", "vote@4", "pass@2":
        assert tested[name] == pytest.approx(sum(line["scores"][name] for line in predicted) / 7, abs=1e-5)
    assert tested["pass@4"] > 0 and tested["readouts"][0]["readout"] in [s.readout for s in solved]
    assert "vote@4 and pass@4" in capsys.readouterr().out
