"""Guesses that the text will repeat what followed its last few tokens before."""

import itertools
import sys
import threading
from collections.abc import Iterator, Sequence

from hf_ahsd.engine.sequence.recycling import ScoreTable
from hf_ahsd.support.tokens import common_length

_LONGEST_MATCH = 8  # a longer match says little more about the next token
LONGEST_NGRAM = 3  # unless a call names another
_ARCHIVED_TOKENS = 2**16  # about 30 MB with their index
_END_OF_ROW = -1


class _Ngrams:
    """An incremental index over a text that may only grow."""

    def __init__(self, longest: int) -> None:
        self._sizes = range(longest, 0, -1)
        self._latest: dict[tuple[int, ...], int] = {}  # n-gram -> where the token after it stands
        self._indexed = 1

    def match(self, text: Sequence[int], tail: tuple[int, ...]) -> tuple[int, int]:
        """How many of the tail's last tokens the text has had before, and where they ended."""
        for end in range(self._indexed, len(text)):
            for size in self._sizes:
                self._latest[tuple(text[max(end - size, 0) : end])] = end
        self._indexed = max(self._indexed, len(text))

        source = next(filter(None, (self._latest.get(tail[-size:]) for size in self._sizes)), 0)
        before = text[max(source - len(tail), 0) : source]
        return common_length(reversed(before), reversed(tail)), source


class Archive:
    """The latest answers, since those of one data set or one service tend to be worded alike.

    Each salt has its own, because a guess that holds shows in the speed. They share one bound.
    """

    def __init__(self, longest_ngram: int) -> None:
        self._longest = longest_ngram
        #: The salt that was written to last comes last.
        self._answers: dict[str | None, tuple[list[int], _Ngrams]] = {}
        self._size = 0
        self._lock = threading.Lock()
        #: What the target has found likely while it wrote them. It has a bound of its own.
        self.scores = ScoreTable()

    def add(self, tokens: Sequence[int], new_tokens: int, salt: str | None = None) -> None:
        """Keeps an answer with the end of its prompt, so that its first words can be found too."""
        answer = [*tokens[-new_tokens - _LONGEST_MATCH :], _END_OF_ROW]
        with self._lock:
            text, ngrams = self._answers.pop(salt, ([], _Ngrams(self._longest)))
            text += answer
            self._answers[salt] = text, ngrams
            self._size += len(answer)
            while self._size > _ARCHIVED_TOKENS:
                self._halve_oldest()

    def match(self, tail: tuple[int, ...], salt: str | None) -> tuple[int, Iterator[int]]:
        with self._lock:
            if salt not in self._answers:
                return 0, iter(())
            text, ngrams = self._answers[salt]
            matched, source = ngrams.match(text, tail)
        following = (text[at] for at in range(source, len(text)))
        return matched, itertools.takewhile(_END_OF_ROW.__ne__, following)

    def clear(self) -> None:
        with self._lock:
            self._answers, self._size = {}, 0
            self.scores.clear()

    def _halve_oldest(self) -> None:
        """Drops much at once, since the index has to be built again."""
        salt, (text, _) = next(iter(self._answers.items()))
        kept = text[len(text) // 2 + 1 :]
        self._size -= len(text) - len(kept)
        if kept:
            self._answers[salt] = kept, _Ngrams(self._longest)
        else:
            del self._answers[salt]


class NgramIndex:
    """One row's lookup."""

    def __init__(
        self,
        longest_ngram: int = 3,
        source: Sequence[int] = (),
        archive: Archive | None = None,
        salt: str | None = None,
        vocabulary: int = sys.maxsize,
    ) -> None:
        """`source` is what an encoder has read, from which the decoder may copy as well."""
        self._vocabulary = vocabulary
        self._source = list(source)
        self._archive, self._salt = archive, salt
        self._ngrams = _Ngrams(longest_ngram)

    def guess(self, text: Sequence[int], path: Sequence[int]) -> Iterator[tuple[int, float]]:
        """Tokens to follow `text + path`, each with its chance of being right. It may never end."""
        text = [*self._source, *text] if self._source else text
        tail = (*text[-_LONGEST_MATCH:], *path[-_LONGEST_MATCH:])[-_LONGEST_MATCH:]
        matched, source = self._ngrams.match(text, tail)
        # A match that runs into the end of the text is a loop, and goes round again.
        copied = itertools.chain((text[at] for at in range(source, len(text))), path)
        matches: list[tuple[int, Iterator[int]]] = [(matched, itertools.cycle(copied))]
        if self._archive is not None:
            length, archived = self._archive.match(tail, self._salt)
            # The model's vocabulary may have shrunk since it wrote those answers.
            matches.append((length, itertools.takewhile(self._vocabulary.__gt__, archived)))
        matched, tokens = max(matches, key=lambda each: each[0])
        return zip(tokens if matched else (), map(_chance, itertools.count(matched)), strict=False)


def _chance(matched: int) -> float:
    """The longer a match has run, the likelier it is to go on: a third after one token."""
    return 0.95 * matched / (matched + 2)
