"""From records in the layouts that data sets come in, to rows of question, steps and answer."""

import ast
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Any

import pyarrow as pa
from datasets import Dataset
from datasets.fingerprint import generate_random_fingerprint

from blt_reasoner.answers import MARKER
from blt_reasoner.datamodules.steps import NOTE
from blt_reasoner.errors import ReasonerError

MAX_ROW_SIZE = 1_000_000  # characters
MAX_NESTING = 32
TOO_LARGE = f"the row is over the limit of {MAX_ROW_SIZE:,} characters"
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels"

Record = tuple[int, Any]  # its row number, and what the file holds there
_USUAL = {  # the first that a row has is taken
    "question": ("question_concat", "question", "problem", "input"),
    "steps": ("steps", "cot", "solution"),
    "answer": ("answer", "final_ans", "target"),
}
_SCHEMA = pa.schema({"question": pa.string(), "steps": pa.list_(pa.string()), "answer": pa.string(), "row": pa.int64()})
_QUOTED = re.compile(r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\"""")


@dataclass(frozen=True)
class Columns:
    """Names for columns that are not found by their usual ones. Letter case does not matter.

    Args:
        question: Usually question_concat, question, problem or input.
        steps: Usually steps, cot or solution. Without one, the steps are what precedes #### in the answer.
        answer: Usually answer, final_ans or target.
    """

    question: str | None = None
    steps: str | None = None
    answer: str | None = None

    def names(self, role: str) -> tuple[str, ...]:
        return (given.strip().casefold(),) if (given := getattr(self, role)) else _USUAL[role]

    def known(self) -> set[str]:
        return {name for role in _USUAL for name in self.names(role)}


def to_dataset(records: Iterable[Record], source: str, columns: Columns) -> Dataset:
    """Rows are converted a few thousand at a time, so only Arrow ever holds them all."""
    rows, batches = _rows(records, source, columns), []
    while part := list(islice(rows, 4096)):
        try:
            batches.append(pa.RecordBatch.from_pylist(part, _SCHEMA))
        except UnicodeError as error:
            raise ReasonerError(f"{source}, rows {part[0]['row']} to {part[-1]['row']}: {error}.") from error
    if not batches:
        raise ReasonerError(f"{source} holds no problems.")
    return Dataset(pa.Table.from_batches(batches), fingerprint=generate_random_fingerprint())


def _rows(records: Iterable[Record], source: str, columns: Columns) -> Iterator[dict[str, Any]]:
    for number, record in records:
        try:
            if _size(record) > MAX_ROW_SIZE:
                raise ReasonerError(TOO_LARGE)
            if not isinstance(record, Mapping):
                raise ReasonerError('a row must have named fields, as in {"question": "...", "answer": "..."}')
            if any(value is not None and str(value).strip() for value in record.values()):
                yield _row(record, columns) | {"row": number}
        except ReasonerError as error:
            raise ReasonerError(f"{source}, row {number}: {error}.") from None


def _row(record: Mapping[str, Any], columns: Columns) -> dict[str, Any]:
    values = {role: record[key] for role, key in _keys(tuple(record), columns).items()}
    body, question, answer = (_text(values.get(role), role) for role in ("body", "question", "answer"))
    if not question:
        raise ReasonerError("the question is empty")
    working, marker, answer = answer.rpartition(MARKER)
    answer = answer.strip()
    if marker and not answer:
        raise ReasonerError(f"nothing follows {MARKER} in the answer")
    if "\n" in answer or NOTE.search(answer):
        raise ReasonerError(f"the answer holds working, and does not end in a line like '{MARKER} 42'")
    steps = _steps(values.get("steps")) or _steps(working)
    return {"question": f"{body} {question}".lstrip(), "steps": steps, "answer": answer}


@lru_cache(maxsize=64)
def _keys(present: tuple[str, ...], columns: Columns) -> dict[str, str]:
    """The record's key for each role that it has."""
    folded = [key.strip().casefold() for key in present]
    keys = {}
    for role in _USUAL:
        if name := next((name for name in columns.names(role) if name in folded), None):
            if folded.count(name) > 1:
                raise ReasonerError(f"more than one column is named {name!r}; rename one")
            keys[role] = present[folded.index(name)]
        elif role == "question" or getattr(columns, role):
            raise ReasonerError(
                f"there is no column {' or '.join(columns.names(role))} among {str(list(present))[:200]}; "
                f"name the {role}'s column with data.columns.{role}"
            )
    if "body" in folded and not columns.question and "question_concat" not in folded:  # SVAMP
        keys["body"] = present[folded.index("body")]
    return keys


def _steps(value: Any) -> list[str]:
    if not isinstance(value, list):
        value = _text(value, "steps")
        if value.startswith("[") and re.fullmatch(r"\[[\s,]*\]", _QUOTED.sub("", value)):  # a list, saved in a cell
            try:
                value = [ast.literal_eval(item) for item in _QUOTED.findall(value)]
            except SyntaxError as error:
                raise ReasonerError(f"the list of steps is broken ({error.msg})") from error
        else:  # lines, where a line of nothing but notes holds one step a note
            lines = value.split("\n")
            value = [step for line in lines for step in ([line] if NOTE.sub("", line).strip() else NOTE.findall(line))]
    steps = (_text(step, "step") for step in value)
    return [step for step in steps if step and not step.startswith(MARKER)]


def _text(value: Any, role: str) -> str:
    if isinstance(value, list | dict | bytes):
        raise ReasonerError(f"the {role} must be text or a number, not {type(value).__name__}")
    return "" if value is None or value != value else str(value).replace("\r\n", "\n").strip()  # NaN is empty


def _size(value: Any, depth: int = 0) -> int:
    if isinstance(value, str | bytes):
        return len(value)
    if not isinstance(value, dict | list):
        return 1
    if depth >= MAX_NESTING:
        raise ReasonerError(TOO_DEEP)
    if len(value) > MAX_ROW_SIZE:
        raise ReasonerError(TOO_LARGE)
    return 1 + sum(_size(item, depth + 1) for item in (value.values() if isinstance(value, dict) else value))
