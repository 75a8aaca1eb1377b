"""Finds the header and the rows of CSV files and workbooks. Where in doubt, it names the doubt."""

import csv
import datetime
import io
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import openpyxl
from python_calamine import CalamineError, CalamineWorkbook

from hf_ahsd.data.records import Record, SheetError, normalized

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_MOST_ROWS_ABOVE_HEADER = 20
# What is looked at to find the header and the delimiter.
_SAMPLED_LINES, _SAMPLED_CHARACTERS = 200, 10_000


class _Header(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]


def parse_csv(text: str, wanted: Sequence[str]) -> list[Record]:
    csv.field_size_limit(min(sys.maxsize, 2**31 - 1))
    lines = text.split("\n")
    header = _find_header([line[:_SAMPLED_CHARACTERS] for line in lines[:_SAMPLED_LINES]], wanted)
    try:
        rows = list(_quoted_rows(lines, header))
    except csv.Error as error:
        # Most programs write tab-separated text without any quoting.
        rows = [(at + 1, line.split("\t")) for at, line in enumerate(lines) if at > header.line]
        is_regular = all(len(row) == len(header.cells) for _, row in rows if any(row))
        if header.delimiter != "\t" or not is_regular:
            raise ValueError(str(error)) from error
    advice = f"; put quotes around text that contains {header.delimiter!r}"
    return _as_records(header.cells, rows, advice)


def parse_workbook(raw: bytes, kind: str, wanted: Sequence[str], name: str | None) -> list[Record]:
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(raw))
        sheets = [book.get_sheet_by_name(each) for each in book.sheet_names if name in (None, each)]
    except CalamineError as error:
        raise ValueError(f"it is no readable workbook ({error})") from error
    if len(filled := [sheet for sheet in sheets if sheet.start]) != 1:
        raise ValueError(f"name the sheet with the prompts with --split. It has {book.sheet_names}")
    rows = [[_as_text(value) for value in row] for row in filled[0].to_python()]
    top = rows[:_MOST_ROWS_ABOVE_HEADER]
    headers = [_Header(at, "", row) for at, row in enumerate(top) if _names_one(row, wanted)]
    header = _choose_header(headers, lambda _, line: top[line], top[0], wanted)
    # Calamine reads a failed formula as an empty cell.
    if kind in (".xlsx", ".xlsm"):
        _mark_errors(rows, raw, filled[0])
    elif kind == ".xls" and len(header.cells) == 1:
        rows = [[text or SheetError("nothing, or an error such as #N/A")] for [text] in rows]
    return _as_records(header.cells, list(enumerate(rows, 1))[header.line + 1 :], "")


def _mark_errors(rows: list[list[str]], raw: bytes, sheet: Any) -> None:
    if all(map(all, rows)):
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about styles and extensions, which are not read
        book = openpyxl.load_workbook(io.BytesIO(raw), read_only=True, data_only=True)
        top, left = sheet.start
        area = book[sheet.name].iter_rows(top + 1, top + len(rows), left + 1, left + len(rows[0]))
        for texts, cells in zip(rows, area, strict=False):
            for at, cell in enumerate(cells):
                if cell.data_type == "e":
                    texts[at] = SheetError(cell.value)


def _as_text(value: Any) -> str:
    """As a cell with no format of its own shows it."""
    if isinstance(value, float):
        return f"{value:.15g}"
    if isinstance(value, bool):
        return str(value).upper()
    return value.isoformat() if type(value) is datetime.date else str(value)


def _as_records(header: list[str], rows: list[tuple[int, list[str]]], advice: str) -> list[Record]:
    names = [normalized(name) for name in header if name.strip()]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise ValueError(f"the column {repeated.pop()!r} appears twice")
    records: list[Record] = []
    for line, row in rows:
        if any(cell.strip() for cell in row[len(header) :]):
            records.append(f"line {line} has more cells than the header{advice}")
        elif any(cell.strip() for cell in row):
            records.append(dict.fromkeys(header, "") | dict(zip(header, row, strict=False)))
    return records


def _quoted_rows(lines: list[str], header: _Header) -> Iterator[tuple[int, list[str]]]:
    """Each row below the header, with the number of its last line."""
    # A header typed as "id, prompt" shows that the space belongs to the separator.
    spaced = f"{header.delimiter} " in lines[header.line]
    below = (f"{line}\n" for line in lines[header.line + 1 :])
    reader = csv.reader(below, delimiter=header.delimiter, skipinitialspace=spaced, strict=True)
    end, joined, has_bare_quote = header.line + 1, None, False
    try:
        for row in reader:
            start, end = end, header.line + 1 + reader.line_num
            has_bare_quote |= '"' in lines[start] and not lines[start].startswith('"')
            if end - start > 1:
                joined = joined or (start + 1, end)
                _check_for_swallowed_rows(row, lines[start:end], start + 1, header, spaced)
            yield end, row
    except csv.Error as error:
        line = header.line + 1 + reader.line_num
        raise csv.Error(f"line {line} has a stray or unclosed quote ({error})") from error
    # A program that quotes a text over several lines also quotes every text with a quote in it.
    if joined and has_bare_quote and len(header.cells) == 1:
        raise ValueError(
            f"lines {joined[0]} to {joined[1]} could be one quoted prompt, or several with quotes "
            "in their text. Save one prompt a line as .txt, or save the rows as JSON Lines"
        )


def _check_for_swallowed_rows(
    row: list[str], lines: list[str], first: int, header: _Header, spaced: bool
) -> None:
    """A quote that was never meant as one can be closed by another, lines later."""
    where = f"lines {first} to {first + len(lines) - 1}"
    if len(header.cells) == 1:
        return

    def outline(line: str) -> list[str]:
        cells = line.split(header.delimiter)
        kinds = [re.sub(r"[^\W\d]+", "a", re.sub(r"\d+", "0", cell))[:20] for cell in cells]
        # A comma with a space after it is prose.
        return ["" if at == long else kind for at, kind in enumerate(kinds)] + [
            "prose" * (not spaced and any(cell.startswith(" ") for cell in cells[1:]))
        ]

    long = next(at for at, cell in enumerate(row) if "\n" in cell)
    outlines = [outline(line) for line in lines if line.strip()]
    if len(outlines[0]) == len(header.cells) + 1 and all(each == outlines[0] for each in outlines):
        raise ValueError(
            f"{where} could be one row with a quoted text, or {len(outlines)} rows with a stray "
            "quote. For the second, close the quote. For the first, save the rows as JSON Lines"
        )


def _find_header(lines: list[str], wanted: Sequence[str]) -> _Header:
    headers = []
    for number, line in enumerate(lines[:_MOST_ROWS_ABOVE_HEADER]):
        readings = [_Header(number, each, _split(line, each)) for each in _DELIMITERS]
        readings = [each for each in readings if _names_one(each.cells, wanted)]
        if several := [each for each in readings if len(each.cells) > 1]:
            headers.append(_most_regular(several, lines[number + 1 :]))
        elif readings:  # with one column nothing separates cells, so a comma is part of the prompt
            headers.append(readings[0]._replace(delimiter=_NO_DELIMITER))

    def cells_of(header: _Header, line: int) -> list[str]:
        # A title's comma has a space after it, where the header's has none.
        spaced = f"{header.delimiter} "
        is_prose = spaced in lines[line] and spaced not in lines[header.line]
        is_prose &= lines[line].count(spaced) == lines[line].count(header.delimiter)
        return [lines[line]] if is_prose else _split(lines[line], header.delimiter)

    first = next((line for line in lines if line.strip()), "")
    columns = max((_split(first, each) for each in _DELIMITERS), key=len)
    return _choose_header(headers, cells_of, columns, wanted)


def _choose_header(
    headers: list[_Header],
    cells_of: Callable[[_Header, int], list[str]],
    columns: list[str],
    wanted: Sequence[str],
) -> _Header:
    """`columns` are those of the first row, and `cells_of` splits a line as a header is split."""
    advice = (
        f"Its first row has {[each[:60] for each in columns]}. "
        "Add a header row, or name the column with --prompt-column"
    )
    if not headers:
        raise ValueError(f"it has no column named {' or '.join(map(repr, wanted))}. {advice}")
    header, *later = headers
    width = _filled(header.cells)
    if rivals := [each for each in later if _could_be_below_a_title(each, header, wanted)]:
        raise ValueError(
            f"line {header.line + 1} could be the header{' of one column' * (width == 1)}, or a "
            f"title above the header in line {rivals[0].line + 1}. If it is a title, delete it. "
            "If not, name its column with --prompt-column"
        )
    above = cells_of(header, header.line - 1) if header.line else []
    is_title = width == 1 and header.line == 1 and re.search(r"[ =]", "".join(above))
    if _filled(above) >= width and not is_title:
        raise ValueError(
            f"line {header.line + 1} could be the header, or a row of data that happens to hold a "
            f"column's name. If it is the header, put an empty line above it. {advice}"
        )
    return header


def _could_be_below_a_title(later: _Header, first: _Header, wanted: Sequence[str]) -> bool:
    """Or else it is a row of data, one of whose cells happens to hold a column's name."""

    def reach(cells: list[str]) -> int:
        return max(at for at, cell in enumerate(cells) if cell.strip())

    def rank(cells: list[str]) -> int:
        return next(at for at, name in enumerate(wanted) if _names_one(cells, [name]))

    if reach(later.cells) > reach(first.cells) or _filled(first.cells) == 1 < _filled(later.cells):
        return True
    is_names = not any(re.search(r"\b\d|[.?!]|\w \w+ \w", cell) for cell in later.cells)
    return is_names and rank(later.cells) < rank(first.cells)


def _most_regular(readings: list[_Header], below: list[str]) -> _Header:
    def irregular(header: _Header) -> int:
        rows = csv.reader(below, delimiter=header.delimiter)
        return sum(len(row) != len(header.cells) for row in rows if row)

    best, *others = sorted(readings, key=irregular)
    if others and irregular(others[0]) == irregular(best):
        raise ValueError(
            f"its cells could be separated by {best.delimiter!r} or by {others[0].delimiter!r}. "
            "Put quotes around the column names"
        )
    return best


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _names_one(cells: list[str], wanted: Sequence[str]) -> bool:
    return not set(map(normalized, wanted)).isdisjoint(map(normalized, cells))


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
