"""Finds the splits of a source: a file, a folder, a built-in generator or a Hub id."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain
from pathlib import Path

import datasets

from blt_reasoner.datamodules.generated import GENERATORS, Chains, generate
from blt_reasoner.datamodules.readers import READERS, read_records
from blt_reasoner.datamodules.rows import Columns, Record, to_dataset
from blt_reasoner.errors import ReasonerError, first_line

_SPLITS = {"train": "train", "valid": "valid", "validation": "valid", "val": "valid", "dev": "valid", "test": "test"}
_SHARD = re.compile(r"-\d+-of-\d+(-\w+)?$")  # as in train-00000-of-00002.parquet


class Source:
    """Splits are named train, valid and test, and are read when first asked for."""

    def __init__(self, name: str, subset: str | None, columns: Columns, chains: Chains) -> None:
        self.name, self.columns, path = name, columns, Path(name)
        self.one_file = path.is_file()
        self._loaded: dict[str, datasets.Dataset] = {}
        self._splits: dict[str, tuple[str, Callable[[], Iterable[Record]]]] = {}
        if name in GENERATORS:
            self._add_tables(generate(name, chains))
        elif self.one_file:
            self._splits["train"] = name, partial(read_records, path, columns)
        elif path.is_dir():
            self._add_files(path)
        elif re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and path.suffix.lower() not in READERS:
            self._add_tables(_download(name, subset))
        else:
            raise ReasonerError(
                f"The data source {name!r} is not a file, a folder, a Hub id such as openai/gsm8k, or a "
                f"built-in generator ({', '.join(GENERATORS)})."
            )

    def __contains__(self, split: str) -> bool:
        return split in self._splits

    def __getitem__(self, split: str) -> datasets.Dataset:
        if split not in self:
            raise ReasonerError(
                f"{self.name} has no {split} split; it has {', '.join(self._splits) or 'none'}. Name one file as "
                f"the source, or give a folder with a file such as {split}.jsonl."
            )
        if split not in self._loaded:
            label, records = self._splits[split]
            self._loaded[split] = to_dataset(records(), label, self.columns)
        return self._loaded[split]

    def label(self, split: str) -> str:
        return self._splits[split][0]

    def _add_tables(self, tables: dict) -> None:
        for name, table in tables.items():
            if name in _SPLITS:
                self._splits[_SPLITS[name]] = f"{self.name} ({name})", partial(enumerate, table, 1)

    def _add_files(self, folder: Path) -> None:
        found: dict[str, list[Path]] = {}
        for path in sorted(folder.iterdir()):
            split = _SPLITS.get(_SHARD.sub("", path.stem.lower()))
            if split and path.suffix.lower() in READERS:
                found.setdefault(split, []).append(path)
        for split, paths in found.items():
            if len(paths) == 1:
                self._splits[split] = str(paths[0]), partial(read_records, paths[0], self.columns)
            elif all(_SHARD.search(path.stem) for path in paths):
                self._splits[split] = f"{folder} ({split})", partial(self._read_shards, paths)
            else:
                names = ", ".join(path.name for path in paths)
                raise ReasonerError(f"{folder} has more than one {split} file: {names}. Keep one of them there.")

    def _read_shards(self, paths: list[Path]) -> Iterable[Record]:
        records = chain.from_iterable(read_records(path, self.columns) for path in paths)
        return enumerate((record for _, record in records), 1)


def _download(name: str, subset: str | None) -> dict:
    try:
        return datasets.load_dataset(name, subset or ("main" if name == "openai/gsm8k" else None))
    except Exception as error:  # the Hub's client, the network and `datasets` each have their own kinds
        raise ReasonerError(
            f"The data source {name} is not a file or folder here, and did not load from the Hub "
            f"({first_line(error)}). If you have a local copy, give it as data.source."
        ) from error
