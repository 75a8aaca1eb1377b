"""Finds the header of a CSV file or a sheet. Where in doubt, it names the doubt."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from hf_ahsd.io.data.records import DamagedRow, Record, normalized

MOST_ROWS_ABOVE_HEADER = 20
_OTHER_USUAL_NAMES = (
    *("id", "index", "label", "category", "class", "intent", "type", "title", "context"),
    *("answer", "reference", "response", "output", "target", "system"),
)


class Header(NamedTuple):
    #: Counted from 0.
    line: int
    cells: list[str]
    delimiter: str = ""


def as_records(header: Header, rows: Iterable[tuple[int, list[str]]]) -> list[Record]:
    """`rows` come with the numbers of their lines."""
    names = Counter(normalized(name) for name in header.cells if name.strip())
    if repeated := [name for name, count in names.items() if count > 1]:
        raise ValueError(f"the column {repeated[0]!r} appears twice")
    records: list[Record] = []
    for line, row in rows:
        if not any(cell.strip() for cell in row):
            continue
        record = dict.fromkeys(header.cells, "") | dict(zip(header.cells, row, strict=False))
        if any("\0" in cell for cell in row):
            record = DamagedRow(record, f"line {line} has a NUL byte")
        elif any(cell.strip() for cell in row[len(header.cells) :]):
            advice = f"put quotes around text that contains {header.delimiter!r}"
            record = DamagedRow(record, f"line {line} has more cells than the header; {advice}")
        records.append(record)
    return records


def choose_header(
    headers: list[Header],
    cells_of: Callable[[Header, int], list[str]],
    columns: list[str],
    wanted: Sequence[str],
) -> Header:
    """`columns` are those of the first row, and `cells_of` splits a line as a header is split."""
    advice = (
        f"Its first row has {[each[:60] for each in columns]}. "
        "Add a header row, or name the column with --prompt-column"
    )
    if not headers:
        raise ValueError(f"it has no column named {' or '.join(map(repr, wanted))}. {advice}")
    header, *later = headers
    width = _filled(header.cells)
    if rivals := [each for each in later if _could_be_below_a_title(each, headers, wanted)]:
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


def _could_be_below_a_title(later: Header, headers: list[Header], wanted: Sequence[str]) -> bool:
    """Or else it is a row of data, one of whose cells happens to hold a column's name."""
    first = headers[0]

    def reach(cells: list[str]) -> int:
        return max(at for at, cell in enumerate(cells) if cell.strip())

    def rank(cells: list[str]) -> int:
        return next(at for at, name in enumerate(wanted) if names_one(cells, [name]))

    def usual_names(cells: list[str]) -> int:
        return sum(names_one([cell], [*wanted, *_OTHER_USUAL_NAMES]) for cell in cells)

    if reach(later.cells) > reach(first.cells) or _filled(first.cells) == 1 < _filled(later.cells):
        return True
    is_names = not any(re.search(r"\b\d|[.?!]|\w \w+ \w", cell) for cell in later.cells)
    if not is_names or rank(later.cells) >= rank(first.cells):
        return False
    if usual_names(later.cells) != usual_names(first.cells):
        return usual_names(later.cells) > usual_names(first.cells)
    # A label recurs, and is seldom written in the style of the text beside it.
    recurs = sum(rank(each.cells) == rank(later.cells) for each in headers) > 1
    styles = {(cell[0].isupper(), " " in cell) for cell in map(str.strip, later.cells) if cell}
    return len(styles) == 1 and not recurs


def names_one(cells: list[str], wanted: Sequence[str]) -> bool:
    return not set(map(normalized, wanted)).isdisjoint(map(normalized, cells))


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
