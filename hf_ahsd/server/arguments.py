"""Turns a tool call's arguments into JSON while they are being written.

Each syntax reads the text so far, and gives the start of the JSON that no later text can change.
"""

import codecs
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple


class Reading(NamedTuple):
    json: str
    #: Where the arguments end in the text, if they have.
    end: int | None = None


#: It gets the text, the schemas of the function's parameters, and whether the call has been closed.
Syntax = Callable[[str, dict[str, Any], bool], Reading]

_JSON_PARTS = re.compile(r'"(?:\\.|[^"\\])*(?:"|\\?\Z)|[{}]', re.DOTALL)
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_NOT_STRINGS = r"(?P<key>[\w.$-]+)\s*[:=]|(?P<word>[\w.+-]+)(?=\s*[,\]})])|(?P<mark>[][{}(),:])"
_ESCAPE = re.compile(r"""\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|[\\'"bfnrt])""")
_UNFINISHED_ESCAPE = re.compile(r"(?<!\\)((?:\\\\)*)\\(?:[xuU][0-9a-fA-F]{0,7})?\Z")


def _read_json(text: str, *_: Any) -> Reading:
    depth = 0
    for part in _JSON_PARTS.finditer(text):
        depth += (part[0] == "{") - (part[0] == "}")
        if depth == 0:
            return Reading(text[: part.end()], part.end())
    return Reading(text)


@dataclass(frozen=True)
class _Literal:
    """JSON with other quotes, bare keys, and perhaps Python's brackets and constants."""

    #: Its group "text" is the string's content, and "end" is there once it is closed.
    string: str
    #: Takes that content, and whether it is whole.
    unescape: Callable[[str, bool], str]

    def __call__(self, text: str, *_: Any) -> Reading:
        lexeme = re.compile(rf"\s*(?:{self.string}|{_NOT_STRINGS})", re.DOTALL)
        closers: list[str] = []
        out, at, comma = "", 0, ""
        while found := lexeme.match(text, at):
            at, mark = found.end(), found["mark"]
            if mark == ",":  # it waits, since JSON has none before a closing bracket
                comma = ", "
                continue
            if mark in ("]", "}", ")"):
                out += closers.pop()
            elif mark in ("[", "{", "("):
                is_object = mark == "{" or not closers
                out += comma + ("{" if is_object else "[")
                closers.append("}" if is_object else "]")
            else:
                out += comma + self._value(found)
            comma = ""
            if not closers:
                return Reading(out, at)
        return Reading(out)

    def _value(self, found: re.Match[str]) -> str:
        if found["text"] is not None:
            is_whole = found["end"] is not None
            return _quoted(self.unescape(found["text"], is_whole), is_whole)
        if found["word"]:
            return _as_json(found["word"]) or _quoted(found["word"])
        return f"{_quoted(found['key'])}: " if found["key"] else ": "


@dataclass(frozen=True)
class _Tagged:
    """Each value stands bare between tags, so only the schema tells 7 from "7"."""

    #: A pattern up to the value, with the group "key".
    opening: str
    closing: str
    #: What may stand on both sides of a value, and is no part of it.
    padding: str = ""

    def __call__(self, text: str, parameters: dict[str, Any], is_closed: bool) -> Reading:
        pad, closing = f"(?:{self.padding})?", re.escape(self.closing)
        pair = re.compile(
            rf"{self.opening}{pad}(?P<value>.*?)(?:(?P<end>{pad}{closing})|\Z)", re.DOTALL
        )
        fields = []
        for found in pair.finditer(text):
            value, schema = found["value"], parameters.get(key := found["key"])
            if found["end"] is not None or is_closed:
                fields.append(f"{_quoted(key)}: {_typed(value, schema)}")
            elif _types(schema) - {"null"} == {"string"} and not _is_formal(schema):
                value = _without_start_of(_without_start_of(value, self.closing), self.padding)
                if not any(word.startswith(value.strip()) for word in ("null", "None")):
                    fields.append(f"{_quoted(key)}: {_quoted(value, is_whole=False)}")
        return Reading("{" + ", ".join(fields) + "}" * is_closed, len(text) if is_closed else None)


def _options(schema: Any) -> list[dict[str, Any]]:
    if not isinstance(schema, dict):
        return []
    others = schema.get("anyOf", schema.get("oneOf"))
    return [
        schema,
        *(o for each in (others if type(others) is list else ()) for o in _options(each)),
    ]


def _types(schema: Any) -> set[str]:
    types = set()
    for option in _options(schema):
        named, values = option.get("type", []), option.get("enum")
        types |= set(map(str, named if isinstance(named, list) else [named]))
        if isinstance(values, list) and all(isinstance(each, str) for each in values):
            types.add("string")
    return types


def _is_formal(schema: Any) -> bool:
    """Whether it is no free text, so that white space around it means nothing."""
    return any(name in each for each in _options(schema) for name in ("enum", "const", "format"))


def _typed(value: str, schema: Any) -> str:
    parsed, types = _as_json(value.strip()), _types(schema)
    is_text = types - {"null"} == {"string"} and not (parsed == "null" and "null" in types)
    if is_text or parsed is None:
        return _quoted(value.strip() if _is_formal(schema) else value)
    return parsed


def _as_json(word: str) -> str | None:
    try:
        return json.dumps(json.loads(_CONSTANTS.get(word, word)), allow_nan=False)
    except (ValueError, RecursionError):
        return None


def _quoted(text: str, is_whole: bool = True) -> str:
    """Half of a surrogate pair stays an escape, which the other half completes."""
    quoted = json.dumps(text, ensure_ascii=False).encode(errors="backslashreplace").decode()
    return quoted if is_whole else quoted[:-1]


def _without_start_of(text: str, marker: str) -> str:
    lengths = (n for n in range(len(marker), 0, -1) if text.endswith(marker[:n]))
    return text[: len(text) - next(lengths, 0)]


def _unescape_gemma(text: str, is_whole: bool) -> str:
    return text if is_whole else _without_start_of(text, '<|"|>')


def _unescape_python(text: str, is_whole: bool) -> str:
    text = text if is_whole else _UNFINISHED_ESCAPE.sub(r"\1", text)
    return _ESCAPE.sub(lambda found: codecs.decode(found[0], "unicode_escape"), text)


JSON: Syntax = _read_json
GEMMA = _Literal(r'<\|"\|>(?P<text>.*?)(?:(?P<end><\|"\|>)|\Z)', _unescape_gemma)
PYTHON = _Literal(
    r"""(?P<quote>['"])(?P<text>(?:\\.|\\\Z|(?!(?P=quote))[^\\])*)(?P<end>(?P=quote))?""",
    _unescape_python,
)
QWEN = _Tagged(r"<parameter=(?P<key>[^>\n]+)>", "</parameter>", padding="\n")
GLM = _Tagged(r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>", "</arg_value>")
