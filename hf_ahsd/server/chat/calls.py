"""Reads the tool calls in the text between a format's opening and closing markers."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from hf_ahsd.server.chat.argument_types import Parameters
from hf_ahsd.server.chat.arguments import JSON, Reading, as_json
from hf_ahsd.server.chat.formats import MARKER, Format
from hf_ahsd.server.protocol import Function

_BETWEEN_CALLS = re.compile(r"(?:[\s\][},;]|\x60{3}(?:json)?)*")
#: After a call this means that a bracket has closed it too early.
_MORE_ARGUMENTS = re.compile(r"""[\s}\]]*,\s*(?:["'<]|[\w.-]+\s*[:=])|["']""")
_CALL_KEYS = {"name", "arguments", "parameters", "id", "type"}


class Call(NamedTuple):
    name: str
    #: As JSON. None if a value has a type that the function does not allow.
    arguments: str | None
    #: What the model wrote.
    text: str


class Calls(NamedTuple):
    whole: list[Call]
    #: The text after those, and the call that it begins, with its JSON as far as it goes.
    rest: str
    begun: Call | None = None


class CallReader:
    def __init__(self, format: Format, functions: Sequence[Function]) -> None:
        self._schemas = {each.name: Parameters(each.parameters) for each in functions}
        self._has_bare_values = format.has_bare_values
        self._heads = [
            (re.compile(MARKER.sub(lambda found: re.escape(found[1]), head)), syntax)
            for head, syntax in format.heads
        ]

    def read_cut_off(self, text: str) -> Calls:
        """The whole calls, and the one that was being written as far as it got."""
        whole, rest, begun = self.read(text, is_closed=False)
        if begun is not None:
            return Calls([*whole, begun], "")
        if self._has_bare_values and whole and whole[-1].arguments:  # more tags might have come
            whole[-1] = whole[-1]._replace(arguments=whole[-1].arguments.removesuffix("}"))
        return Calls(whole, rest)

    def read(self, text: str, is_closed: bool) -> Calls:
        """`is_closed` says that the marker after the text is surely the end of the calls."""
        calls: list[Call] = []
        at, is_guess = 0, False
        while (start := _skip_separators(text, at)) < len(text):
            name, reading = self._read_one(text, start, is_closed)
            if name is None or reading.end is None or _MORE_ARGUMENTS.match(text, reading.end):
                begun = self._begun(name, reading.value, text[start:])
                if is_guess or not calls:
                    return Calls([], text, None if calls else begun)
                return Calls(calls, text[at:].lstrip(",; "), begun)
            typed = self._schemas[name].typed(reading.value)
            arguments = None if typed is None else as_json(typed)
            calls.append(Call(name, arguments, text[start : reading.end]))
            at, is_guess = reading.end, is_guess or reading.is_guess
        return Calls(calls, "" if calls else text)

    def begins_a_call(self, text: str) -> bool:
        return self._read_one(text, _skip_separators(text, 0), False)[0] is not None

    def _read_one(self, text: str, start: int, is_closed: bool) -> tuple[str | None, Reading]:
        """The name of a function that was offered, if one stands here, and its arguments."""
        for head, syntax in self._heads:
            if (found := head.match(text, start)) and found["name"] in self._schemas:
                names = self._schemas[found["name"]].names
                return found["name"], syntax.read(text, found.end(), names, is_closed)
        if text.startswith("{", start):
            reading = _read_json_call(text, start)
            call = reading.value
            if call.keys() <= {"function", "id", "type"} and type(call.get("function")) is dict:
                call = call["function"]
            if isinstance(name := call.get("name"), str) and name in self._schemas:
                given = [call[key] for key in ("arguments", "parameters") if call.get(key)]
                is_whole = call.keys() <= _CALL_KEYS and len(given) < 2
                return name, Reading(_unquoted(*given[:1]), reading.end if is_whole else None)
        return None, Reading({})

    def _begun(self, name: str | None, arguments: Any, text: str) -> Call | None:
        if name is None:
            return None
        parameters = self._schemas[name]
        typed = parameters.typed(arguments)
        if typed is None and isinstance(arguments, dict):  # its last value may be only begun
            typed = parameters.typed(dict(list(arguments.items())[:-1]))
        return Call(name, as_json(typed or {}).rstrip('"]}'), text)


def _skip_separators(text: str, at: int) -> int:
    return found.end() if (found := _BETWEEN_CALLS.match(text, at)) else at


def _read_json_call(text: str, start: int) -> Reading:
    """A call that is one JSON object, as any family may write it, perhaps with no last brace."""
    reading = JSON.read(text, start)
    if reading.end is None and text.rstrip().endswith("}"):
        if (mended := JSON.read(text + "}", start)).end is not None:
            return mended._replace(end=len(text))
    return reading


def _unquoted(arguments: Any = "{}") -> object:
    """Some models write the arguments in a string, as OpenAI's API does."""
    if not isinstance(arguments, str):
        return arguments
    reading = JSON.read(arguments)
    return reading.value if reading.end == len(arguments.rstrip()) else arguments
