"""Reads rows as `datasets` finds them: on the Hub, in a folder, in Parquet or in memory."""

import contextlib
import glob
import itertools
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from pathlib import Path
from typing import Any

import datasets
import pandas
from datasets.data_files import DataFilesDict, get_data_patterns

from hf_ahsd.io.data.files import FILE_SUFFIXES, format_of
from hf_ahsd.io.data.records import Record

_USUAL_SPLITS = {"train", "validation", "valid", "val", "dev", "test"}
_NEEDS_A_LENGTH = re.compile(r"\[.*[-%]")  # a share of a split, or its last rows


def read_data_set(name: str, subset: str | None, split: str | None) -> Iterator[Record]:
    with _loading(name):
        data = _load(name, subset, streaming=not _NEEDS_A_LENGTH.search(split or ""))
        yield from rows_in_memory(data, split)


def rows_in_memory(data: object, split: str | None) -> Iterator[Record]:
    """The rows of a data set, a data frame, a list, a dict of splits or a dict of columns."""
    if not isinstance(data, Iterable):
        raise ValueError("data must be a path, a Hub id, a data set, a data frame or a list.")
    if isinstance(data, pandas.DataFrame):
        data = data.rename(columns=str).to_dict("records")
    if not isinstance(data, Mapping):
        data = {"train": data}
    elif not _holds_splits(data, split):
        data = {"train": _rows_of_columns(data)}
    for rows, start, end in _slices(data, split, _unformatted):
        features = getattr(rows, "features", None) or {}
        for row in itertools.islice(rows, start, end):
            cells = row.items() if isinstance(row, Mapping) else [("text", row)]
            yield {name: _plain(value, features.get(name)) for name, value in cells}


def select(
    splits: Mapping[str, Any], split: str | None, read: Callable[[Any], list[Record]]
) -> Iterator[Record]:
    """Only the splits that `split` names are read."""
    for rows, start, end in _slices(splits, split, read):
        yield from rows[start:end]


def files_by_split(folder: Path, subset: str | None) -> dict[str, list[Path]] | None:
    """A folder's files, or None if only `datasets` can read them or its card types the columns."""
    if _is_saved_data_set(folder):
        return None
    with _loading(str(folder)):
        if subset or _has_card(folder):
            builder = datasets.load_dataset_builder(str(folder), subset)
            found = {} if builder.info.features else builder.config.data_files
        else:
            base = glob.escape(str(folder.absolute()))
            found = DataFilesDict.from_patterns(get_data_patterns(base), base)
    splits = {
        str(name): [path for path in map(Path, paths) if format_of(path) in FILE_SUFFIXES]
        for name, paths in found.items()
    }
    kinds = {format_of(path): path.name for paths in splits.values() for path in paths}
    if len(kinds) > 1:
        raise ValueError(
            f"{folder} has files of several kinds, such as {' and '.join(kinds.values())}. "
            "Name one file, or keep the data in a folder of its own."
        )
    # Parquet has types of its own, and `datasets` streams it.
    return splits if kinds and (".parquet" not in kinds or glob.has_magic(str(folder))) else None


@contextlib.contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a dozen unrelated types, from the network to the file format
        raise ValueError(f"{name} cannot be loaded as a data set: {error}") from error


def _load(name: str, subset: str | None, streaming: bool) -> Any:
    path = Path(name)
    if path.is_file():
        pattern = glob.escape(str(path.absolute()))
        return datasets.load_dataset("parquet", data_files=pattern, streaming=streaming)
    if name.startswith("https://") and path.suffix == ".jsonl":
        return datasets.load_dataset("json", data_files=name, streaming=streaming)
    if _is_saved_data_set(path):
        return datasets.load_from_disk(name)
    return datasets.load_dataset(name, subset, streaming=streaming)


def _is_saved_data_set(folder: Path) -> bool:
    return (folder / "state.json").exists() or (folder / "dataset_dict.json").exists()


def _has_card(folder: Path) -> bool:
    readme = folder / "README.md"
    return readme.is_file() and readme.read_bytes().startswith(b"---")


def _split_names(split: str | None) -> list[str]:
    return re.findall(r"(?:^|\+)\s*([^\[+\s]+)", split or "")


def _slices(
    splits: Mapping[str, Any], split: str | None, read: Callable[[Any], Any]
) -> Iterator[tuple[Any, int, int]]:
    """`split` is written as `datasets` takes it, as in `test[:100]+train[-10%:]`."""
    split = split or next(str(name) for name in ("test", "validation", *splits) if name in splits)
    if split == "all" and split not in splits:
        split = "+".join(map(str, splits))
    sources = {}
    for name in _split_names(split):
        if name not in splits:
            raise ValueError(f"it has no split {name!r}, only {', '.join(map(str, splits))}")
        sources[name] = read(splits[name])
        if _NEEDS_A_LENGTH.search(split) and not isinstance(sources[name], Sized):
            raise ValueError(f"--split {split} needs the data's length, which a stream lacks.")
    sizes = {name: len(x) if isinstance(x, Sized) else sys.maxsize for name, x in sources.items()}
    for piece in datasets.ReadInstruction.from_spec(split).to_absolute(sizes):
        yield sources[piece.splitname], piece.from_, piece.to


def _holds_splits(data: Mapping[str, Any], split: str | None) -> bool:
    def holds_rows(value: object) -> bool:
        if isinstance(value, list):
            return all(isinstance(row, Mapping) for row in value)
        return isinstance(value, datasets.Dataset | datasets.IterableDataset)

    is_named = data.keys() <= _USUAL_SPLITS or not data.keys().isdisjoint(_split_names(split))
    return bool(data) and (is_named or all(map(holds_rows, data.values())))


def _rows_of_columns(columns: Mapping[str, Any]) -> list[Record]:
    are_lists = all(
        isinstance(x, Sized) and not isinstance(x, str | dict) for x in columns.values()
    )
    if not are_lists or len(set(map(len, columns.values()))) > 1:
        raise ValueError("A dict given as data has to hold splits, or columns of one length.")
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _unformatted(rows: Any) -> Any:
    """A format turns values into tensors or tables. A transform is part of the data, and stays."""
    is_formatted = isinstance(rows, datasets.Dataset) and rows.format["type"] != "custom"
    is_stream = isinstance(rows, datasets.IterableDataset)
    return rows.with_format(None) if is_formatted or is_stream else rows


def _plain(value: object, feature: Any) -> object:
    """A value with a class label's name for its number. -1 stands for a label that is withheld."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list) and hasattr(feature, "feature"):
        return [_plain(each, feature.feature) for each in value]
    if isinstance(feature, datasets.ClassLabel) and isinstance(value, int):
        return feature.int2str(value) if value >= 0 else None
    return value
