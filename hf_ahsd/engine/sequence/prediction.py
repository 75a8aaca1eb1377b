"""Guesses from a text that the caller expects, such as a file that is being edited."""

import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence

from hf_ahsd.support.tokens import common_length

_LONGEST_MATCH = 16  # a longer match says little more about the next token
_SURE_MATCH = 4  # from here on it is no coincidence
_NEAR = 64  # tokens past the last match, within which a short one counts
_MOST_PLACES = 32  # of one token that are compared, on either side


class Prediction:
    """Follows one row's answer through the expected tokens, and finds its place after an edit."""

    def __init__(self, tokens: Sequence[int], prompt_length: int) -> None:
        self._tokens, self._start = list(tokens), prompt_length
        self._places: dict[int, list[int]] = defaultdict(list)
        for at, token in enumerate(tokens):
            self._places[token].append(at + 1)
        self._followed = prompt_length
        #: Where the answer is thought to stand, and how many tokens before that agree.
        self._at, self._matched = 0, 0
        #: Where the last sure match ended.
        self._anchor = 0
        self._used: set[int] = set()

    def is_sure(self, text: Sequence[int]) -> bool:
        """Whether its next guesses are better than a draft's."""
        self._follow(text)
        return self._matched >= _SURE_MATCH and self._at < len(self._tokens)

    def guess(self, text: Sequence[int], path: Sequence[int]) -> Iterator[tuple[int, float]]:
        """Tokens to follow `text + path`, each with its chance of being right."""
        self._follow(text)
        start = self._at + len(path)
        if self._tokens[self._at : start] == list(path) and (self._matched or not self._anchor):
            for ahead, token in enumerate(self._tokens[start : start + 4 * _NEAR], len(path)):
                matched = min(self._matched + ahead, _LONGEST_MATCH)
                yield token, 1 - 0.7 / (1 + matched) ** 1.3

    def used(self, text: Sequence[int]) -> int:
        """How many of its tokens are in the answer."""
        self._follow(text)
        return len(self._used)

    def _follow(self, text: Sequence[int]) -> None:
        for end in range(self._followed + 1, len(text) + 1):
            is_next = self._at < len(self._tokens) and self._tokens[self._at] == text[end - 1]
            if is_next and self._matched >= _SURE_MATCH:
                self._at, self._matched = self._at + 1, self._matched + 1
            else:
                self._at, self._matched = self._find(
                    text[max(end - _LONGEST_MATCH, self._start) : end]
                )
            if self._matched >= min(_SURE_MATCH, len(self._tokens)):
                self._anchor = self._at
                self._used.update(range(self._at - min(self._matched, _LONGEST_MATCH), self._at))
        self._followed = max(self._followed, len(text))

    def _find(self, tail: Sequence[int]) -> tuple[int, int]:
        """The end of the best match for the tail, and its length. Edits are mostly small."""
        places = self._places.get(tail[-1], [])
        first = bisect.bisect(places, self._anchor)
        later, earlier = places[first:][:_MOST_PLACES], places[:first][-_MOST_PLACES:]
        best = self._anchor, 0
        for at in [*later, *reversed(earlier)]:
            before = self._tokens[max(at - len(tail), 0) : at]
            matched = common_length(reversed(before), reversed(tail))
            is_near = 0 < at - self._anchor <= _NEAR
            if matched > best[1] and (is_near or matched >= _SURE_MATCH):
                best = at, matched
        return best
