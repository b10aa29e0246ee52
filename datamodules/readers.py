"""Files to records. Values stay text: `007` is not 7, and `NA` is not missing."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from blt_reasoner.answers import MARKER
from blt_reasoner.datamodules.rows import MAX_ROW_SIZE, TOO_DEEP, TOO_LARGE, Columns, Record
from blt_reasoner.errors import ReasonerError, first_line

ENCODING = "utf-8-sig"
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str)
_BEFORE_ITEM, _LIST_END = (re.compile(r"\s*"), re.compile(r"\s*,\s*")), re.compile(r"\s*\]\Z")


def read_records(path: Path, columns: Columns) -> Iterator[Record]:
    reader = READERS.get(path.suffix.lower())
    if reader is None:
        raise ReasonerError(f"{path} is of no known format. Its name must end in one of: {', '.join(READERS)}.")
    try:
        yield from reader(path, columns)
    except UnicodeError as error:
        raise ReasonerError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    except (OSError, pa.ArrowException) as error:
        raise ReasonerError(f"{path} cannot be read: {first_line(error)}") from error


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    with path.open(encoding=ENCODING) as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_ROW_SIZE + 2), ""), 1):
            if len(line.rstrip("\n")) > MAX_ROW_SIZE:
                raise ReasonerError(f"{path}, row {number}: {TOO_LARGE}.")
            yield number, line


@contextmanager
def _json_faults(path: Path, row: int) -> Iterator[None]:
    try:
        yield
    except json.JSONDecodeError as error:
        raise ReasonerError(
            f"{path}, row {row}: not valid JSON ({error.msg}: {error.doc[error.pos : error.pos + 20]!r}). "
            "A .json file holds one list of objects, and a .jsonl file one object a line."
        ) from error
    except RecursionError as error:
        raise ReasonerError(f"{path}, row {row}: {TOO_DEEP}.") from error


def _json_lines(path: Path, columns: Columns) -> Iterator[Record]:
    for number, line in _lines(path):
        if line.strip():
            with _json_faults(path, number):
                yield number, _DECODER.decode(line)


def _json(path: Path, columns: Columns) -> Iterator[Record]:
    """A list's items are decoded one by one from a window on the text, so that a huge one is never built."""
    text = path.read_text(encoding=ENCODING).strip()
    if not text.startswith("["):  # `datasets` names JSON Lines .json too
        yield from _json_lines(path, columns)
        return
    window, start, place, number = "", 0, 1, 0
    while not _LIST_END.match(text, place):
        number += 1
        if not window or place - start > MAX_ROW_SIZE:
            window, start = text[place : place + 2 * MAX_ROW_SIZE], place
        with _json_faults(path, number):
            if not (gap := _BEFORE_ITEM[number > 1].match(window, place - start)):
                raise json.JSONDecodeError("Expecting ',' or the list's end", window, place - start)
            try:
                record, end = _DECODER.raw_decode(window, gap.end())
            except json.JSONDecodeError as error:
                at_the_edge = error.msg.startswith("Unterminated") or error.pos > len(window) - 16
                if at_the_edge and start + len(window) < len(text):
                    raise ReasonerError(f"{path}, row {number}: {TOO_LARGE}.") from None
                raise
        place = start + end
        yield number, record


def _parquet(path: Path, columns: Columns) -> Iterator[Record]:
    return enumerate((row for batch in pq.ParquetFile(path).iter_batches(1024) for row in batch.to_pylist()), 1)


def _cells(line: str) -> list[str]:
    return [cell.strip().strip('"').strip().casefold() for cell in re.split("[,;\t|]", line)]


class _Stream(io.TextIOBase):
    """Lines as a file, for pandas."""

    def __init__(self, lines: Iterator[str]) -> None:
        self.lines = lines

    def readline(self, size: int = -1) -> str:  # type: ignore[override]
        return next(self.lines, "")


def _delimited(path: Path, columns: Columns) -> Iterator[Record]:
    """The header is the first line that names a known column. Rows are numbered as in a spreadsheet."""
    lines, known = (line for _, line in _lines(path)), columns.known()
    above, first = next((pair for pair in enumerate(lines) if known.intersection(_cells(pair[1]))), (0, ""))
    if not first:
        raise ReasonerError(
            f"{path} has no header: no line names one of the columns {', '.join(sorted(known))}. "
            "Add one, or name your columns with data.columns.question and data.columns.answer."
        )
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE + 2))
    number = above + 1
    try:
        table = pd.read_csv(
            _Stream(chain([first], lines)),
            sep="\x1f" if len(_cells(first)) == 1 else None,  # one column: a separator no text holds
            header=None,  # else pandas takes a first column that has no name for an index
            dtype=str,
            keep_default_na=False,
            skip_blank_lines=False,
            engine="python",
            chunksize=1024,
        )
        rows = (row for chunk in table for row in chunk.fillna("").itertuples(index=False, name=None))
        # Trailing spaces keep repeated names apart, so that a repeat of a column in use is noticed.
        header = [name.strip().strip('"') for name in next(rows)]
        header = [name + " " * header[:index].count(name) for index, name in enumerate(header)]
        for number, row in enumerate(rows, above + 2):
            yield number, dict(zip(header, row, strict=True))
    except (pd.errors.ParserError, csv.Error) as error:
        cause = re.sub(r"line (\d+)", lambda match: f"row {int(match[1]) + above}", first_line(error))
        raise ReasonerError(
            f"{path}, at or after row {number}: {cause}. Put quotes around a value that holds the separator, "
            "and double any quote inside it."
        ) from error


def _text(path: Path, columns: Columns) -> Iterator[Record]:
    """`question||steps #### answer` on each line, or questions alone, or a table saved as text."""
    lines = [(number, line) for number, line in _lines(path) if line.strip()]
    if not any("||" in line for _, line in lines):
        if lines and columns.known().intersection(_cells(lines[0][1])):
            yield from _delimited(path, columns)
            return
        if not any(MARKER in line for _, line in lines):  # else a solution would be taken for part of a question
            yield from ((number, {columns.names("question")[0]: line}) for number, line in lines)
            return
    for number, line in lines:
        question, pipes, answer = line.rpartition("||")
        if not pipes:
            raise ReasonerError(f"{path}, row {number}: there is no || between the question and its solution.")
        yield number, {columns.names("question")[0]: question, columns.names("answer")[0]: answer}


READERS: dict[str, Callable[[Path, Columns], Iterator[Record]]] = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".parquet": _parquet,
    ".csv": _delimited,
    ".tsv": _delimited,
    ".txt": _text,
}
