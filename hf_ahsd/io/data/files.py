"""Reads the rows of a file as people save them. Every scalar stays the text it was."""

import io
import json
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import infer_compression

from hf_ahsd.io.data.csv_rows import parse_csv
from hf_ahsd.io.data.json_rows import parse_json
from hf_ahsd.io.data.records import Record
from hf_ahsd.io.data.workbooks import parse_workbook

TEXT_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".txt")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
FILE_SUFFIXES = (*TEXT_SUFFIXES, *WORKBOOK_SUFFIXES, ".parquet")

_MOST_UNPACKED_BYTES = 2**31
_FILE_MARKS = "\ufeff\x1a"  # for the byte order, and for the end of a DOS file


def format_of(path: Path) -> str:
    """The suffix that says what a file holds, under any compression."""
    name = path.name.lower()
    if name.endswith(".zip") and zipfile.is_zipfile(path):
        return Path(_only_member(path)).suffix.lower()
    return Path(Path(name).stem if infer_compression(name) else name).suffix


def read_file(
    path: Path, wanted: Sequence[str], encoding: str | None, part: str | None
) -> list[Record]:
    """`wanted` are names that the prompt's column may have. `part` picks a sheet, or a JSON key."""
    kind, raw = format_of(path), _read_bytes(path)
    try:
        if kind in WORKBOOK_SUFFIXES:
            return parse_workbook(raw, kind, wanted, part)
        text = _decode(raw, encoding)
        if kind == ".txt" or not text.strip():
            return _parse_lines(text)
        is_table = kind in (".csv", ".tsv")
        return parse_csv(text, wanted) if is_table else parse_json(text, wanted, part)
    except ValueError as error:
        raise ValueError(f"{path} cannot be read: {error}.") from error


def _parse_lines(text: str) -> list[Record]:
    return [
        f"line {number} has a NUL byte" if "\0" in line else {"text": line}
        for number, line in enumerate(text.split("\n"), 1)
        if line.strip()
    ]


def _read_bytes(path: Path) -> bytes:
    if (codec := infer_compression(path.name.lower())) is None:
        return path.read_bytes()
    try:
        with _open_packed(path, codec) as file:
            raw = file.read(_MOST_UNPACKED_BYTES + 1)
    except Exception as error:  # each codec has error types of its own
        raise ValueError(f"{path} cannot be unpacked: {error}.") from error
    if len(raw) > _MOST_UNPACKED_BYTES:
        raise ValueError(f"{path} unpacks to more than 2 GiB. Split it.")
    return raw


def _open_packed(path: Path, codec: str) -> IO[bytes]:
    if codec == "zip":
        return zipfile.ZipFile(path).open(_only_member(path))
    return LocalFileSystem().open(str(path), compression=codec)


def _only_member(path: Path) -> str:
    with zipfile.ZipFile(path) as archive:
        files = [each.filename for each in archive.infolist() if not each.is_dir()]
    if len(names := [name for name in files if not name.startswith("__MACOSX/")]) != 1:
        raise ValueError(f"{path} has to hold one file, and holds {names}. Unpack it.")
    return names[0]


def _decode(raw: bytes, encoding: str | None) -> str:
    try:
        text = io.TextIOWrapper(io.BytesIO(raw), encoding or json.detect_encoding(raw)).read()
    except LookupError as error:
        raise ValueError(f"--encoding {encoding!r} is not a known encoding") from error
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        # Legacy encodings cannot be told apart, and a wrong guess would change the prompts.
        raise ValueError(
            f"it is not valid {error.encoding} (line {line}). Save it as UTF-8, or name its "
            "encoding: for Western European Windows files, --encoding cp1252"
        ) from error
    return text.strip(_FILE_MARKS)
