"""Finds the sheet with the prompts in a workbook, and reads its cells as text."""

import datetime
import io
import itertools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import openpyxl
from openpyxl.utils.escape import unescape
from python_calamine import CalamineWorkbook, SheetVisibleEnum

from hf_ahsd.io.data.headers import (
    MOST_ROWS_ABOVE_HEADER,
    Header,
    as_records,
    choose_header,
    names_one,
)
from hf_ahsd.io.data.records import Record, SheetError

#: From its first row that is not empty.
Sheet = list[list[str]]

_BLANK: list[str] = []  # one for all, since a sheet may have a million


def parse_workbook(raw: bytes, kind: str, wanted: Sequence[str], name: str | None) -> list[Record]:
    """Reads a sheet. Without a `name`, it takes the visible one that has the prompts' column."""
    read = _excel_sheets if kind in (".xlsx", ".xlsm") else _other_sheets
    try:
        sheets = {title: _from_first_row(rows) for title, rows in read(io.BytesIO(raw), name)}
    except Exception as error:  # from the archive to the XML, each layer has types of its own
        raise ValueError(f"it is no readable workbook ({error})") from error
    filled = {title: sheet for title, sheet in sheets.items() if sheet}
    if not filled:
        raise ValueError(f"it has no {'visible sheet' if name is None else repr(name)} with cells")
    fitting = [title for title, sheet in filled.items() if _headers(sheet[:-1], wanted)]
    if len(titles := fitting or list(filled)) > 1:
        raise ValueError(f"name the sheet with the prompts with --split. It could be {titles}")
    rows = filled[titles[0]]
    header = choose_header(_headers(rows, wanted), lambda _, line: rows[line], rows[0], wanted)
    # Notes may stand beside the table, under no name.
    unnamed = [""] * (max(map(len, rows)) - len(header.cells))
    if kind == ".xls" and len(header.cells) == 1:  # where a failed formula is read as empty
        rows = [[text or SheetError("nothing, or an error such as #N/A")] for [text] in rows]
    below = itertools.islice(enumerate(rows, 1), header.line + 1, None)
    return as_records(header._replace(cells=header.cells + unnamed), below)


def _excel_sheets(file: io.BytesIO, name: str | None) -> Iterator[tuple[str, Sheet]]:
    """Calamine would allocate every cell up to the farthest one, and it hides errors."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about styles and extensions, which are not read
        for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
            if sheet.title == name or (name is None and sheet.sheet_state == "visible"):
                sheet.reset_dimensions()  # or every row is padded to the widest
                rows = sheet.iter_rows()
                yield sheet.title, [list(map(_excel_text, row)) if row else _BLANK for row in rows]


def _other_sheets(file: io.BytesIO, name: str | None) -> Iterator[tuple[str, Sheet]]:
    book = CalamineWorkbook.from_filelike(file)
    for sheet in book.sheets_metadata:
        if sheet.name == name or (name is None and sheet.visible == SheetVisibleEnum.Visible):
            rows = book.get_sheet_by_name(sheet.name).to_python()
            yield sheet.name, [list(map(_as_text, row)) for row in rows]


def _from_first_row(rows: Iterable[list[str]]) -> Sheet:
    return list(itertools.dropwhile(lambda row: not any(row), rows))


def _headers(sheet: Sheet, wanted: Sequence[str]) -> list[Header]:
    top = sheet[:MOST_ROWS_ABOVE_HEADER]
    return [Header(at, row) for at, row in enumerate(top) if names_one(row, wanted)]


def _excel_text(cell: Any) -> str:
    if cell.value is None:
        return ""
    return SheetError(cell.value) if cell.data_type == "e" else unescape(_as_text(cell.value))


def _as_text(value: Any) -> str:
    """A value as a cell with no format of its own shows it."""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return f"{value:.15g}"
    is_day = isinstance(value, datetime.datetime) and value.time() == datetime.time()
    return str(value.date() if is_day else value)
