"""Reads rows through `datasets`: from the Hub, a folder, a Parquet file or memory."""

import itertools
import re
import sys
from collections.abc import Iterator, Mapping, Sized
from pathlib import Path
from typing import Any

import datasets

from hf_ahsd.data.records import Record


def read_data_set(name: str, subset: str | None, split: str | None) -> Iterator[Record]:
    try:
        # A share of a split, or its last rows, cannot be found in a stream.
        yield from rows_of(_load(name, subset, not re.search(r"\[.*[-%]", split or "")), split)
    except Exception as error:  # a dozen unrelated types, from the network to the file format
        raise ValueError(f"{name} cannot be loaded as a data set: {error}") from error


def rows_of(data: Any, split: str | None) -> Iterator[Record]:
    """Of a data set, a dict of splits or a list. `split` may have slices, as in `test[:100]`."""
    splits = data if isinstance(data, Mapping) else {"train": data}
    preferred = next(name for name in ("test", "validation", *splits) if name in splits)
    for name in re.findall(r"(?:^|\+)\s*([^\[+\s]+)", split or ""):
        if name not in splits:
            raise ValueError(f"it has no split {name!r}, only {', '.join(map(str, splits))}")
    sizes = {name: len(x) if isinstance(x, Sized) else sys.maxsize for name, x in splits.items()}
    for piece in datasets.ReadInstruction.from_spec(split or str(preferred)).to_absolute(sizes):
        rows = splits[piece.splitname]
        features = getattr(rows, "features", None) or {}
        for row in itertools.islice(rows, piece.from_, piece.to):
            if not isinstance(row, Mapping):
                yield {"text": row}
            else:
                yield {name: _named(value, features.get(name)) for name, value in row.items()}


def _load(name: str, subset: str | None, streaming: bool) -> Any:
    path = Path(name)
    if path.is_file():
        return datasets.load_dataset("parquet", data_files=name, streaming=streaming)
    if name.startswith("https://") and path.suffix == ".jsonl":
        return datasets.load_dataset("json", data_files=name, streaming=streaming)
    if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
        return datasets.load_from_disk(name)
    return datasets.load_dataset(name, subset, streaming=streaming)


def _named(value: Any, feature: Any) -> Any:
    """A class label's name in place of its number. -1 stands for a label that is withheld."""
    if isinstance(value, list) and hasattr(feature, "feature"):
        return [_named(each, feature.feature) for each in value]
    if isinstance(feature, datasets.ClassLabel) and isinstance(value, int):
        return feature.int2str(value) if value >= 0 else None
    return value
