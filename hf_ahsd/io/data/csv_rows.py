"""Finds the rows of a CSV file. Where a quote may have joined several, it says so."""

import csv
import re
import sys
from collections.abc import Iterator, Sequence

from hf_ahsd.io.data.headers import (
    MOST_ROWS_ABOVE_HEADER,
    Header,
    as_records,
    choose_header,
    names_one,
)
from hf_ahsd.io.data.records import Record

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # with one column, a comma is part of the prompt


def parse_csv(text: str, wanted: Sequence[str]) -> list[Record]:
    csv.field_size_limit(min(sys.maxsize, 2**31 - 1))
    lines = text.split("\n")
    header = _find_header(lines[:MOST_ROWS_ABOVE_HEADER], wanted)
    try:
        rows = list(_quoted_rows(lines, header))
    except csv.Error as error:
        # Most programs write tab-separated text without any quoting.
        rows = [(at + 1, line.split("\t")) for at, line in enumerate(lines) if at > header.line]
        is_regular = all(len(row) == len(header.cells) for _, row in rows if any(row))
        if header.delimiter != "\t" or not is_regular:
            raise ValueError(str(error)) from error
    return as_records(header, rows)


def _find_header(lines: list[str], wanted: Sequence[str]) -> Header:
    headers = [each for at, line in enumerate(lines) if (each := _as_header(at, line, wanted))]

    def cells_of(header: Header, line: int) -> list[str]:
        # A title's comma has a space after it, where the header's has none.
        spaced = f"{header.delimiter} "
        is_prose = spaced in lines[line] and spaced not in lines[header.line]
        is_prose &= lines[line].count(spaced) == lines[line].count(header.delimiter)
        return [lines[line]] if is_prose else _split(lines[line], header.delimiter)

    first = next((line for line in lines if line.strip()), "")
    columns = max((_split(first, each) for each in _DELIMITERS), key=len)
    return choose_header(headers, cells_of, columns, wanted)


def _as_header(number: int, line: str, wanted: Sequence[str]) -> Header | None:
    """Only what stands beside a known name is sniffed, since other names may hold any character."""
    if names_one(cells := _split(line, _NO_DELIMITER), wanted):
        return Header(number, cells, _NO_DELIMITER)
    names = "|".join(re.escape(name.strip()) for name in wanted)
    pattern = rf'(?:^|[{_DELIMITERS}]) *"?(?:{names})"? *(?:[{_DELIMITERS}] ?|$)'
    stretches = re.findall(pattern, line, re.IGNORECASE)
    dialects = [csv.Sniffer().sniff(stretch.replace('"', ""), _DELIMITERS) for stretch in stretches]
    fitting = [each for each in dialects if names_one(_split(line, each.delimiter), wanted)]
    unspaced = [each for each in fitting if not each.skipinitialspace]
    delimiters = sorted({each.delimiter for each in unspaced or fitting})
    if len(delimiters) > 1:
        raise ValueError(
            f"its cells could be separated by {delimiters[0]!r} or by {delimiters[1]!r}. "
            "Put quotes around the column names"
        )
    return Header(number, _split(line, delimiters[0]), delimiters[0]) if delimiters else None


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _quoted_rows(lines: list[str], header: Header) -> Iterator[tuple[int, list[str]]]:
    """Each row below the header, with the number of its first line."""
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
            yield start + 1, row
    except csv.Error as error:
        raise csv.Error(f"line {end + 1} has a stray or unclosed quote ({error})") from error
    # A program that quotes a text over several lines also quotes every text with a quote in it.
    if joined and has_bare_quote and len(header.cells) == 1:
        raise ValueError(
            f"lines {joined[0]} to {joined[1]} could be one quoted prompt, or several with quotes "
            "in their text. Save one prompt a line as .txt, or save the rows as JSON Lines"
        )


def _check_for_swallowed_rows(
    row: list[str], lines: list[str], first: int, header: Header, spaced: bool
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
