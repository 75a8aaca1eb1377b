"""The grammar of an answer that has a format or calls a tool. Its reasoning stays free."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from hf_ahsd.frontend.schema.grammar import schema_grammar, schema_text
from hf_ahsd.server.chat.arguments import Tagged
from hf_ahsd.server.chat.formats import MARKER, Format
from hf_ahsd.server.protocol import ApiError, Function, Json

MOST_SCHEMA_BYTES = 2**16
_MOST_BYTES_OF_TOOLS = 2**18
_SPACE = {"type": "regex", "pattern": r"[ \n]{0,3}"}
_BLANKS = r"whitespace\w*\{0, 2\}"  # as xgrammar prints them
_ANY_ARGUMENTS = {"type": "object", "additionalProperties": True}
_NO_ARGUMENTS = {"type": "object", "properties": {}}


@dataclass(frozen=True)
class Demands:
    """What a request asks of the answer."""

    #: As JSON text.
    schema: str | None = None
    #: Those that may be called, and whether one has to be.
    functions: Sequence[Function] = ()
    must_call: bool = False
    calls_in_parallel: bool = True

    @property
    def need_grammar(self) -> bool:
        return bool(self.schema) or self.must_call or any(each.strict for each in self.functions)


class Markers(NamedTuple):
    """What a grammar needs of a `Dialect`."""

    format: Format
    #: The ids of the markers that are tokens.
    tokens: dict[str, int]


@dataclass(frozen=True)
class GrammarOrder:
    """All that another process needs to build an answer's grammar. No schema is checked yet."""

    demands: Demands
    #: With None, the answer is the JSON alone.
    markers: Markers | None = None
    may_reason: bool = False
    is_reasoning: bool = False
    #: That of the command line has been checked, and may be of any size.
    is_servers_schema: bool = False

    def compiled_by(self, compiler: Any) -> Any:
        demands = self.demands
        if demands.schema is not None and not self.is_servers_schema:
            checked = checked_schema(json.loads(demands.schema), "response_format")
            demands = replace(demands, schema=checked)
        if self.markers is None:
            return compiler.compile_grammar(schema_grammar(str(demands.schema)))
        tag = structural_tag(self.markers, demands, self.may_reason, self.is_reasoning)
        return compiler.compile_structural_tag(tag)


def checked_schema(schema: Json, field: str) -> str:
    if len(json.dumps(schema)) > MOST_SCHEMA_BYTES:
        raise ApiError(400, f"The schema is larger than {MOST_SCHEMA_BYTES} bytes.", field)
    try:
        return schema_text(schema, limits_size=True)
    except ValueError as error:
        raise ApiError(400, without_source(error), field) from error


def without_source(error: Exception) -> str:
    """xgrammar begins its messages with a time, and the path of its own source file."""
    return re.sub(r"\[[\d:]+\] \S+: ", "", str(error))


def structural_tag(
    dialect: Markers, demands: Demands, may_reason: bool, is_reasoning: bool
) -> Json:
    format = dialect.format
    opening, closing = format.reasoning
    parts, thoughts = [], [_text_up_to(dialect, closing), *_literal(dialect, closing)]
    thoughts += _literal(dialect, format.after_reasoning) or [_SPACE]
    if is_reasoning:
        parts += thoughts
    elif may_reason:
        parts.append(_optional(_sequence(_SPACE, *_literal(dialect, opening), *thoughts)))
    start, options = _literal(dialect, format.answer_opening), []
    if demands.schema is not None:
        options.append(_sequence(*start, _grammar(schema_grammar(demands.schema))))
    if demands.functions:
        if (
            len(json.dumps([[f.name, f.parameters] for f in demands.functions]))
            > _MOST_BYTES_OF_TOOLS
        ):
            raise ApiError(
                400, f"Tools may have {_MOST_BYTES_OF_TOOLS} bytes in all here.", "tools"
            )
        calls: Json = {
            "type": "or",
            "elements": [_call(dialect, f, demands) for f in demands.functions],
        }
        if demands.calls_in_parallel and not demands.must_call:
            calls = {"type": "plus", "content": _sequence(calls, _SPACE)}
        options.append(calls)
        if demands.schema is None and not demands.must_call:
            options.append(
                _sequence(*start, _text_up_to(dialect, format.call[0]), _optional(calls))
            )
    return {
        "type": "structural_tag",
        "format": _sequence(*parts, {"type": "or", "elements": options}),
    }


def _call(dialect: Markers, function: Function, demands: Demands) -> Json:
    schema = json.dumps(_ANY_ARGUMENTS)
    if function.strict or demands.must_call:
        schema = checked_schema(function.parameters or _NO_ARGUMENTS, "tools")
    format, (before, after) = dialect.format, dialect.format.call
    grammar = schema_grammar(schema, format.style)
    if isinstance(format.syntax, Tagged):
        # Any other space around a value would count as part of it, and could make it invalid.
        padding = json.dumps(format.syntax.padding)
        closing = re.escape(json.dumps(format.syntax.closing))
        spaced = rf"{_BLANKS} (\w+) {_BLANKS} (?={closing})"
        grammar = re.sub(spaced, lambda found: f"{padding} {found[1]} {padding} ", grammar)
    before = before.replace("NAME", function.name)
    return _sequence(*_literal(dialect, before), _grammar(grammar), *_literal(dialect, after))


def _grammar(ebnf: str) -> Json:
    return {"type": "grammar", "grammar": ebnf}


def _literal(dialect: Markers, text: str) -> list[Json]:
    """A marker that is a token has to be written as that token, or the parser would miss it."""
    return [
        {"type": "token", "token": dialect.tokens[part]}
        if at % 2 and part in dialect.tokens
        else {"type": "const_string", "value": part}
        for at, part in enumerate(MARKER.split(text))
        if part
    ]


def _text_up_to(dialect: Markers, text: str) -> Json:
    """Any text, short of the start of this one."""
    first = _literal(dialect, text.partition("NAME")[0])[0]
    if first["type"] == "token":
        return {"type": "any_tokens", "exclude_tokens": [first["token"]]}
    return {"type": "any_text", "excludes": [first["value"]]}


def _sequence(*elements: Json) -> Json:
    return {"type": "sequence", "elements": list(elements)}


def _optional(content: Json) -> Json:
    return {"type": "optional", "content": content}
