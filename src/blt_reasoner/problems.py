"""The records that pass from the data to the model. They hold text; the model tokenises it."""

from dataclasses import dataclass

from blt_reasoner.answers import MARKER


@dataclass(frozen=True)
class Problem:
    question: str  # x
    solution: str = ""  # y, ending in "#### answer"; empty when the answer is not known
    answer: str = ""
    chunks: tuple[str, ...] = ()  # the target of slot 0, 1, ...; there may be fewer than slots
    spans: tuple[tuple[int, int], ...] = ()  # each chunk's characters in y; empty if y does not hold them
    origin: str = "the question"  # how an error names the row

    @property
    def final_line(self) -> str:
        return f"{MARKER} {self.answer}"


@dataclass
class Batch:
    """One rank's share of a batch."""

    problems: list[Problem]
    start: int = 0  # the place of the first problem in the loader's order
    filler: bool = False  # a rank with no row must still take each step: it repeats one, which never counts
    follower: Problem | None = None  # in evaluation, the row after the last: each row's donor is the next

    @property
    def count(self) -> int:
        return 0 if self.filler else len(self.problems)

    def to(self, *args: object, **kwargs: object) -> "Batch":
        """Lightning moves a batch with this. Text stays where it is."""
        return self
