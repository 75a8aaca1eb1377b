"""Sorts an answer's tokens into reasoning, content and tool calls, as they come."""

import re
from collections import deque
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

import regex

from hf_ahsd.server.chat.calls import CallReader, Calls
from hf_ahsd.server.chat.formats import MARKER, Format, spelled
from hf_ahsd.server.protocol import Function
from hf_ahsd.support.text_stream import TextStream, token_texts
from hf_ahsd.support.tokens import added_tokens

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_FIRST_STAND_IN = 0xFDD0  # Unicode keeps 32 characters from here on for a program's own use
_STAND_INS = re.compile("[\ufdd0-\ufdef]")
_PROMPT_TAIL = 12  # tokens, enough for an empty reasoning block
_LONGEST_HEAD = 256  # characters, up to the end of a function's name

Match: TypeAlias = regex.Match


class Delta(NamedTuple):
    #: A "call" has the function's name as its text, and its "arguments" follow.
    kind: Literal["reasoning", "content", "call", "arguments"]
    text: str


class Dialect:
    """A format as one tokenizer writes it.

    A marker that is a token is parsed as a character of its own. So it cannot be mistaken for the
    same letters in ordinary tokens, as when the model quotes it.
    """

    def __init__(self, format: Format, tokenizer: "PreTrainedTokenizerBase") -> None:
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
        opening, closing = (re.escape(self._written(each)) for each in format.reasoning)
        self.reasoning_opening = regex.compile(self._pattern(format.reasoning_follows) + opening)
        self.reasoning_closing = regex.compile(closing)
        self.framing = regex.compile(self._pattern(format.framing))
        self.call_opening = regex.compile(self._pattern(format.opening))
        self.call_closing = regex.compile(self._pattern(format.closing))

    def _written(self, text: str) -> str:
        return MARKER.sub(lambda found: self._stand_ins.get(found[1], found[1]), text)

    def _pattern(self, text: str) -> str:
        return MARKER.sub(lambda found: re.escape(self._written(found[0])), text)

    def reasoning_state(self, prompt: Sequence[int]) -> Literal["open", "closed"] | None:
        """A template may begin the reasoning for the model, or write an empty one."""
        tail = "".join(
            token_texts(self.tokenizer, prompt[-_PROMPT_TAIL:], skips_special=False)
        ).rstrip()
        opening, closing = (spelled(each).rstrip() for each in self.format.reasoning)
        if tail.endswith(opening):
            return "open"
        return "closed" if tail.endswith(closing) else None


class _Region(NamedTuple):
    """The text of one call, or of a list of calls, if it ends at some closing marker."""

    calls: Calls
    #: Where the text goes on after that marker.
    end: int


class AnswerParser:
    """The deltas add up to the same message however the text is cut into tokens.

    A call is held until it can be read whole, since a stream cannot take a broken one back.
    """

    def __init__(self, dialect: Dialect, functions: Sequence[Function], is_reasoning: bool) -> None:
        self.reasoning_tokens = 0
        self._dialect, self._stream = dialect, TextStream(dialect.tokenizer)
        self._reader = CallReader(dialect.format, functions) if functions else None
        #: All of the answer, and how much of it has been sorted.
        self._text, self._sorted = "", 0
        #: Where each token that has not been sorted begins.
        self._token_starts: deque[int] = deque()
        self._is_reasoning = is_reasoning
        #: The opening of calls that are held, and where to look for a closing not yet tried.
        self._opening: Match | None = None
        self._untried = 0
        #: White space is dropped around reasoning and after calls, so it waits for what follows.
        self._space, self._skips_space = "", is_reasoning

    def add(self, token: int) -> list[Delta]:
        self._token_starts.append(len(self._text))
        if (marker := self._dialect.by_token.get(token)) is None:
            self._text += _STAND_INS.sub("\ufffd", self._stream.add(token))
        else:
            self._text += self._stream.flush() + marker
        return list(self._sort(is_final=False))

    def finish(self, is_cut_off: bool) -> list[Delta]:
        self._text += self._stream.flush()
        return list(self._sort(is_final=True, is_cut_off=is_cut_off))

    def _sort(self, is_final: bool, is_cut_off: bool = False) -> Iterator[Delta]:
        while self._sorted < len(self._text):
            if self._opening is not None:
                region = (
                    self._last_region(self._opening, is_cut_off)
                    if is_final
                    else self._sure_region()
                )
                if region is None:
                    return
                yield from self._calls(self._opening, region)
                continue
            start, found = self._next_marker(is_final, is_cut_off)
            yield from self._words(
                self._text[self._sorted : start].translate(self._dialect.as_text)
            )
            self._advance(start)
            if found is None:
                return
            self._pass(found)

    def _next_marker(self, is_final: bool, is_cut_off: bool) -> tuple[int, Match | None]:
        """Where the plain text ends, and the marker there unless later text could change it."""
        dialect, text = self._dialect, self._text
        patterns = [dialect.reasoning_opening, dialect.framing]
        if self._is_reasoning:
            patterns = [dialect.reasoning_closing]
        patterns += [dialect.call_opening] if self._reader else []
        searched = (each.search(text, self._sorted, partial=not is_final) for each in patterns)
        matches = [each for each in searched if each]
        if self._is_reasoning:
            closings = [e for e in matches if e.re is dialect.reasoning_closing and not e.partial]
            if closings:  # any call before it was only quoted
                matches = closings
            elif is_final:
                matches = [] if is_cut_off else self._calls_that_end_the_answer()[:1]
            else:
                return min((each.start() for each in matches), default=len(text)), None
        pending = [each.start() for each in matches if each.partial]
        first = min(matches, key=lambda each: (each.start(), -each.end()), default=None)
        if first is None or first.start() in pending:
            return min(pending, default=len(text)), None
        return first.start(), first

    def _calls_that_end_the_answer(self) -> list[Match]:
        """The openings from which on there is nothing but calls."""
        found: list[Match] = []
        openings = self._dialect.call_opening.finditer(self._text, self._sorted)
        for opening in reversed(list(openings) if self._reader else []):
            calls, end = self._last_region(opening)
            is_followed_well = not self._text[end:].strip() or any(e.start() == end for e in found)
            if is_followed_well and not calls.rest and all(c.arguments for c in calls.whole):
                found[:0] = [opening] if calls.whole else []
        return found

    def _pass(self, marker: Match) -> None:
        dialect = self._dialect
        self._is_reasoning = marker.re in (dialect.reasoning_opening, dialect.reasoning_closing)
        if marker.re is dialect.call_opening:
            self._opening, self._untried = marker, marker.end()
            return
        self._advance(marker.end())
        if self._is_reasoning:
            self._space, self._skips_space = "", True
        self._is_reasoning = marker.re is dialect.reasoning_opening

    def _sure_region(self) -> _Region | None:
        """The held calls, if no later text could make more of them."""
        assert self._opening is not None
        for closing in self._dialect.call_closing.finditer(self._text, self._untried):
            is_closed = self._is_last_or_between_calls(closing, is_final=False)
            # A value with no quotes around it may hold any marker, so more has to speak for one.
            if self._dialect.format.has_bare_values and not is_closed:
                continue
            self._untried = closing.start() + 1
            calls = self._read(self._opening, closing.start(), is_closed)
            if calls.whole and not calls.rest:
                return _Region(calls, closing.end())
        return None

    def _last_region(self, opening: Match, is_cut_off: bool = False) -> _Region:
        """The likeliest end of the calls, now that the answer is over."""
        regions: list[_Region] = []
        whole: list[_Region] = []
        for closing in [*self._dialect.call_closing.finditer(self._text, opening.end()), None]:
            stop, end = closing.span() if closing else (len(self._text), len(self._text))
            if closing is None and is_cut_off and not whole and self._reader:
                text = self._text[opening.end() :].translate(self._dialect.as_markup)
                if not (calls := self._reader.read_cut_off(text)).rest:
                    return _Region(calls, end)
            is_closed = closing is not None and self._is_last_or_between_calls(closing, True)
            regions.append(_Region(calls := self._read(opening, stop, is_closed), end))
            if calls.whole and not calls.rest:
                if is_closed or not self._dialect.format.has_bare_values:
                    return regions[-1]
                whole.append(regions[-1])
        return whole[-1] if whole else regions[0]

    def _is_last_or_between_calls(self, closing: Match, is_final: bool) -> bool:
        assert self._reader is not None
        if not self._text[closing.end() :].strip():
            return is_final
        following = self._dialect.call_opening.match(self._text, closing.end())
        if following is None:
            return False
        head = self._text[following.end() : following.end() + _LONGEST_HEAD]
        return self._reader.begins_a_call(head.translate(self._dialect.as_markup))

    def _read(self, opening: Match, stop: int, is_closed: bool) -> Calls:
        assert self._reader is not None
        text = self._text[opening.end() : stop].translate(self._dialect.as_markup)
        return self._reader.read(text, is_closed)

    def _calls(self, opening: Match, region: _Region) -> Iterator[Delta]:
        (whole, rest, _), end = region
        if not any(call.arguments for call in whole):
            yield from self._words(opening[0][: len(opening[0]) - len(opening[0].lstrip())])
        for name, arguments, text in whole:
            if arguments is None:
                yield from self._words(text)
            else:
                yield from (Delta("call", name), Delta("arguments", arguments))
                self._skips_space = True
        yield from self._words(rest)
        self._opening = None
        self._advance(end)

    def _advance(self, end: int) -> None:
        self._sorted = end
        while self._token_starts and self._token_starts[0] < end:
            self._token_starts.popleft()
            self.reasoning_tokens += self._is_reasoning

    def _words(self, text: str) -> Iterator[Delta]:
        text = text.lstrip() if self._skips_space else text
        self._skips_space &= not text
        if self._is_reasoning:
            text = self._space + text
            text, self._space = text.rstrip(), text[len(text.rstrip()) :]
        if text:
            yield Delta("reasoning" if self._is_reasoning else "content", text)
