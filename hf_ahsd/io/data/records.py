"""A row of data: how its columns are found, and how a cell becomes a prompt or a chat."""

from collections.abc import Mapping
from typing import Any

from hf_ahsd.support.aliases import Json

#: A row by column name, or the reason why it could not be read.
Record = dict[str, Any] | str

DEEPEST_NESTING = 100
TOO_DEEP = f"it is nested more than {DEEPEST_NESTING} deep"
Chat = list[dict[str, Any]]
CONVERSATION_COLUMNS = ("messages", "turns")

#: Each role that chat templates know, by the names that data sets give it.
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("tool", "function", "ipython"), "tool"),
}
_NO_PROMPT = "the prompt is neither text nor a list of messages with role and content"


class Number(str):
    """A JSON number as it was written, so that 1.50 stays 1.50 in a prompt."""


class SheetError(str):
    """What a spreadsheet shows for a formula that failed, such as #N/A."""


class DamagedRow(dict[str, Any]):
    """A row that cannot be run, though its cells still tell which row it is."""

    def __init__(self, cells: Mapping[str, Any], cause: str) -> None:
        super().__init__(cells)
        self.cause = cause


def normalized(name: str) -> str:
    """Column names match whatever their letter case and surrounding spaces."""
    return name.strip().casefold()


def cell(row: Any, column: str) -> object:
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


def is_chat(value: object) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return all(
        isinstance(each, dict) and "role" in each and ("content" in each or "tool_calls" in each)
        for each in value
    )


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(DEEPEST_NESTING):
        nests = (each.values() if isinstance(each, dict) else each for each in level)
        level = [each for nest in nests for each in nest if isinstance(each, dict | list)]
        if not level:
            return False
    return True


def with_numbers(value: object) -> Any:
    """The value as JSON had it, for where it is data and not text."""
    if isinstance(value, dict):
        return {name: with_numbers(each) for name, each in value.items()}
    if isinstance(value, list):
        return [with_numbers(each) for each in value]
    if isinstance(value, Number):
        return int(value) if value.lstrip("-").isdecimal() else float(value)
    return value


def as_prompt(value: object) -> str | Chat:
    """Raises ValueError with the reason why a row cannot be run."""
    if value is None or value == [] or (isinstance(value, str) and not value.strip()):
        raise ValueError("the prompt is empty")
    if isinstance(value, list):
        return [as_message(each) for each in value]
    if isinstance(value, dict | bytes):
        raise ValueError(_NO_PROMPT)
    return str(value)


def as_message(value: object) -> Json:
    if not isinstance(value, dict) or not isinstance(value.get("role"), str):
        raise ValueError(_NO_PROMPT)
    if (role := _ROLES.get(normalized(value["role"]))) is None:
        raise ValueError(
            f"the role {value['role'][:40]!r} is none of system, user, assistant and tool"
        )
    about_tools = ("tool_call_id", "name") if role == "tool" else ("tool_calls",)
    extras = {name: with_numbers(value[name]) for name in about_tools if value.get(name)}
    calls = extras.get("tool_calls", [])
    if not (isinstance(calls, list) and all(isinstance(each, dict) for each in calls)):
        raise ValueError("tool_calls is not a list of calls")
    content = value.get("content")
    if content is None and "tool_calls" in extras:
        content = ""
    if isinstance(content, list):
        content = "".join(map(_text_of, content))
    if not isinstance(content, str):
        raise ValueError(_NO_PROMPT)
    return {"role": role, "content": str(content), **extras}


def _text_of(part: Any) -> str:
    if not isinstance(part, dict):
        raise ValueError(_NO_PROMPT)
    if not isinstance(part.get("text"), str):
        raise ValueError(f"a message has a part of type {part.get('type')!r}: only text is read")
    return str(part["text"])
