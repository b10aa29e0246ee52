"""The records that pass from the data to the model and back. They hold text; the model tokenises it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple, Self

from blt_reasoner.answers import MARKER, final_answer, is_correct
from blt_reasoner.errors import ReasonerError

Chunking = Literal["step", "result", "spread"]
Span = tuple[int, int]
_NUMBER, _WORD = re.compile(r"(?:(?<![\w)])-)?\d+(?:[.,]\d+)*"), re.compile(r"\w+")


class Result(NamedTuple):
    """A chunk, cut around a step's result."""

    before: str
    result: str
    after: str


@dataclass(frozen=True)
class Problem:
    """A question x, its gold steps and its answer.

    Args:
        steps: One text for each step. They supervise the slots, and are written in the solution y.
        answer: The final answer alone. Empty when it is not known.
        hidden_steps: How many of the first steps y leaves out. With all of them, it is the answer alone.
        chunking: With fewer steps than slots: give each slot one `step`, give a step's `result` a slot of its own,
            or `spread` the words over all.
        slots: How many slots the model thinks in, if fewer than it has. Equal throughout a batch.
        origin: How an error names the row.
    """

    question: str
    steps: Sequence[str] = ()
    answer: str = ""
    hidden_steps: int = 0
    chunking: Chunking = "result"
    slots: int | None = None
    origin: str = "a problem"

    def __post_init__(self) -> None:
        if isinstance(self.steps, str) or not all(isinstance(step, str) and step.strip() for step in self.steps):
            raise ReasonerError(f"{self.origin}: steps must be a list of texts, none empty, not {self.steps!r:.60}.")
        if not isinstance(self.question, str) or not self.question.strip():
            raise ReasonerError(f"{self.origin} is {self.question!r:.60}, but must be text that is not empty.")
        object.__setattr__(self, "steps", tuple(self.steps))
        object.__setattr__(self, "answer", "" if self.answer is None else str(self.answer))

    @property
    def final_line(self) -> str:
        return f"{MARKER} {self.answer}"

    @property
    def solution(self) -> str:
        """y: the written steps, one to a line, then `#### answer`. Empty when the answer is not known."""
        return "\n".join([*self.steps[self.hidden_steps :], self.final_line]) if self.answer else ""

    def chunks(self, slots: int) -> tuple[str, ...]:
        """The steps, cut into a target for slot 0, 1, ...; there may be fewer than slots."""
        text = "\n".join(self.steps)
        return tuple(text[start:end] for start, end in _cut(self.steps, self.chunking, slots))

    def results(self, slots: int) -> list[Result | None]:
        """For each chunk, the last result in it. A step's result is its last number or, without one, its last word."""
        text, found = "\n".join(self.steps), _results(self.steps)
        parts: list[Result | None] = []
        for start, end in _cut(self.steps, self.chunking, slots):
            inside = [Result(text[start:a], text[a:b], text[b:end]) for a, b in found if start <= a and b <= end]
            parts.append(inside[-1] if inside else None)
        return parts

    def spans(self, slots: int) -> list[Span]:
        """Each chunk's characters in y. Empty unless y holds them all."""
        return [] if self.hidden_steps else _cut(self.steps, self.chunking, slots)

    def to(self, *args: object, **kwargs: object) -> Self:
        """Lightning moves a batch to its device with this. Text stays where it is."""
        return self


@dataclass
class Batch:
    """One rank's share of a batch."""

    problems: list[Problem]
    start: int = 0  # the place of the first problem in the loader's order
    filler: bool = False  # a rank with no row must still take each step: it repeats one, which never counts
    swap_donor: Problem | None = None  # in evaluation, the row after the last: each row's donor is the next

    @property
    def count(self) -> int:
        return 0 if self.filler else len(self.problems)

    def to(self, *args: object, **kwargs: object) -> Self:
        return self


class Attempt(NamedTuple):
    """A generated solution."""

    text: str
    finished: bool  # whether the model ended it, rather than a limit on length

    @property
    def answer(self) -> str | None:
        """An unfinished text has none: `#### 1` may be the start of `#### 12`."""
        return final_answer(self.text) if self.finished else None

    def solves(self, problem: Problem) -> bool:
        return self.finished and is_correct(self.text, problem.answer)


def _lines(steps: Sequence[str]) -> list[Span]:
    """Each step's characters, when they are written one to a line."""
    starts = accumulate((len(step) + 1 for step in steps), initial=0)
    return [(start, start + len(step)) for start, step in zip(starts, steps, strict=False)]


def _results(steps: Sequence[str]) -> list[Span]:
    spans = []
    for (start, end), step in zip(_lines(steps), steps, strict=True):
        found = list(_NUMBER.finditer(step)) or list(_WORD.finditer(step))
        spans.append((start + found[-1].start(), start + found[-1].end()) if found else (start, end))
    return spans


def _cut(steps: Sequence[str], chunking: Chunking, slots: int) -> list[Span]:
    """Each chunk's characters."""
    lines = _lines(steps)
    if chunking == "step" or len(steps) >= slots:
        return _merge(lines, min(slots, len(steps)))
    if chunking == "result":
        spans, spare = [], slots - len(steps)
        for (start, end), (result, _), step in zip(lines, _results(steps), steps, strict=True):
            lead = step[: result - start].rstrip() if spare else ""
            spans += [(start, start + len(lead)), (result, end)] if lead else [(start, end)]
            spare -= bool(lead)
        return spans
    words = [
        [(start + word.start(), start + word.end()) for word in re.finditer(r"\S+", step)]
        for (start, _), step in zip(lines, steps, strict=True)
    ]
    pieces = [1] * len(steps)
    for _ in range(min(slots, sum(map(len, words))) - len(steps)):  # cut where the pieces are longest
        pieces[max(range(len(steps)), key=lambda step: len(words[step]) / pieces[step])] += 1
    return [span for spans, count in zip(words, pieces, strict=True) for span in _merge(spans, count)]


def _merge(spans: list[Span], count: int) -> list[Span]:
    """Join neighbours into `count` groups whose sizes differ by at most one."""
    edges = [group * len(spans) // count for group in range(count + 1)] if count else []
    return [(spans[first][0], spans[after - 1][1]) for first, after in pairwise(edges)]
