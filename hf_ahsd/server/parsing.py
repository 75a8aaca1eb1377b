"""Sorts an answer's tokens into reasoning, content and tool calls, as they come."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from transformers.utils.chat_parsing import ResponseParser

from hf_ahsd.server.arguments import Syntax
from hf_ahsd.server.formats import MARKER, Format, spelled
from hf_ahsd.server.protocol import Function
from hf_ahsd.support.text_stream import TextStream, token_texts
from hf_ahsd.support.tokens import added_tokens

_FIRST_STAND_IN = 0xFDD0  # Unicode keeps 32 characters from here on for a program's own use
_STAND_INS = re.compile("[\ufdd0-\ufdef]")
_PROMPT_TAIL = 12  # tokens, enough for an empty reasoning block


class Delta(NamedTuple):
    #: A "call" has the function's name as its text, and its "arguments" follow.
    kind: Literal["reasoning", "content", "call", "arguments"]
    text: str


class Dialect:
    """A format as one tokenizer writes it.

    A marker that is a token is parsed as a character of its own. So it cannot be mistaken for the
    same letters in ordinary tokens, as when the model quotes it.
    """

    def __init__(self, format: Format, tokenizer: Any) -> None:
        self.format, self.tokenizer = format, tokenizer
        added = added_tokens(tokenizer)
        #: The ids of those markers.
        self.tokens = {marker: added[marker] for marker in format.markers if marker in added}
        self._stand_ins = {
            marker: chr(_FIRST_STAND_IN + at) for at, marker in enumerate(self.tokens)
        }
        self.by_token = {self.tokens[marker]: each for marker, each in self._stand_ins.items()}
        special = {t.content for t in tokenizer.added_tokens_decoder.values() if t.special}
        self.as_markup = str.maketrans({each: marker for marker, each in self._stand_ins.items()})
        self.as_text = str.maketrans(
            {c: "" if m in special else m for m, c in self._stand_ins.items()}
        )
        self.heads = [
            (re.compile(MARKER.sub(lambda found: re.escape(found[1]), head)), syntax)
            for head, syntax in format.heads
        ]

    def written(self, text: str) -> str:
        return MARKER.sub(lambda found: self._stand_ins.get(found[1], found[1]), text)

    def response_template(self, reads_calls: bool) -> dict[str, Any]:
        def pattern(text: str) -> str:
            return MARKER.sub(lambda found: re.escape(self.written(found[0])), text)

        format = self.format
        opening, closing = map(self.written, format.reasoning)
        fields: dict[str, Any] = {
            "reasoning": {
                "open_pattern": pattern(format.reasoning_follows) + re.escape(opening),
                "close": closing,
            },
            "content": {"close_pattern": pattern(format.framing)},
        }
        if reads_calls:
            fields["calls"] = {
                "open_pattern": pattern(format.opening),
                "close_pattern": pattern(format.closing),
            }
        return {"start_anchor": "\0", "fields": fields}

    def reasoning_state(self, prompt: Sequence[int]) -> Literal["open", "closed"] | None:
        """A template may begin the reasoning for the model, or write an empty one."""
        tail = "".join(
            token_texts(self.tokenizer, prompt[-_PROMPT_TAIL:], skips_special=False)
        ).rstrip()
        opening, closing = (spelled(each).rstrip() for each in self.format.reasoning)
        if tail.endswith(opening):
            return "open"
        return "closed" if tail.endswith(closing) else None


class AnswerParser:
    """The deltas add up to the same message however the text is cut into tokens."""

    def __init__(self, dialect: Dialect, functions: Sequence[Function], is_reasoning: bool) -> None:
        self.reasoning_tokens = 0
        self._dialect, self._functions = dialect, {each.name: each for each in functions}
        self._stream = TextStream(dialect.tokenizer)
        prefix = dialect.written(dialect.format.reasoning[0]) if is_reasoning else ""
        self._regions = ResponseParser(dialect.response_template(bool(functions)), prefix)
        self._unsorted_tokens = 0
        self._calls: _CallReader | None = None
        #: White space is dropped around reasoning and after calls, so it waits for what follows.
        self._space, self._skips_space = "", is_reasoning

    def add(self, token: int) -> list[Delta]:
        self._unsorted_tokens += 1
        if (marker := self._dialect.by_token.get(token)) is None:
            return self._sort(_STAND_INS.sub("\ufffd", self._stream.add(token)))
        return self._sort(self._stream.flush() + marker)

    def finish(self, is_cut_off: bool) -> list[Delta]:
        deltas = self._sort(self._stream.flush())
        return deltas + [
            d for event in self._regions.finalize()[1] for d in self._on(event, is_cut_off)
        ]

    def _sort(self, text: str) -> list[Delta]:
        return [delta for event in self._regions.feed(text) for delta in self._on(event)]

    def _on(self, event: dict[str, Any], is_cut_off: bool = False) -> Iterator[Delta]:
        field, kind = event["field"], event["type"]
        self.reasoning_tokens += self._unsorted_tokens * (field == "reasoning")
        self._unsorted_tokens = 0
        if kind == "region_chunk" and field != "calls":
            yield from self._text(field, event["text"].translate(self._dialect.as_text))
        elif field == "reasoning":
            self._space, self._skips_space = "", True
        elif kind == "region_open" and field == "calls":
            self._calls = _CallReader(self._dialect, self._functions)
        elif field == "calls" and self._calls is not None:
            is_end = kind == "region_close"
            text = event.get("text", "").translate(self._dialect.as_markup)
            yield from self._calls.read(text, is_closed=is_end and not is_cut_off)
            if is_end and not self._calls.count:
                yield from self._text("content", self._calls.text)
            self._skips_space |= is_end and bool(self._calls.count)

    def _text(self, field: Literal["reasoning", "content"], text: str) -> Iterator[Delta]:
        text = text.lstrip() if self._skips_space else text
        self._skips_space &= not text
        if field == "reasoning":
            text = self._space + text
            text, self._space = text.rstrip(), text[len(text.rstrip()) :]
        if text:
            yield Delta(field, text)


class _CallReader:
    """For the text between the markers of one call, or of a list of calls."""

    def __init__(self, dialect: Dialect, functions: dict[str, Function]) -> None:
        self.text, self.count = "", 0
        self._heads, self._functions = dialect.heads, functions
        #: Where the unread text or the current arguments start, and how much of their JSON is out.
        self._start = self._sent = 0
        self._current: tuple[Function, Syntax] | None = None

    def read(self, text: str, is_closed: bool) -> Iterator[Delta]:
        self.text += text
        while True:
            if self._current is None:
                self._current = self._next_call(is_closed)
                if self._current is None:
                    break
                yield Delta("call", self._current[0].name)
            function, syntax = self._current
            parameters = (function.parameters or {}).get("properties")
            parameters = parameters if isinstance(parameters, dict) else {}
            so_far, end = syntax(self.text[self._start :], parameters, is_closed)
            if so_far[self._sent :]:
                yield Delta("arguments", so_far[self._sent :])
            self._sent = max(self._sent, len(so_far))
            if end is None:
                break
            self._start, self._sent, self._current = self._start + end, 0, None
        if is_closed and not self.count:
            yield from self._in_another_order()

    def _next_call(self, is_closed: bool) -> tuple[Function, Syntax] | None:
        text = self.text + " " * is_closed  # a name may be all that there is
        heads = ((head.search(text, self._start), syntax) for head, syntax in self._heads)
        found = [(match, syntax) for match, syntax in heads if match]
        if not found:
            return None
        match, syntax = min(found, key=lambda each: each[0].end())
        if (name := match["name"]) not in self._functions and not self.count:
            return None
        self._start, self.count = match.end(), self.count + 1
        return self._functions.get(name) or Function.model_construct(name=name), syntax

    def _in_another_order(self) -> Iterator[Delta]:
        """JSON with its name last, with no arguments, or with those in a string."""
        try:
            value = json.loads(self.text)
        except (ValueError, RecursionError):
            return
        for call in value if isinstance(value, list) else [value]:
            if isinstance(call, dict) and str(call.get("name")) in self._functions:
                given = call.get("arguments", call.get("parameters")) or {}
                self.count += 1
                yield Delta("call", call["name"])
                yield Delta("arguments", given if isinstance(given, str) else json.dumps(given))
