"""Guesses from the target's own earlier scores, as in Token Recycling (arXiv 2408.08696).

A pass scores every node of its tree, the rejected ones too. What the target found likely after
some tokens is kept, and is offered when those tokens come again.
"""

import itertools
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

#: How many of the best tokens are taken from each node's scores.
RECYCLED_TOKENS = 8

#: The best tokens after one node, best first, and their probabilities.
Scores = tuple[Sequence[int], Sequence[float]]
#: The last three tokens before a position.
Context = tuple[int, int, int]

_ENTRIES_IN_A_GENERATION = 2**15  # about 15 MB
# Of the chance that is left, each kind of context gets this share: the last three tokens, the last
# two, the last one, and the one before that, which stands in where the last one is new.
_SHARES = (0.6, 0.5, 0.65, 0.4)
# Many tokens can follow a short context, so its entry has the scores of several nodes. By their
# number, these are their weights, the latest first.
_WEIGHTS = ((), (1.0,), (0.55, 0.45), (0.4, 0.33, 0.27), (0.33, 0.27, 0.22, 0.18))
_KEPT_IN_AN_ENTRY = len(_WEIGHTS) - 2  # beside the latest
# The rest goes to the tokens that the row's latest passes found likely anywhere.
_SHARE_OF_RECENT, _RECENT_TOKENS = 0.7, 24
_TAKEN_AS_RECENT, _KEPT_OF_RECENT = 4, 0.4  # from each node, and after each pass
_SMALLEST_PART = 0.5  # of the least claim; a smaller one is not added to a token's others
_PRIOR_HITS = 2.0
_MEMORY = 0.98  # about the last 50 verdicts count
_MOST_CHANCE = 0.95
_LEAST_CHANCE, _LEAST_WITH_A_CALL = 0.002, 0.03  # the call is that of a logits processor

_by_probability = operator.itemgetter(1)


class ScoreTable:
    """Scores by context. When the newer of its two generations is full, it drops the older.

    Threads may share it without a lock, since no entry ever changes.
    """

    def __init__(self) -> None:
        self.clear()

    def __len__(self) -> int:
        return len(self._newer) + len(self._older)

    def clear(self) -> None:
        self._newer: dict[Hashable, tuple[Scores, ...]] = {}
        self._older: dict[Hashable, tuple[Scores, ...]] = {}

    def find(self, scope: Hashable, context: Context) -> list[tuple[Scores, ...] | None]:
        """The entry for each kind of context."""
        newer, older = self._newer.get, self._older.get
        return [newer(key) or older(key) for key in _keys(scope, context)]

    def add(self, scope: Hashable, scored: Iterable[tuple[Context, Scores]]) -> None:
        if len(self._newer) >= _ENTRIES_IN_A_GENERATION:
            self._older, self._newer = self._newer, {}
        newer, older = self._newer, self._older
        for context, scores in scored:
            three, two, one, skipping = _keys(scope, context)
            newer[three] = newer[two] = latest = (scores,)
            for key in (one, skipping):
                newer[key] = latest + (newer.get(key) or older.get(key, ()))[:_KEPT_IN_AN_ENTRY]


def _keys(scope: Hashable, context: Context) -> tuple[Hashable, ...]:
    first, second, last = context
    return (scope, first, second, last), (scope, second, last), (scope, last), (scope, second, None)


class Trust:
    """How many hits some kind of guess has had, for each one that it claimed."""

    def __init__(self) -> None:
        self._hits = self._claimed = 0.0
        self.factor = 1.0

    def observe(self, claimed: float, is_hit: bool) -> None:
        self._hits = _MEMORY * self._hits + is_hit
        self._claimed = _MEMORY * self._claimed + claimed
        self.factor = (self._hits + _PRIOR_HITS) / (self._claimed + _PRIOR_HITS)

    def chance(self, claimed: float) -> float:
        return min(self.factor * claimed, _MOST_CHANCE)


class Recycler:
    """One row's use of a table."""

    def __init__(
        self, table: ScoreTable, salt: str | None, vocabulary: int, scores_one_by_one: bool = False
    ) -> None:
        #: A guess with less of a chance does not pay for what the host has to do for it.
        self.least_chance = _LEAST_WITH_A_CALL if scores_one_by_one else _LEAST_CHANCE
        # A guess that holds shows in the speed, and the vocabulary may have been cut since.
        self._table, self._scope, self._vocabulary = table, (salt, vocabulary), vocabulary
        self._recent: dict[int, float] = {}
        self._lately_likely: Scores = (), ()
        #: By the kind of the longest context that was found, and whether a draft has spoken there.
        self.trust: defaultdict[tuple[int, bool], Trust] = defaultdict(Trust)

    def guess(self, context: Context, least: float) -> tuple[int, list[tuple[int, float]]]:
        """The best kind of context that is known, and what may follow it, likeliest first.

        It leaves out the tokens that claim less than `least`.
        """
        sources: list[tuple[float, Scores]] = []
        left, kind = 1.0, len(_SHARES)
        for at, entry in enumerate(self._table.find(self._scope, context)):
            if entry is not None:
                share, kind = left * _SHARES[at], min(kind, at)
                left -= share
                for weight, scores in zip(_WEIGHTS[len(entry)], entry, strict=True):
                    sources.append((share * weight, scores))
        sources.append((left, self._lately_likely))

        claims: dict[int, float] = {}
        smallest = _SMALLEST_PART * least
        for share, (tokens, probabilities) in sources:
            for at, probability in enumerate(probabilities):
                if (claim := share * probability) < smallest:
                    break
                claims[tokens[at]] = claims.get(tokens[at], 0.0) + claim
        worthwhile = [each for each in claims.items() if each[1] >= least]
        return kind, sorted(worthwhile, key=_by_probability, reverse=True)

    def learn(self, contexts: Sequence[Context], tokens: np.ndarray, chances: np.ndarray) -> None:
        """Takes in a pass: each node's context, and its best tokens with their probabilities."""
        # The first is false of NaN. An output layer may have more rows than the embedding.
        is_usable = (chances[:, 0] > 0) & (tokens.max(1) < self._vocabulary)
        scored = zip(contexts, zip(tokens.tolist(), chances.tolist(), strict=True), strict=True)
        usable = list(itertools.compress(scored, is_usable.tolist()))
        self._table.add(self._scope, reversed(usable))  # so that the likeliest nodes weigh most

        recent = {token: _KEPT_OF_RECENT * weight for token, weight in self._recent.items()}
        for _, (own_tokens, probabilities) in usable:
            for token, probability in zip(
                own_tokens[:_TAKEN_AS_RECENT], probabilities, strict=False
            ):
                recent[token] = recent.get(token, 0.0) + probability
        ranked = sorted(recent, key=recent.__getitem__, reverse=True)
        self._recent = {token: recent[token] for token in ranked[: 2 * _RECENT_TOKENS]}
        scale, best = _SHARE_OF_RECENT / max(sum(recent.values()), 1.0), ranked[:_RECENT_TOKENS]
        self._lately_likely = best, [scale * recent[token] for token in best]
