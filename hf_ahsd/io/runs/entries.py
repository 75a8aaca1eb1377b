"""Reads and writes a run's entries: as JSON Lines, compressed or not, or as Parquet."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import infer_compression
from pyarrow import parquet

from hf_ahsd.io.data.files import WORKBOOK_SUFFIXES

Entry = dict[str, Any]

#: A file's format is one of these, or else the compression of its JSON Lines.
JSON_LINES, PARQUET = "jsonl", "parquet"

_ENTRY_OPENING = b'{"index": '
_OTHER_FORMATS = (
    *WORKBOOK_SUFFIXES,
    *(".csv", ".tsv", ".json", ".xml", ".html", ".yaml", ".yml", ".tar"),
    *(".parquet", ".arrow", ".feather", ".avro", ".pkl", ".db", ".sqlite"),
)
#: These may be null in every row, and files of one kind should still have one schema.
_COLUMN_TYPES = {
    **dict.fromkeys(("text", "finish_reason", "error"), pyarrow.string()),
    "tokens": pyarrow.list_(pyarrow.int64()),
}


def format_named_by(path: Path) -> str:
    name = Path(path.name.lower())
    if name.suffix == ".parquet":
        return PARQUET
    codec = infer_compression(name.name)
    if codec == "zip" or Path(name.stem if codec else name).suffix in _OTHER_FORMATS:
        stem = path.name.partition(".")[0]
        raise ValueError(
            f"{path.name} names a format that this command does not write. "
            f"Give --output {stem}.jsonl, {stem}.jsonl.gz or {stem}.parquet."
        )
    return codec or JSON_LINES


def as_line(entry: Entry) -> str:
    return json.dumps(entry) + "\n"


def write_entries(entries: Sequence[Entry], file_format: str, path: Path) -> None:
    if file_format == PARQUET:
        names = dict.fromkeys(name for entry in entries for name in entry)
        columns = {name: _column(name, [entry.get(name) for entry in entries]) for name in names}
        parquet.write_table(pyarrow.table(columns), path)
    else:
        with _open_lines(path, "wb", file_format) as file:
            for entry in entries:
                file.write(as_line(entry).encode())


def read_entries(path: Path, file_format: str = JSON_LINES) -> list[Entry]:
    """Raises ValueError unless all that the file holds is ours. It need not exist."""
    if not (path.exists() and path.stat().st_size):
        return []
    if file_format == JSON_LINES:
        return list(_parse_lines(path, file_format))
    try:
        if file_format == PARQUET:
            return list(map(_checked, parquet.ParquetFile(path).read().to_pylist()))
        return list(_parse_lines(path, file_format))
    except Exception as error:  # each codec has error types of its own
        raise ValueError(
            f"{path} is damaged, or is not from this command ({error}). Choose another --output."
        ) from error


def _open_lines(path: Path, mode: str, file_format: str) -> Any:
    codec = None if file_format == JSON_LINES else file_format
    return LocalFileSystem().open(str(path), mode, compression=codec)


def _parse_lines(path: Path, file_format: str) -> Iterator[Entry]:
    with _open_lines(path, "rb", file_format) as file:
        lines = file.read().splitlines(keepends=True)
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                yield _checked(json.loads(line))
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            if not _is_torn(line, error):
                raise ValueError(
                    f"Line {number} of {path} is damaged, or is not from this command. Delete "
                    "it to run its row again, or choose another --output."
                ) from error


def _checked(entry: Entry) -> Entry:
    is_whole = entry["error"] is not None or "tokens" in entry or "outputs" in entry
    if not (is_whole and all(isinstance(n, int) for n in (entry["index"], entry.get("sample", 0)))):
        raise ValueError("a field is missing")
    return entry


def _is_torn(line: bytes, error: Exception) -> bool:
    """Whether it is the start of an entry, as a kill leaves one. A power cut may add zeros."""
    opens_an_entry = _ENTRY_OPENING.startswith(line.rstrip(b"\0")[: len(_ENTRY_OPENING)])
    is_json = not isinstance(error, json.JSONDecodeError | UnicodeDecodeError)
    return opens_an_entry and not is_json and not line.endswith(b"\n")


def _column(name: str, values: Sequence[object]) -> pyarrow.Array:
    """Values that no Parquet type can hold together are stored as text."""
    try:
        column = pyarrow.array(values, _COLUMN_TYPES.get(name))
        parquet.write_table(pyarrow.table({name: column[:0]}), pyarrow.BufferOutputStream())
    except (pyarrow.ArrowException, OverflowError, UnicodeError):
        return pyarrow.array(list(map(_as_text, values)), pyarrow.string())
    return column


def _as_text(value: object) -> str | None:
    if value is None:
        return None
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text.encode(errors="backslashreplace").decode()
