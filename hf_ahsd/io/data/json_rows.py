"""Finds the rows in JSON and JSON Lines."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import pandas

from hf_ahsd.io.data.records import (
    CONVERSATION_COLUMNS,
    TOO_DEEP,
    Number,
    Record,
    cell,
    is_chat,
    normalized,
)
from hf_ahsd.support.aliases import Json

_OPENS_A_DOCUMENT = re.compile(r'^[ \t]*(\[[ \t]*(\{|"|$)|\{[ \t]*$)', re.MULTILINE)


def parse_json(text: str, wanted: Sequence[str], key: str | None) -> list[Record]:
    """One document, or one on each line."""
    try:
        document = _loads(text)
    except ValueError as error:
        document = None
        records = list(_parse_lines(text))
        bad = sum(isinstance(record, str) for record in records)
        # Read line by line, a damaged array or indented object would silently lose rows.
        if bad == len(records) or (bad and _OPENS_A_DOCUMENT.search(text)):
            raise ValueError(f"it is not valid JSON or JSON Lines: {error}") from error
    else:
        rows = _rows_in(document, wanted, key) if isinstance(document, dict) else document
        records = list(map(_as_record, rows if isinstance(rows, list) else [rows]))
    if key is not None and not isinstance(document, dict):
        raise ValueError("--split picks a key of one JSON object, and this is a list of rows")
    return records


def _rows_in(document: Json, wanted: Sequence[str], key: str | None) -> list[Any]:
    """An object is one row, or else it holds the rows beside other things."""
    lists = {name: value for name, value in document.items() if value and isinstance(value, list)}
    if key is not None:
        if key not in lists:
            raise ValueError(f"it has no list under {key!r}, only under {list(lists)}")
        return lists[key]
    columns = {normalized(name.partition(".")[0]) for name in wanted} | {*CONVERSATION_COLUMNS}
    own = [name for name in document if normalized(name) in columns]
    if (table := _as_table(document, own, columns, wanted)) is not None:
        return list(table.astype(object).where(table.notna(), None).to_dict("records"))
    holders = {
        name: value
        for name, value in lists.items()
        if normalized(name) not in CONVERSATION_COLUMNS and not is_chat(value)
    }
    if len(document) == 1 and holders:
        [(name, rows)] = holders.items()
        return [each if isinstance(each, dict) else {name: each} for each in rows]
    if doubtful := [name for name in own if len(holders.get(name, ())) > 1]:
        raise ValueError(
            f"{doubtful[0]!r} could hold one prompt for each row, or one conversation's turns. "
            f"For the first, pass --split {doubtful[0]}. For the second, call it 'turns'"
        )
    if own or not holders:
        return [document]
    if len(holders) > 1:
        raise ValueError(f"its rows could be under any of {list(holders)}. Name one with --split")
    return next(iter(holders.values()))


def _as_table(
    document: Json, own: list[str], columns: set[str], wanted: Sequence[str]
) -> pandas.DataFrame | None:
    """A table by its columns or its index, as pandas and `datasets` save one."""
    values = list(document.values())
    if {"columns", "data"} <= document.keys() <= {"columns", "data", "index"}:
        return pandas.DataFrame(document["data"], columns=document["columns"], dtype=object)
    if own and all(isinstance(each, list) and len(each) == len(values[0]) for each in values):
        first = document[own[0]]
        is_turns = normalized(own[0]) in CONVERSATION_COLUMNS and all(
            type(t) is not list for t in first
        )
        return None if is_turns or is_chat(first) else pandas.DataFrame(document, dtype=object)
    if not values or not all(isinstance(each, dict) for each in values):
        return None
    if any(isinstance(cell(document, name), str) for name in wanted):
        return None  # one row, with a nested prompt such as `translation.de`
    inner = [name for name in values[0] if normalized(name) in columns]
    if own and inner:
        raise ValueError(
            f"its prompts could be in the column {own[0]!r}, or in each entry's {inner[0]!r}. "
            "Name one with --prompt-column"
        )
    orient: Any = "columns" if own else "index"
    return pandas.DataFrame.from_dict(document, orient, dtype=object) if own or inner else None


def _parse_lines(text: str) -> Iterator[Record]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                yield _as_record(_loads(line))
            except ValueError as error:
                yield f"line {number} is not valid JSON: {getattr(error, 'msg', error)}"


def _loads(text: str) -> Any:
    """JSON from bytes, which may have a byte order mark, as the lines of joined files do."""
    try:
        return json.loads(text.encode(), parse_int=Number, parse_float=Number)
    except RecursionError as error:
        raise ValueError(TOO_DEEP) from error


def _as_record(value: object) -> Record:
    return value if isinstance(value, dict) else {"text": value}
