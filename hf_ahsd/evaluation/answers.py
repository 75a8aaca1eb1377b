"""Whether a free text gives the expected answer."""

import re
from collections.abc import Iterable
from decimal import Decimal

_NUMBER = re.compile(r"(?:(?<![\w)])-)?\$?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?")
# In English, and only where it stands just before the answer: "not very positive".
_NEGATION = re.compile(
    r"(\b(not|no|never|neither|nor|non|rather than|instead of)|n['\u2019]t)"
    r"[\s-]+((a|an|the|in|be|very|so|really|at all)\s+)*[\"'*]*$",
    re.IGNORECASE,
)
_LOOKBACK = 40


def is_answered(prediction: str, reference: str) -> bool:
    """A number must be the output's last. Any other answer must be stated, and not denied."""
    answer = reference.rpartition("####")[2].strip()
    if not _NUMBER.fullmatch(answer):
        return bool(stated_labels(prediction, [answer]))
    found = _NUMBER.findall(prediction)
    return bool(found) and _value(found[-1]) == _value(answer)


def stated_labels(prediction: str, labels: Iterable[str]) -> set[str]:
    """The longest label wins where several match, so that "not spam" can be one."""
    choices = "|".join(map(re.escape, sorted(labels, key=len, reverse=True)))
    return {
        plain_form(match[0])
        for match in re.finditer(rf"(?<!\w)(?:{choices})(?!\w)", prediction, re.IGNORECASE)
        if not _NEGATION.search(prediction[max(match.start() - _LOOKBACK, 0) : match.start()])
    }


def plain_form(text: str) -> str:
    """Without letter case, repeated spaces, quotes around it or a full stop."""
    return " ".join(text.casefold().split()).strip("\"'*").removesuffix(".").strip("\"'*")


def _value(number: str) -> Decimal:
    return Decimal(re.sub("[$,]", "", number))
