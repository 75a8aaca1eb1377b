"""One answer while it is written: its pieces, where it stops, and its log-probabilities."""

from collections import deque
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

from hf_ahsd.server.chat.parsing import AnswerParser, Delta
from hf_ahsd.server.logprobs import Entry
from hf_ahsd.support.text_stream import TextStream


class Piece(NamedTuple):
    kind: Literal["reasoning", "content", "call", "arguments"]
    text: str
    #: For the tokens of content that begin in it.
    logprobs: Sequence[Entry] = ()


class PlainText:
    """Takes the place of an `AnswerParser` where all is content."""

    reasoning_tokens = 0

    def __init__(self, stream: TextStream) -> None:
        self._stream = stream

    def add(self, token: int) -> list[Delta]:
        return [Delta("content", text)] if (text := self._stream.add(token)) else []

    def finish(self, is_cut_off: bool) -> list[Delta]:
        return [Delta("content", text)] if (text := self._stream.flush()) else []


class Choice:
    """Stop strings apply to the content alone, so that reasoning and calls can hold them."""

    def __init__(
        self,
        parser: AnswerParser | PlainText,
        stops: Sequence[str],
        end_tokens: Collection[int],
        has_one_call: bool = False,
    ) -> None:
        self.parser = parser
        self.has_stopped = False
        self.new_tokens = self.calls = 0
        self._stops, self._end_tokens, self._has_one_call = stops, end_tokens, has_one_call
        #: Content that may be the start of a stop string, and the characters that were sent before.
        self._held, self._sent = "", 0
        #: The entries of tokens that the parser holds, and of those in the held content.
        self._unsorted: list[Entry] = []
        self._entries: deque[Entry] = deque()

    @property
    def finish_reason(self) -> Literal["stop", "length", "tool_calls"]:
        return "length" if not self.has_stopped else "tool_calls" if self.calls else "stop"

    def add(self, token: int, entry: Entry | None = None) -> list[Piece]:
        self.new_tokens += 1
        if token in self._end_tokens:
            pieces = self._finish(is_cut_off=False)
            self.has_stopped = True
            return pieces
        if entry is not None:
            self._unsorted.append(entry)
        return self._pieces(self.parser.add(token))

    def cut_off(self) -> list[Piece]:
        """What is left once no more tokens come."""
        return [] if self.has_stopped else self._finish(is_cut_off=True)

    def _finish(self, is_cut_off: bool) -> list[Piece]:
        pieces = self._pieces(self.parser.finish(is_cut_off))
        if isinstance(self.parser, PlainText) and not self.has_stopped:  # tokens with no text
            self._place_entries(0)
            return [*pieces, Piece("content", self._held, list(self._entries))]
        return pieces + self._release(len(self._held))

    def _pieces(self, deltas: list[Delta]) -> list[Piece]:
        pieces = []
        for kind, text in deltas:
            self.has_stopped |= kind == "call" and self._has_one_call and self.calls > 0
            if self.has_stopped:
                break
            if kind == "content":
                pieces += self._content(text)
            else:
                self._unsorted.clear()
                self.calls += kind == "call"
                pieces += [*self._release(len(self._held)), Piece(kind, text)]
        return pieces

    def _content(self, new: str) -> list[Piece]:
        self._place_entries(len(new))
        text = self._held = self._held + new
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            pieces, self.has_stopped, self._held = self._release(min(found)), True, ""
            return pieces
        starts = (
            at for at in range(len(text)) if any(s.startswith(text[at:]) for s in self._stops)
        )
        return self._release(next(starts, len(text)))

    def _place_entries(self, length: int) -> None:
        """The latest tokens have written so many characters of content."""
        entries, self._unsorted = self._unsorted, []
        if isinstance(self.parser, AnswerParser):  # those before them were markers
            while entries[1:] and len(_text_of(entries[1:])) >= length:
                del entries[0]
        for at, entry in enumerate(entries):
            before = min(len(_text_of(entries[:at])), max(length - 1, 0))
            self._entries.append(entry._replace(offset=self._sent + len(self._held) + before))

    def _release(self, length: int) -> list[Piece]:
        text, self._held = self._held[:length], self._held[length:]
        self._sent += length
        entries = []
        while self._entries and self._entries[0].offset < self._sent:
            entries.append(self._entries.popleft())
        return [Piece("content", text, entries)] if text else []


def _text_of(entries: Sequence[Entry]) -> str:
    """Only their whole characters."""
    return b"".join(entry.own.bytes for entry in entries).decode(errors="ignore")
