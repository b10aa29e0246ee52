"""From a row's steps to the solution y and the slots' chunks."""

import re
from itertools import accumulate, pairwise
from typing import Literal

from blt_reasoner.answers import MARKER
from blt_reasoner.problems import Problem

Target = Literal["solution", "equations", "answer"]
Chunking = Literal["step", "spread"]
Span = tuple[int, int]
NOTE = re.compile(r"<<[^<>]*>>")


def make_problem(
    question: str, steps: list[str], answer: str, origin: str, target: Target, chunking: Chunking, slots: int | None
) -> Problem:
    """Without a number of slots, each step is a chunk."""
    if not answer:
        return Problem(question, origin=origin)
    steps = [_written(step, target) for step in steps]
    text, final = "".join(f"{step}\n" for step in steps), f"{MARKER} {answer}"
    spans = _chunk(steps, chunking, len(steps) if slots is None else slots)
    chunks = tuple(text[start:end] for start, end in spans)
    if target == "answer":
        return Problem(question, final, answer, chunks, (), origin)
    return Problem(question, text + final, answer, chunks, tuple(spans), origin)


def _written(step: str, target: Target) -> str:
    """A step that the target would empty keeps its own text."""
    return (" ".join(NOTE.findall(step)) if target == "equations" else NOTE.sub("", step).strip()) or step


def _chunk(steps: list[str], chunking: Chunking, slots: int) -> list[Span]:
    """Each chunk's characters in the steps, written one to a line."""
    starts = accumulate((len(step) + 1 for step in steps), initial=0)
    lines = [(start, start + len(step)) for start, step in zip(starts, steps, strict=False)]
    if chunking == "step" or len(steps) >= slots:
        return _merge(lines, min(slots, len(steps)))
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
