"""What one declaration gives a term, and the user's own classes around it."""

import json
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningDataModule
from torch import nn
from torch.utils.data import DataLoader

from blt_reasoner import Backbone, Mean, Reasoner, Term
from blt_reasoner.cli import main
from blt_reasoner.datamodules import GSM8KDataModule
from blt_reasoner.errors import ReasonerError
from blt_reasoner.lightning_modules import ReasonerLightningModule
from blt_reasoner.losses import LossWeights
from blt_reasoner.settings import LoraSettings
from tests import processes
from tests.helpers import events, fit_flags, last_checkpoint, make_module, make_trainer, problems, scalars

HERE = __name__


class Curriculum(Term):
    """It draws, it has a weight and a presentation that change, and at first its head has nothing to do."""

    def build(self, model):
        self.head = nn.Sequential(nn.Dropout(0.5), nn.Linear(model.backbone.width, 1))

    def present(self, problem, progress):
        stage = int(progress.share * 3)
        return replace(problem, hidden_steps=stage, slots=stage)

    def weight_at(self, progress):
        return self.weight * progress.step

    def forward(self, batch):
        batch.log("slots", torch.tensor(batch.num_slots))
        return self.head(batch.z).square() if batch.num_slots else torch.zeros(())


class Returns(Term):
    def __init__(self, what: str = "nan", **kwargs):
        super().__init__(**kwargs)
        self.what = what

    def forward(self, batch):
        rows = torch.tensor([float(len(problem.steps)) for problem in batch.problems])
        options = {"nan": rows * torch.nan, "float": 1.0, "mask": Mean(rows, torch.ones(9)), "scalar": rows.mean()}
        return (options | {"long": Mean(rows[:, None].expand(-1, 2), rows > 2)})[self.what]


class WithDecoder(Term):
    def build(self, model):
        self.decoder = Backbone(model.settings.backbone, LoraSettings(2))

    def forward(self, batch):
        written = batch.write_from(batch.z[:, :1], [problem.steps[0] for problem in batch.problems], self.decoder)
        return Mean(written.nll, written.mask)


class WithProbe(ReasonerLightningModule):
    def __init__(self, *args, outputs: int = 1, **kwargs):
        super().__init__(*args, **kwargs)
        self.probe = nn.Linear(1, outputs)

    def training_step(self, batch, batch_idx):
        result = super().training_step(batch, batch_idx)
        return result | {"loss": result["loss"] + self.probe(result["z"][..., :1]).square().mean()}


@pytest.fixture
def fit(backbone, data_folder):
    def fit(steps=1, data=None, **options):
        module = make_module(backbone, **options)
        make_trainer(max_steps=steps).fit(module, data or GSM8KDataModule(str(data_folder), batch_size=4))
        return module

    return fit


@pytest.mark.parametrize("ranks", [1, 2])
def test_schedules_and_draws_resume_exactly(backbone, data_folder, ranks):
    flags = fit_flags(backbone, data_folder, f"--model.terms.course={HERE}.Curriculum", "--model.bottleneck=open")
    flags += ["--trainer.max_steps=6", "--trainer.log_every_n_steps=1", "--data.val_size=2"]
    flags += ["--model.schedules", "{lm: [[0, 0], [0.5, 1]]}"]
    processes.run([*flags, "--trainer.default_root_dir=whole"], ranks)
    for code in 143, 0:
        processes.run([*flags, "--ckpt_path=auto", *processes.callback("Terminate", batch=3)], ranks, code)
    torch.testing.assert_close(*(last_checkpoint(name)["state_dict"] for name in ("whole", "runs")), atol=0, rtol=0)
    curves = {
        tag: [event.value for event in events("whole").Scalars(f"train/{tag}")]
        for tag in ("slots", "weight_course", "weight_lm")
    }
    assert curves["slots"] == [0, 0, 1, 1, 2, 2] and curves["weight_course"] == [0, 1, 2, 3, 4, 5]
    assert curves["weight_lm"] == pytest.approx([0, 8 / 3, 16 / 3, 8, 8, 8])


def test_the_loss_is_the_weighted_sum_and_each_term_has_a_validation_figure(fit):
    weights = {"lm": 8, "id": 1, "slot": 1, "words": 5, "kl": 1e-4, "decor": 2, "mah": 1, "long": 0.5, "scalar": 1}
    fit(terms={"long": Returns("long", weight=0.5), "scalar": Returns("scalar")}, loss=LossWeights(lambda_decor=2))
    logged, steps = scalars("."), torch.tensor([float(len(problem.steps)) for problem in problems(40)[21:]])
    assert logged["train/loss"] == pytest.approx(sum(w * logged[f"train/loss_{name}"] for name, w in weights.items()))
    assert {f"val/loss_{name}" for name in weights} <= logged.keys()
    expected = logged["val/nll"], logged["val/mah_error"], steps[steps > 2].mean().item(), steps.mean().item()
    assert [logged[f"val/loss_{name}"] for name in ("lm", "mah", "long", "scalar")] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"terms": {"mine": Returns("nan")}}, "Not finite at step 1: loss_mine"),
        ({"terms": {"mine": Returns("float")}}, "mine is float, but must be a tensor"),
        ({"terms": {"mine": Returns("mask")}}, r"mine has values of shape \[4\], and a mask of \[9\]"),
        ({"terms": {"mine": Returns(object())}}, "which a checkpoint cannot hold"),
        ({"terms": {"kl": Returns()}}, "cannot be named 'kl'"),
        ({"terms": {"mine": Returns}}, "must be an instance"),
        ({"schedules": {"lk": [[0, 1]]}}, "names 'lk', but the terms are: lm, id, slot, words, kl, mah"),
        ({"schedules": {"kl": [[0, 0], [100, 1]]}}, "shares of the run"),
    ],
)
def test_a_faulty_term_is_named(fit, options, message):
    with pytest.raises(ReasonerError, match=message):
        fit(**options)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--model.terms.smoth.weight=2", "no term 'smoth'"),
        ("--model.terms.a=nowhere.Term", "Cannot import nowhere.Term"),
        (f"--model.terms.a={HERE}.Retruns", "Cannot import .*Retruns"),
        (f"--model={HERE}.Returns", "subclass of ReasonerLightningModule"),
    ],
)
def test_a_mistyped_name_is_an_error(flag, message):
    with pytest.raises(SystemExit, match=message):
        main(["fit", flag])


def test_a_second_backbone_is_saved_without_its_frozen_weights(fit):
    module = fit(terms={"reader": WithDecoder()})
    saved = [key for key in last_checkpoint(".")["state_dict"] if "reader" in key]
    assert saved and all(".lora_" in key for key in saved)
    main(["export", "--ckpt_path=."])
    loaded = Reasoner.from_pretrained("export").model.terms.reader.state_dict()
    torch.testing.assert_close(loaded, module.model.terms.reader.state_dict(), atol=0, rtol=0, check_dtype=False)


@pytest.mark.parametrize("by", ["flag", "config", "script"])
def test_a_subclass_keeps_its_head_and_its_settings(backbone, data_folder, by):
    Path("mine.yaml").write_text(
        json.dumps({"model": {"class_path": f"{HERE}.WithProbe", "init_args": {"outputs": 3}}})
    )
    named = {"flag": [f"--model={HERE}.WithProbe", "--model.init_args.outputs=3"], "config": ["--config=mine.yaml"]}
    flags = fit_flags(backbone, data_folder, *named.get(by, ["--model.outputs=3"]), "--data.val_size=0")
    main([*flags, "--trainer.max_steps=1"], model_class=WithProbe if by == "script" else None)
    before = last_checkpoint("runs")["state_dict"]["probe.weight"]
    main(["fit", "--ckpt_path=runs", "--trainer.max_steps=2"])
    after = WithProbe.load_from_checkpoint("runs/version_0/last.ckpt").probe.weight
    assert after.shape == (3, 1) and 0 < (after - before).abs().max() < 1e-3
    with pytest.raises(ReasonerError, match=r"of the class .*WithProbe"):
        ReasonerLightningModule.load_from_checkpoint("runs/version_0/last.ckpt")
    main(["fit", "--config=runs/version_0/config.yaml", "--trainer.default_root_dir=again"])
    assert last_checkpoint("again")["state_dict"]["probe.weight"].shape == (3, 1)


class Stream(LightningDataModule):
    """Its training rows never end, and run into those of its other splits."""

    def train_dataloader(self):
        endless = cycle(problems(300))
        return iter(lambda: list(islice(endless, 100)), None)

    def val_dataloader(self):
        return DataLoader(problems(300)[290:], 3, collate_fn=list)

    def test_dataloader(self):
        return [*problems(310)[285:]]


def test_a_stream_is_recorded_as_it_comes_and_never_trains_on_validation(fit):
    module = fit(steps=3, data=Stream())
    (figures,) = make_trainer(logger=False).test(module, Stream())
    assert (figures["test/problems"], figures["test/trained"]) == (20, 5)


def test_a_loader_that_would_stack_problems_gets_advice(backbone):
    with pytest.raises(ReasonerError, match="collate_fn=list"):
        make_trainer(max_steps=1).fit(
            make_module(backbone), val_dataloaders=[], train_dataloaders=DataLoader(problems(4), 2)
        )
    with pytest.raises(ReasonerError, match="yields str"):
        make_trainer(max_steps=1).fit(
            make_module(backbone), val_dataloaders=[], train_dataloaders=DataLoader(["Why?"], collate_fn=list)
        )
