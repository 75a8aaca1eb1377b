"""Parses CSV, JSON and plain text as people save them. Every scalar stays the text it was."""

import codecs
import csv
import io
import json
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

#: A row by column name, or the reason why it could not be read.
Record = dict[str, Any] | str

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_MOST_ROWS_ABOVE_HEADER = 20
_DOS_END_OF_FILE = "\x1a"


def normalized(name: str) -> str:
    """Column names match whatever their letter case and surrounding spaces."""
    return name.strip().casefold()


def read_text(path: Path, encoding: str | None) -> str:
    raw = path.read_bytes()
    marked = next((name for mark, name in _BYTE_ORDER_MARKS if raw.startswith(mark)), None)
    try:
        text = raw.decode(marked or encoding or "utf-8")
    except LookupError as error:
        raise ValueError(f"--encoding {encoding!r} is not a known encoding.") from error
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        # Legacy encodings cannot be told apart, and a wrong guess would change the prompts.
        raise ValueError(
            f"{path} is not valid {error.encoding} (line {line}). Save it as UTF-8, or name its "
            "encoding: for Western European Windows files, --encoding cp1252."
        ) from error
    if "\0" in text:
        raise ValueError(f"{path} has NUL bytes. If it is UTF-16 text, pass --encoding utf-16-le.")
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip(_DOS_END_OF_FILE)


def parse_lines(text: str) -> list[Record]:
    return [{"text": line} for line in text.split("\n") if line.strip()]


def parse_json(text: str) -> list[Record]:
    """One document or one per line: the file's extension is often wrong about which."""
    try:
        document = _loads(text)
    except json.JSONDecodeError as error:
        records = list(_parse_json_lines(text))
        bad = sum(isinstance(record, str) for record in records)
        # Read line by line, a damaged array or indented object would silently lose rows.
        is_one_document = re.search(r"^\s*(\[|\{\s*$)", text, re.MULTILINE)
        if bad and (is_one_document or bad == len(records)):
            raise ValueError(f"it is not valid JSON or JSON Lines: {error}") from error
        return records
    if isinstance(document, dict) and len(document) == 1 and "messages" not in document:
        [inner] = document.values()
        if isinstance(inner, list) and all(isinstance(each, dict) for each in inner):
            document = inner  # {"data": [...]}
    return [_as_record(each) for each in (document if isinstance(document, list) else [document])]


def parse_csv(text: str, wanted: Sequence[str]) -> list[Record]:
    """The header is the first row that has one of the `wanted` column names."""
    csv.field_size_limit(min(sys.maxsize, 2**31 - 1))
    delimiter, skipped = _find_header(text, {normalized(name) for name in wanted})
    # A header typed as "id, prompt" shows that the space belongs to the separator.
    spaced = f"{delimiter} " in text.split("\n", skipped + 1)[skipped]
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, skipinitialspace=spaced, strict=True
    )
    records: list[Record] = []
    try:
        header = next(row for row in reader if reader.line_num > skipped)
        names = [normalized(name) for name in header if name.strip()]
        if repeated := {name for name in names if names.count(name) > 1}:
            raise ValueError(f"the column {repeated.pop()!r} appears twice")
        for row in reader:
            if any(cell.strip() for cell in row[len(header) :]):
                records.append(
                    f"line {reader.line_num} has more cells than the header; "
                    f"put quotes around text that contains {delimiter!r}"
                )
            elif any(cell.strip() for cell in row):
                records.append(dict.fromkeys(header, "") | dict(zip(header, row, strict=False)))
    except csv.Error as error:
        raise ValueError(
            f"line {reader.line_num} has a stray or unclosed quote ({error})"
        ) from error
    return records


def _find_header(text: str, wanted: set[str]) -> tuple[str, int]:
    """The delimiter, and how many lines stand above the header."""
    lines = text.split("\n", _MOST_ROWS_ABOVE_HEADER)[:_MOST_ROWS_ABOVE_HEADER]
    headers = []
    for number, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter), [])
            if wanted.intersection(map(normalized, cells)):
                # With one column nothing separates cells, so a bare comma is part of the prompt.
                headers.append((delimiter if len(cells) > 1 else _NO_DELIMITER, number))
    if not headers:
        first = next(line for line in text.split("\n") if line.strip())
        raise ValueError(
            f"it has no column named {' or '.join(map(repr, sorted(wanted)))}. Its first row is "
            f"{first[:200]!r}. Add a header row, or name the column with --prompt-column"
        )
    return headers[0]


def _parse_json_lines(text: str) -> Iterator[Record]:
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.lstrip("\ufeff").strip():  # files joined end to end keep their marks
            try:
                yield _as_record(_loads(line))
            except json.JSONDecodeError as error:
                yield f"line {number} is not valid JSON: {error.msg}"


def _loads(text: str) -> Any:
    return json.loads(text, parse_int=str, parse_float=str)


def _as_record(value: Any) -> Record:
    return value if isinstance(value, dict) else {"text": value}
