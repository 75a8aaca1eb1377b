"""Guesses that the text will repeat what followed its last few tokens before."""

from collections.abc import Sequence

from hf_ahsd.models.cache import Path

_LONGEST_MATCH = 8


class NgramIndex:
    """An incremental index over one row's text, which may only grow."""

    def __init__(self, longest_ngram: int = 3) -> None:
        self._sizes = range(longest_ngram, 0, -1)
        self._latest: dict[Path, int] = {}  # n-gram -> where the token after it stands
        self._indexed = 1

    def guess(self, text: Sequence[int], path: Path, limit: int) -> list[tuple[int, float]]:
        """Up to `limit` tokens to follow `text + path`, each with its chance of being right."""
        for end in range(self._indexed, len(text)):
            for size in self._sizes:
                self._latest[tuple(text[max(end - size, 0) : end])] = end
        self._indexed = max(self._indexed, len(text))

        tail = (*text[-_LONGEST_MATCH:], *path)[-_LONGEST_MATCH:]
        sources = (self._latest.get(tail[-size:]) for size in self._sizes)
        if (source := next(filter(None, sources), None)) is None:
            return []
        before = text[max(source - len(tail), 0) : source]
        pairs = zip(reversed(before), reversed(tail), strict=False)
        matched = next((at for at, (old, new) in enumerate(pairs) if old != new), len(before))
        # A match that runs into the end of the text is a loop, and goes round again.
        copied = (*text[source : source + limit], *path)
        return [(copied[at % len(copied)], _chance(matched + at)) for at in range(limit)]


def _chance(matched: int) -> float:
    """The longer a match has run, the likelier it is to go on."""
    return 0.95 * matched / (matched + 2)
