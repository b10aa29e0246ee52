"""Files to records. Values stay text: `007` is not 7, and `NA` is not missing."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from blt_reasoner.datamodules.rows import MAX_ROW_SIZE, TOO_DEEP, TOO_LARGE, Columns, Record
from blt_reasoner.errors import ReasonerError, first_line

ENCODING = "utf-8-sig"
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str)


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


def _parse_json(text: str, path: Path, first_row: int) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        hint = " A file with one object a line must be named .jsonl." if path.suffix == ".json" else ""
        row = first_row + error.lineno - 1
        raise ReasonerError(f"{path}, row {row}: not valid JSON ({error.msg}, column {error.colno}).{hint}") from error
    except RecursionError as error:
        raise ReasonerError(f"{path}, from row {first_row}: {TOO_DEEP}.") from error


def _json_lines(path: Path, columns: Columns) -> Iterator[Record]:
    return ((number, _parse_json(line.rstrip(), path, number)) for number, line in _lines(path) if line.strip())


def _json(path: Path, columns: Columns) -> Iterator[Record]:
    text = path.read_text(encoding=ENCODING)
    if not text.strip() or re.match(r"\s*\{.*\}\s*(\n\s*\{|$)", text):  # `datasets` names JSON Lines .json too
        return _json_lines(path, columns)
    content = _parse_json(text, path, 1)
    return enumerate(content if isinstance(content, list) else [content], 1)


def _parquet(path: Path, columns: Columns) -> Iterator[Record]:
    return enumerate((row for batch in pq.ParquetFile(path).iter_batches(1024) for row in batch.to_pylist()), 1)


def _cells(line: str) -> list[str]:
    return [cell.strip().strip('"').strip().casefold() for cell in re.split("[,;\t|]", line)]


def _delimited(path: Path, columns: Columns) -> Iterator[Record]:
    """The header is the first line that names a known column. Rows are numbered as in a spreadsheet."""
    lines, known = [line for _, line in _lines(path)], columns.known()
    above = next((index for index, line in enumerate(lines) if known.intersection(_cells(line))), None)
    if above is None:
        raise ReasonerError(
            f"{path} has no header: no line names one of the columns {', '.join(sorted(known))}. "
            "Add one, or name your columns with data.columns.question and data.columns.answer."
        )
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE + 2))
    number = above + 1
    try:
        table = pd.read_csv(
            io.StringIO("".join(lines[above:])),
            sep="\x1f" if len(_cells(lines[above])) == 1 else None,  # one column: a separator no text holds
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
        else:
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
