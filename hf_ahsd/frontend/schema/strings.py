"""Grammar rules for strings of some length or pattern, with the escapes that JSON needs."""

import functools
import json
import re

from hf_ahsd.support.aliases import Json

#: The first and the last code point of each run.
Ranges = tuple[tuple[int, int], ...]

STRING_KEYWORDS = ("pattern", "minLength", "maxLength", "format")
PATTERN_PARTS = re.compile(
    r"(?P<lookaround>\(\?<?[=!])|(?P<group>\((?:\?:|\?P?<\w+>)?)"
    r"|(?P<repeat>[*+?]|\{(?:\d*,)?(?P<count>\d+),?\})\??|(?P<anchor>[$^]|\\[AZz])"
    r"|\\u[dD][89abAB]\w\w\\u\w{4}|\\u\{\w+\}|\\u\w{4}|\\x\w\w|\\c[A-Za-z]|\\."
    r"|\[(?:\\.|[^]\\])*\]|.",
    re.DOTALL,
)
#: xgrammar's own patterns for these formats allow what a JSON string cannot hold.
_WORD, _LABEL = r"[\w!#$%&'*+/=?^`{|}~-]+", r"[A-Za-z0-9]([A-Za-z0-9-]*[A-Za-z0-9])?"
_POINTER = r"(/([^/~]|~[01])*)*"
_FORMATS = {
    "email": rf"{_WORD}(\.{_WORD})*@{_LABEL}(\.{_LABEL})*",
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(0|[1-9]\d*)(#|{_POINTER})",
}
_LAST, _END_OF_SCAN = 0x10FFFF, 0x20000
_EVERY_CHARACTER: Ranges = ((0, _LAST),)
#: By their lengths in UTF-8. For a range across those, xgrammar would allow overlong bytes.
_ENCODABLE: Ranges = ((0, 0x7F), (0x80, 0x7FF), (0x800, 0xD7FF), (0xE000, 0xFFFF), (0x10000, _LAST))
_UNESCAPED: Ranges = ((0x20, 0x21), (0x23, 0x5B), (0x5D, _LAST))
#: A surrogate pair counts as one character, and half of one is none.
_ANY_ESCAPE = (
    r'\\(["\\/bfnrt]|u([0-9a-cA-CeEfF]X|[dD][0-7]|[dD][89abAB]XX\\u[dD][c-fC-F])XX)'
).replace("X", "[0-9a-fA-F]")
#: Counting characters takes a state for each, and some milliseconds to compile that state.
_LONGEST_COUNTED = 32


def is_constrained(schema: Json) -> bool:
    names = ("pattern", "minLength", "maxLength")
    return any(name in schema for name in names) or schema.get("format") in _FORMATS


def string_rule(name: str, schema: Json, delimiter: str | None) -> str:
    """The rule for a string's content. With a delimiter, that ends it, and it has no escapes."""
    pattern, budget = schema.get("pattern", _FORMATS.get(schema.get("format", ""))), ""
    if pattern is not None:
        spelled = "".join(_spelled(part, delimiter) for part in PATTERN_PARTS.finditer(pattern))
    else:
        least, most = int(schema.get("minLength", 0)), schema.get("maxLength")
        if most is not None and most < least:
            raise ValueError("`minLength` is above `maxLength`, so nothing fits")
        if most and (most > _LONGEST_COUNTED or delimiter):
            # This limit is cheap. It counts an escape as several characters, which is safe.
            budget, most = f"[max_chars={int(most)}]", None
        spelled = _character(_EVERY_CHARACTER, has_escapes=delimiter is None)
        if delimiter and most is None:
            spelled += f"{{{least}}}{_text_without(delimiter)}"
        else:
            spelled += f"{{{least},{'' if most is None else int(most)}}}"
    return f"{name}{budget} ::= Regex({json.dumps(spelled or '()', ensure_ascii=False)})"


def _text_without(delimiter: str) -> str:
    """A pattern for any text that lacks it. Its first character must not occur in it again."""
    first, *others, last = (f"\\x{ord(each):02x}" for each in delimiter)
    rest = f"([^{first}{last}][^{first}]*)?"
    for character in reversed(others):
        rest = f"([^{first}{character}][^{first}]*|{character}{rest})?"
    return f"[^{first}]*({first}{rest})*"


def _spelled(part: re.Match[str], delimiter: str | None) -> str:
    if part["group"]:
        return "("
    if part["repeat"]:
        return part["repeat"].replace("{,", "{0,")
    if part["anchor"]:  # the whole string is matched in any case
        return ""
    if part[0] in "|)":
        return part[0]
    ranges = _matched_by(part[0])
    if delimiter and ranges and ranges[-1][1] == _LAST:  # so wide a class would swallow it
        ranges = _intersection(ranges, ((0, ord(delimiter[0]) - 1), (ord(delimiter[0]) + 1, _LAST)))
    return _character(ranges, has_escapes=delimiter is None)


def _character(ranges: Ranges, has_escapes: bool) -> str:
    """A pattern for all the ways to write one of these characters."""

    def escaped(code: int) -> str:
        return f"\\x{code:02x}" if code < 0x80 else chr(code)

    plain, spellings = _intersection(ranges, _UNESCAPED) if has_escapes else ranges, []
    for span in _ENCODABLE:
        if part := _intersection(plain, (span,)):
            spellings.append("[" + "".join(f"{escaped(a)}-{escaped(b)}" for a, b in part) + "]")
    if has_escapes and ranges == _EVERY_CHARACTER:
        spellings.append(_ANY_ESCAPE)
    elif has_escapes:
        codes = [code for a, b in ranges for code in range(a, min(b + 1, 0x80))]
        escapes = [json.dumps(chr(code), ensure_ascii=False)[1:-1] for code in codes]
        # A wide class does without the rare control characters, which would multiply its states.
        escapes = [each for each in escapes if len(each) == 2 or (len(each) > 2 and not plain)]
        spellings += [each.replace("\\", "\\\\") for each in escapes]
    if not spellings:
        raise ValueError("a `pattern` has a part that no character fits")
    return f"({'|'.join(spellings)})"


@functools.lru_cache(1024)
def _matched_by(atom: str) -> Ranges:
    r"""The characters that it matches whether or not a validator's \w and \d go beyond ASCII."""
    if len(atom) == 1 and atom != ".":
        return ((ord(atom), ord(atom)),)
    if re.fullmatch(r"\\[bB1-9k]", atom):
        raise ValueError("`pattern` cannot be enforced with a word boundary or a back reference")
    atom = {".": r"[^\n\r\u2028\u2029]", "[^]": r"[\s\S]"}.get(atom, atom)
    atom = re.sub(r"\\u[dD][89abAB]\w\w\\u\w{4}|\\u\{\w+\}|\\c[A-Za-z]|\\.", _for_python, atom)
    try:
        wide, narrow = (_scan(re.compile(f"(?:{atom})+", flags)) for flags in (0, re.ASCII))
    except re.error as error:
        raise ValueError(f"`pattern` cannot be enforced with {atom}") from error
    return _intersection(wide, narrow)


def _for_python(escape: re.Match[str]) -> str:
    """JavaScript has three escapes that Python lacks."""
    if (text := escape[0]).startswith("\\u{"):
        return re.escape(chr(int(text[3:-1], 16)))
    if len(text) == 2:
        return text
    return chr(ord(text[2]) % 32) if text[1] == "c" else str(json.loads(f'"{text}"'))


def _scan(run: re.Pattern[str]) -> Ranges:
    """The highest planes are taken as a whole, since scanning them would take ten times as long."""
    ranges = [(found.start(), found.end() - 1) for found in run.finditer(_scanned_characters())]
    if ranges and ranges[-1][1] == _END_OF_SCAN and run.match(chr(_LAST)):
        ranges[-1] = (ranges[-1][0], _LAST)
    return tuple(ranges)


@functools.cache
def _scanned_characters() -> str:
    return "".join(map(chr, range(_END_OF_SCAN + 1)))


def _intersection(first: Ranges, second: Ranges) -> Ranges:
    pairs = ((max(a, c), min(b, d)) for a, b in first for c, d in second)
    return tuple((low, high) for low, high in pairs if low <= high)
