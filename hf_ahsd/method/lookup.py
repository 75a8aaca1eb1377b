"""Guesses that the text will repeat what followed its last few tokens before."""

import itertools
from collections.abc import Iterator, Sequence

_LONGEST_MATCH = 8  # a longer match says little more about the next token


class NgramIndex:
    """An incremental index over one row's text, which may only grow."""

    def __init__(self, longest_ngram: int = 3, source: Sequence[int] = ()) -> None:
        """`source` is what an encoder has read, from which the decoder may copy as well."""
        self._source = list(source)
        self._sizes = range(longest_ngram, 0, -1)
        self._latest: dict[tuple[int, ...], int] = {}  # n-gram -> where the token after it stands
        self._indexed = 1

    def guess(self, text: Sequence[int], path: Sequence[int]) -> Iterator[tuple[int, float]]:
        """Tokens to follow `text + path`, without end, each with its chance of being right."""
        text = [*self._source, *text] if self._source else text
        for end in range(self._indexed, len(text)):
            for size in self._sizes:
                self._latest[tuple(text[max(end - size, 0) : end])] = end
        self._indexed = max(self._indexed, len(text))

        tail = (*text[-_LONGEST_MATCH:], *path[-_LONGEST_MATCH:])[-_LONGEST_MATCH:]
        sources = (self._latest.get(tail[-size:]) for size in self._sizes)
        if (source := next(filter(None, sources), None)) is None:
            return iter(())
        before = text[max(source - len(tail), 0) : source]
        pairs = zip(reversed(before), reversed(tail), strict=False)
        matched = next((at for at, (old, new) in enumerate(pairs) if old != new), len(before))
        # A match that runs into the end of the text is a loop, and goes round again.
        copied = itertools.chain((text[at] for at in range(source, len(text))), path)
        return zip(itertools.cycle(copied), map(_chance, itertools.count(matched)))


def _chance(matched: int) -> float:
    """The longer a match has run, the likelier it is to go on: a third after one token."""
    return 0.95 * matched / (matched + 2)
