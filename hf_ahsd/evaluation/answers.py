"""Whether a free text gives the expected answer."""

from collections.abc import Iterable
from decimal import Decimal
from fractions import Fraction

import regex

#: Scripts that put no space between words, or none before a word's particle.
UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"

_SPACED_LETTER = rf"(?:(?!{UNSPACED})\w)"
_NUMBER = regex.compile(
    rf"""(?P<minus>(?<!{_SPACED_LETTER}|[)}}])-)?\$?
    (?:(?:(?P<whole>\d+)[ ])?(?P<above>\d+)/(?P<below>[1-9]\d*)(?![.,]?\d)
    |(?P<decimal>(?:(?:\d{{1,3}}(?:,\d{{3}})+(?!\d)|\d+)(?:\.\d+)?|(?<!{_SPACED_LETTER}|\.)\.\d+)
    (?:[eE][-+]?\d{{1,3}}\b)?))""",
    regex.VERBOSE,
)
_NOTATIONS = {
    "\N{MINUS SIGN}|\N{EN DASH}(?=\\d)": "-",
    r"(?<=\d)(?:\{,\}|,\\!|\\,|[\u2009\u202f])(?=\d{3})": ",",
    r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}": r"\1/\2",
    r"\\\$": "$",
}
_BOXED = regex.compile(r"\\boxed(\{((?:[^{}]++|(?1))*)\})")
_OPTION = regex.compile(r"\(?([A-Za-z])[.)]?")
# "A mammal" and "I think" name no option, and "A is right" does.
_CAPITAL_OPTION = r"(?![AI] (?!(?:is|and|or|because)\b)\p{Ll}|I['\u2019])[A-Z]"
_SMALL_OPTION = r"(?<!['\u2019.])[a-z](?=[.):*]*(?:\s|$))(?! )"
_STATED_OPTION = regex.compile(
    rf"(?<!{_SPACED_LETTER})(?:{_CAPITAL_OPTION}|{_SMALL_OPTION})(?!{_SPACED_LETTER}|-\w)"
)
_ANNOUNCEMENT = regex.compile(r"(?i)answer(?: is|:)[\s:*(]*(?:option )?$")
_LISTED_OPTION = regex.compile(r"(?m)^\W*[A-Za-z][.)] ")
# In English, and only where it stands just before the answer: "not very positive".
_NEGATION = regex.compile(
    r"(?i)(\b(not|no|never|neither|nor|non|rather than|instead of)|n['\u2019]t)"
    r"[\s-]+((a|an|the|in|be|very|so|really|at all)\s+)*[\"'*]*$"
)
_LOOKBACK = 40
_QUOTES = "\"'*\u201c\u201d\u2018\u2019\u00ab\u00bb\u300c\u300d"
_FULL_STOP = regex.compile(r"[.\u3002\uff0e\u0964\u06d4]$")


def is_answered(prediction: str, reference: str) -> bool:
    """A number must be the output's last. Any other answer must be stated, and not denied."""
    prediction, answer = _final(prediction), _final(reference.rpartition("####")[2])
    if number := _NUMBER.fullmatch(answer):
        found = list(_NUMBER.finditer(prediction))
        return bool(found) and _value(found[-1]) == _value(number)
    if option := _OPTION.fullmatch(answer):
        return _chosen_option(prediction) == option[1].lower()
    return bool(stated_labels(prediction, [answer]))


def stated_labels(prediction: str, labels: Iterable[str]) -> set[str]:
    """The longest label wins where several match, so that "not spam" can be one."""
    choices = "|".join(map(_as_words, sorted(labels, key=len, reverse=True)))
    options = {match.span() for match in _STATED_OPTION.finditer(prediction)}
    return {
        plain_form(match[0])
        for match in regex.finditer(choices, prediction, regex.IGNORECASE)
        if not _follows(_NEGATION, match)
        and (match.span() in options or not regex.fullmatch("[A-Za-z]", match[0]))
    }


def plain_form(text: str) -> str:
    """The text without letter case, repeated spaces, quotes around it or a full stop."""
    return _FULL_STOP.sub("", " ".join(text.casefold().split()).strip(_QUOTES)).strip(_QUOTES)


def _final(text: str) -> str:
    """What is in its last box, if it has one, with numbers as they are typed."""
    text = boxes[-1][1] if (boxes := _BOXED.findall(text)) else text
    for notation, typed in _NOTATIONS.items():
        text = regex.sub(notation, typed, text)
    return text.strip()


def _value(number: regex.Match[str]) -> Fraction:
    def part(name: str) -> Fraction:
        return Fraction(Decimal((number[name] or "0").replace(",", "")))

    size = part("decimal") if number["decimal"] else part("whole") + part("above") / part("below")
    return -size if number["minus"] else size


def _chosen_option(text: str) -> str | None:
    """The last that is announced as the answer. Or else the first, unless they are only listed."""
    stated = [each for each in _STATED_OPTION.finditer(text) if not _follows(_NEGATION, each)]
    if announced := [each for each in stated if _follows(_ANNOUNCEMENT, each)]:
        return str(announced[-1][0].lower())
    is_a_list = stated and len(_LISTED_OPTION.findall(text)) > 1 and _LISTED_OPTION.match(text)
    return str(stated[0][0].lower()) if stated and not is_a_list else None


def _as_words(label: str) -> str:
    """A pattern that does not match inside a longer word."""
    start = "" if regex.match(UNSPACED, label) else f"(?<!{_SPACED_LETTER})"
    end = "" if regex.match(UNSPACED, label[-1:]) else f"(?!{_SPACED_LETTER})"
    return f"{start}{regex.escape(label)}{end}"


def _follows(pattern: regex.Pattern[str], match: regex.Match[str]) -> bool:
    return bool(pattern.search(match.string[max(match.start() - _LOOKBACK, 0) : match.start()]))
