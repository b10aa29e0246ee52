"""A new run from another's weights."""

import json
from pathlib import Path

import pytest
import torch

from blt_reasoner.cli import main
from tests.helpers import QUIET, fit_flags, last_checkpoint, rows, write_rows

STILL = "--model.learning_rate=0", "--trainer.max_steps=1", "--trainer.default_root_dir=new", *QUIET


def part(folder, name):
    return {key: value for key, value in last_checkpoint(folder)["state_dict"].items() if name in key}


@pytest.mark.parametrize("source", ["runs", "export"])
def test_slots_start_from_the_adapters_of_a_written_chain_of_thought(backbone, data_folder, caplog, source):
    main([*fit_flags(backbone, data_folder, "--trainer.max_steps=2", "--data.val_size=0"), "--config=explicit_cot"])
    main(["export", "--ckpt_path=runs"])
    other = write_rows("other.jsonl", rows(30)[15:])
    main(["fit", f"--init_from={source}", "--model.num_slots=2", f"--data.source={other}", "--data.val_size=0", *STILL])
    assert all(value.any() for value in part("new", "lora_B").values()) and last_checkpoint("new")["global_step"] == 1
    torch.testing.assert_close(part("new", "lora_"), part("runs", "lora_"), atol=0, rtol=0)
    assert ": adapters. Fresh: projector, terms.id, terms.slot, terms.words, terms.mah, the optimiser." in caplog.text
    assert part("new", "projector.standardise.mean").popitem()[1].any()
    main(["test", "--ckpt_path=new", "--sources", write_rows("all.jsonl", rows(33)), "--output=out.json", *QUIET])
    assert json.loads(Path("out.json").read_text())["sets"][0]["trained"] == 30


def test_what_fits_is_taken_with_its_statistics_and_auto_resumes_the_new_run(checkpoint, caplog):
    flags = ["fit", f"--init_from={checkpoint}", "--model.num_slots=5", "--model.max_new_tokens=2", "--ckpt_path=auto"]
    main([*flags, "--data.target=equations", *STILL])
    for name in "lora_", "projector", "terms.slot":
        torch.testing.assert_close(part("new", name), part(checkpoint.parent, name), atol=0, rtol=0)
    assert "Fresh: terms.mah, the optimiser." in caplog.text
    main([*flags, *STILL, "--trainer.max_steps=2"])
    assert last_checkpoint("new")["global_step"] == 2 and caplog.text.count("Taken from") == 1


def test_adapters_that_would_mean_something_else_are_refused(checkpoint, backbones):
    for flag, message in [
        ("--model.lora.rank=2", r"lora\.rank is 2"),
        ("--model.lora.alpha=1", r"lora\.alpha is 1"),
        (f"--model.backbone={backbones['qwen3']}", "not the same"),
        ("--init_from=nowhere", "no checkpoint at"),
    ]:
        with pytest.raises(SystemExit, match=message):
            main(["fit", f"--init_from={checkpoint}", flag, *STILL])


def test_the_starts_backbone_and_adapters_win_over_a_shipped_configs(checkpoint, backbone, data_folder):
    main(
        [
            "fit",
            "--config=chains",
            f"--init_from={checkpoint}",
            f"--data.source={data_folder}",
            "--data.val_size=0",
            *STILL,
        ]
    )
    settings = last_checkpoint("new")["hyper_parameters"]
    assert (settings["backbone"], settings["lora"]["rank"], settings["num_slots"]) == (backbone, 4, 5)
