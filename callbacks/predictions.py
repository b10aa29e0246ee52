"""Writes `predictions.jsonl`."""

import json
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from blt_reasoner import ranks
from blt_reasoner.answers import final_answer, is_correct
from blt_reasoner.problems import Batch


class PredictionWriter(Callback):
    """One line a question, in input order, as each batch ends. The first rank writes for all."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)

    def on_predict_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: list[str], batch: Batch, batch_idx: int, *args: Any
    ) -> None:
        lines = []
        for problem, text in zip(batch.problems[: batch.count], outputs, strict=True):
            line: dict[str, Any] = {"question": problem.question, "text": text, "answer": final_answer(text)}
            if problem.answer:
                line |= {"gold": problem.answer, "correct": is_correct(text, problem.answer)}
            lines.append(json.dumps(line) + "\n")
        shares = ranks.gather("".join(lines))
        if trainer.is_global_zero:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a" if batch_idx else "w", encoding="utf-8") as file:
                file.writelines(shares)
