"""A row of data, and how its columns are found."""

from collections.abc import Mapping
from typing import Any

#: A row by column name, or the reason why it could not be read.
Record = dict[str, Any] | str

DEEPEST_NESTING = 100
TOO_DEEP = f"it is nested more than {DEEPEST_NESTING} deep"


class Number(str):
    """A JSON number as it was written, so that 1.50 stays 1.50 in a prompt."""


def normalized(name: str) -> str:
    """Column names match whatever their letter case and surrounding spaces."""
    return name.strip().casefold()


def cell(row: Any, column: str) -> Any:
    """`translation.de` reaches into a nested field."""
    if not isinstance(row, Mapping):
        return None
    if column in row:
        return row[column]
    for name, value in row.items():
        if normalized(str(name)) == normalized(column):
            return value
    outer, dot, inner = column.partition(".")
    return cell(cell(row, outer), inner) if dot else None


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(DEEPEST_NESTING):
        nests = (each.values() if isinstance(each, dict) else each for each in level)
        level = [each for nest in nests for each in nest if isinstance(each, dict | list)]
        if not level:
            return False
    return True


def with_numbers(value: Any) -> Any:
    """The value as JSON had it, for where it is data and not text."""
    if isinstance(value, dict):
        return {name: with_numbers(each) for name, each in value.items()}
    if isinstance(value, list):
        return [with_numbers(each) for each in value]
    if isinstance(value, Number):
        return int(value) if value.lstrip("-").isdecimal() else float(value)
    return value
