"""The syntaxes in which models write a tool call's arguments. Each can be read and written."""

import codecs
import json
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from hf_ahsd.support.aliases import Json, Keywords


class Number(str):
    """A number as it was written, since 3.10 may be meant as text."""


class Bare(str):
    """A value with no quotes around it, so that only its schema tells 7 from "7"."""


class Reading(NamedTuple):
    #: As much as could be read.
    value: Any
    #: Where it ends in the text, if it is whole.
    end: int | None = None
    #: Whether a quote with no escape was taken as part of a string.
    is_guess: bool = False


class Syntax(Protocol):
    def read(self, text: str, start: int, names: Collection[str], is_closed: bool) -> Reading:
        """`names` are the function's parameters. `is_closed` says that a marker ends the text."""

    def write(self, arguments: Keywords) -> str: ...


def as_json(value: object) -> str:
    if isinstance(value, Number):
        return str(value)
    if isinstance(value, list):
        return f"[{', '.join(map(as_json, value))}]"
    if isinstance(value, dict):
        members = (f"{as_json(key)}: {as_json(each)}" for key, each in value.items())
        return f"{{{', '.join(members)}}}"
    # Half of a surrogate pair stays an escape, which the other half completes.
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()


_CONSTANTS = {"true": True, "false": False, "null": None}
_CONSTANTS |= {"True": True, "False": False, "None": None}
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_WORD = r"[\w.+-]+(?=\s*[,\]})])"
_PYTHON_ESCAPE = re.compile(
    r"""\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|[\\'"bfnrt])"""
)
_UNFINISHED_ESCAPE = re.compile(r"(?<!\\)((?:\\\\)*)(?:\\(?:[xuU][0-9a-fA-F]{0,7})?)+\Z")
_KEYWORD = r"""\s*(?P<key>[^=,()'"\n]+?)\s*="""
_GEMMA_QUOTE = '<|"|>'


@dataclass(frozen=True)
class Literal:
    """JSON and its relatives, which have other quotes, bare keys, or Python's brackets."""

    #: Patterns for a quote, and for a key that has none, up to its value.
    quote: str
    bare_key: str
    #: It takes a string's content and its quote. With None, a backslash is a plain character.
    unescape: Callable[[str, str], str] | None
    #: Whether the family's templates write a quote inside a string as it is.
    has_loose_quotes: bool
    writer: Callable[[Any], str] = as_json

    def read(
        self, text: str, start: int = 0, names: Collection[str] = (), is_closed: bool = False
    ) -> Reading:
        cursor = _Cursor(self, text, start, names)
        found: list[Any] = []
        try:
            cursor.read_value(found.append)
        except (ValueError, RecursionError):
            return Reading(found[0] if found else {})
        if cursor.is_guess and names and not set(found[0]) <= set(names):
            return Reading(found[0])
        return Reading(found[0], cursor.at, cursor.is_guess)

    def write(self, arguments: Keywords) -> str:
        return self.writer(arguments)


class _Bracket(NamedTuple):
    #: Patterns for its end, and for the start of an item.
    closing: str
    item: str


class _Cursor:
    """Reads one literal. Containers are filled in place, so a failure leaves what came before."""

    def __init__(self, syntax: Literal, text: str, at: int, names: Collection[str]) -> None:
        self.at, self.is_guess = at, False
        self._syntax, self._text, self._names = syntax, text, names
        self._open: list[_Bracket] = []
        quoted_key = rf"\s*(?P<q>{syntax.quote})(?:\\.|(?!(?P=q))[^\\])*(?P=q)\s*:"
        self._member = f"(?:{quoted_key}|{syntax.bare_key})"

    def read_value(self, put: Callable[[Any], object]) -> None:
        if self._take(r"\s*\{"):
            self._read_object(put, _Bracket(r"\}", self._member))
        elif not self._open and self._syntax is PYTHON and self._take(r"\("):
            self._read_object(put, _Bracket(r"\)", _KEYWORD))
        elif opening := self._take(r"\s*([\[(])"):
            items: list[object] = []
            put(items)
            start = rf"\s*(?:{self._syntax.quote}|[\[({{]|{_WORD})"
            for _ in self._items(_Bracket(r"\]" if opening[1] == "[" else r"\)", start)):
                self.read_value(items.append)
        elif quote := self._take(rf"\s*({self._syntax.quote})"):
            self._read_string(put, quote[1], self._may_end_value)
        else:
            word = self._expect(rf"\s*({_WORD})")[1]
            put(Number(word) if _NUMBER.fullmatch(word) else _CONSTANTS.get(word, Bare(word)))

    def _read_object(self, put: Callable[[Any], object], bracket: _Bracket) -> None:
        members: Json = {}
        put(members)
        for _ in self._items(bracket):
            key = self._read_key(bracket)
            found: list[Any] = []
            try:
                self.read_value(found.append)
            finally:
                if found and members.setdefault(key, found[0]) != found[0]:
                    raise ValueError("A key has two values.")

    def _read_key(self, bracket: _Bracket) -> str:
        if bracket.item == _KEYWORD:
            return self._expect(_KEYWORD)["key"]
        if not (quote := self._take(rf"\s*({self._syntax.quote})")):
            return self._expect(self._syntax.bare_key)["key"]
        keys: list[str] = []
        self._read_string(keys.append, quote[1], lambda at, _: bool(self._match(r"\s*:", at)))
        self._expect(r"\s*:")
        return keys[0]

    def _items(self, bracket: _Bracket) -> Iterator[None]:
        """Stops before each item, for the caller to read it."""
        self._open.append(bracket)
        while not self._take(rf"\s*{bracket.closing}"):
            yield
            self._expect(rf"\s*(?:,|(?={bracket.closing}))")
        self._open.pop()

    def _read_string(
        self, put: Callable[[str], object], quote: str, may_end: Callable[[int, bool], bool]
    ) -> None:
        unescape = self._syntax.unescape or (lambda text, _: text)
        escape = r"\\.|" if self._syntax.unescape else ""
        marks = re.compile(escape + re.escape(quote), re.DOTALL).finditer(self._text, self.at)
        quotes = (mark for mark in marks if mark[0] == quote)
        if (first := next(quotes, None)) is None:
            begun = _without_start_of(self._text[self.at :], quote)
            put(unescape(_UNFINISHED_ESCAPE.sub(r"\1", begun), quote))
            raise ValueError("A string has no end.")
        end = first
        if self._syntax.has_loose_quotes and not may_end(first.end(), True):
            end = next((each for each in quotes if may_end(each.end(), False)), first)
        self.is_guess |= end is not first
        put(unescape(self._text[self.at : end.start()], quote))
        self.at = end.end()

    def _may_end_value(self, at: int, is_first_quote: bool) -> bool:
        """Whether what follows a quote could follow the string."""
        keyword = self._match(_KEYWORD, at)
        if keyword and keyword["key"] in self._names:  # a comma is missing
            return True
        for bracket in reversed(self._open):
            if self._match(rf"\s*,{bracket.item}", at):
                return True
            if not (closed := self._match(rf"\s*,?\s*{bracket.closing}", at)):
                return False
            at = closed.end()
        between_calls = r"[\s\][,;]*" if is_first_quote else r"\s*,\s*"
        return bool(self._match(rf"[\s\],]*\Z|{between_calls}(?:[\w.-]+\(|call:)", at))

    def _match(self, pattern: str, at: int) -> re.Match[str] | None:
        return re.compile(pattern, re.DOTALL).match(self._text, at)

    def _take(self, pattern: str) -> re.Match[str] | None:
        if found := self._match(pattern, self.at):
            self.at = found.end()
        return found

    def _expect(self, pattern: str) -> re.Match[str]:
        if not (found := self._take(pattern)):
            raise ValueError(f"{pattern} is missing.")
        return found


@dataclass(frozen=True)
class Tagged:
    """Each value stands between tags, with no quotes and no escapes."""

    #: A pattern up to the value, with the group "key", and that text with KEY for the key.
    opening: str
    written_opening: str
    closing: str
    #: The tag after the last value, and a pattern for the start of a call that may follow it.
    ending: str = ""
    next_call: str = "(?!)"
    #: What stands on both sides of a value, and is no part of it.
    padding: str = ""

    def read(self, text: str, start: int, names: Collection[str], is_closed: bool) -> Reading:
        ending = rf"(?:{re.escape(self.ending)}\s*)+" if self.ending else "(?!)"
        endings = re.compile(rf"{ending}(?=\Z|{self.next_call})").finditer(text, start)
        ended = next((each for each in endings if self._is_after_values(start, each)), None)
        body = text[start : ended.start() if ended else None]
        tags = self._openings(body, names)
        is_whole = not body[: tags[0].start() if tags else None].strip()
        if not tags:
            is_whole &= bool(ended) or is_closed or not self.ending
        values: Json = {}
        for tag, following in zip(tags, [*tags[1:], None], strict=False):
            value = body[tag.end() : following.start() if following else None]
            if value.rstrip().endswith(self.closing):
                value = value.rstrip().removesuffix(self.closing)
            elif self.closing in value or not (following or ended or is_closed):
                value = _without_start_of(value.partition(self.closing)[0], self.closing)
                is_whole = False
            value = value.removeprefix(self.padding).removesuffix(self.padding)
            is_whole &= values.setdefault(tag["key"], Bare(value)) == value
        return Reading(values, (ended.end() if ended else len(text)) if is_whole else None)

    def write(self, arguments: Keywords) -> str:
        pairs = []
        for key, value in arguments.items():
            text = self.padding + (value if isinstance(value, str) else as_json(value))
            opening = self.written_opening.replace("KEY", key)
            pairs.append(opening + text + self.padding + self.closing)
        return "\n".join(pairs)

    def _is_after_values(self, start: int, ending: re.Match[str]) -> bool:
        before = ending.string[start : ending.start()].rstrip()
        return ending.end() == len(ending.string) or not before or before.endswith(self.closing)

    def _openings(self, body: str, names: Collection[str]) -> list[re.Match[str]]:
        """The tags that begin a value, without those that a value quotes."""
        tags = list(re.finditer(self.opening, body))
        closed_at = {each.end() for each in re.finditer(rf"{re.escape(self.closing)}\s*", body)}
        well_opened = {tag["key"] for tag in tags if tag.start() in closed_at}
        lacks_a_closing = len(closed_at) < len(tags)
        found, quotes_a_tag = tags[:1], False
        for tag in tags[1:]:
            key = tag["key"]
            is_expected = (key in names or not names) and all(key != t["key"] for t in found)
            starts_a_line = body[tag.start() - 1] == "\n" or not self.padding
            if tag.start() in closed_at:
                is_in_step = starts_a_line or not body.startswith("\n", tags[0].end())
                begins = is_expected or (is_in_step and not quotes_a_tag)
            else:
                begins = lacks_a_closing and starts_a_line and is_expected
                begins &= key not in well_opened
            found += [tag] if begins else []
            quotes_a_tag = not begins
        return found


def _without_start_of(text: str, marker: str) -> str:
    lengths = (n for n in range(len(marker), 0, -1) if text.endswith(marker[:n]))
    return text[: len(text) - next(lengths, 0)]


def _unescape_python(text: str, quote: str) -> str:
    return _PYTHON_ESCAPE.sub(lambda found: codecs.decode(found[0], "unicode_escape"), text)


def _unescape_json(text: str, quote: str) -> str:
    """Raw newlines and tabs are taken as they are, and so is an apostrophe after a backslash."""
    if quote == "'":  # where a template prints the tools as Python does, a model may answer in kind
        return _unescape_python(text, quote)
    text = re.sub(r"\\.", lambda found: "'" if found[0] == r"\'" else found[0], text)
    return str(json.loads(f'"{text}"', strict=False))


def _write_gemma(value: object) -> str:
    if isinstance(value, str):
        return _GEMMA_QUOTE + value + _GEMMA_QUOTE
    if isinstance(value, list):
        return f"[{','.join(map(_write_gemma, value))}]"
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{_write_gemma(each)}' for key, each in value.items())}}}"
    return as_json(value)


_PLAIN_KEY = r"\s*(?P<key>[\w.$-]+)\s*:"
#: It may hold nearly anything, so it ends at the first colon that a value follows.
_GEMMA_KEY = (
    r'\s*(?P<key>(?:(?!<\|"\|>)[^:])+?(?::(?:(?!<\|"\|>)[^:,])*)*?)\s*:'
    rf'(?=\s*(?:<\|"\|>|[\[{{]|{_WORD}))'
)

JSON = Literal("""["']""", _PLAIN_KEY, _unescape_json, has_loose_quotes=False)
PYTHON = Literal("""["']""", _PLAIN_KEY, _unescape_python, has_loose_quotes=True)
GEMMA = Literal(re.escape(_GEMMA_QUOTE), _GEMMA_KEY, None, True, _write_gemma)
QWEN = Tagged(
    opening=r"<parameter=(?P<key>[^>\n]+)>",
    written_opening="<parameter=KEY>",
    closing="</parameter>",
    ending="</function>",
    next_call=r"<function=[\w.-]+>\s*(?:<parameter=|</function>)",
    padding="\n",
)
GLM = Tagged(
    opening=r"<arg_key>(?P<key>(?:(?!</?arg_key>).)+)</arg_key>\s*<arg_value>",
    written_opening="<arg_key>KEY</arg_key>\n<arg_value>",
    closing="</arg_value>",
)
