"""Guesses that cost no pass: a prediction, n-grams, recycled scores, and what a grammar forces."""

import heapq
import itertools
from collections.abc import Iterator, Sequence

from hf_ahsd.engine.accept.rules import rules_of
from hf_ahsd.engine.proposer import DraftPass, Proposer
from hf_ahsd.engine.sequence.proposal import FreeGuesses, Proposal
from hf_ahsd.engine.sequence.row import Row

_FORCED = 0.95  # the text is certain, but the target may spell it with other tokens
_WEAK_CLAIM = 0.5  # that of a match of two tokens is just below it
_SELDOM_EXCEEDED = 0.25  # as the chance of a token after a guess, unless a copy goes on there
_SIZES_AT_ONE_PRICE = 4  # a price takes as long as a guess, and the planner trims the block anyway

#: Tokens to follow a node, each with the probability that it claims.
_Copy = Iterator[tuple[int, float]]


class LookupProposer(Proposer):
    """Adds straight to the blocks. A guess has no confidence, so only the exact rule keeps it."""

    def __init__(self, ngrams: bool) -> None:
        self._ngrams = ngrams

    def propose(self, draft_pass: DraftPass) -> None:
        for proposal, nodes in draft_pass.frontiers.items():
            _Growth(proposal, draft_pass, self._ngrams).grow_from(nodes)


class _Growth:
    """Grows one block best first, for as long as the likeliest guess is worth its price."""

    def __init__(self, proposal: Proposal, draft_pass: DraftPass, ngrams: bool) -> None:
        self._proposal, self._price, self._ngrams = proposal, draft_pass.price, ngrams
        self._branches = rules_of(proposal).choices > 1
        self._contexts = proposal.contexts()
        self._size, self._cap = len(proposal.block), draft_pass.width
        #: A heap of minus each guess's chance, its parent, and its token.
        self._offers: list[tuple[float, int, int]] = []
        #: A heap with a chance for each free place. A guess below the lowest can never get in.
        self._bar = [self._price(self._size)] * (self._cap - self._size)
        #: By parent and token: the copy that goes on after that guess.
        self._copies: dict[tuple[int, int], _Copy] = {}

    def grow_from(self, nodes: Sequence[int]) -> None:
        proposal = self._proposal
        if self._size >= self._cap:
            return
        for node in nodes if self._branches else nodes[-1:]:
            self._offer_after(node, proposal.acceptance_prob(node))
        while self._offers and self._size < self._cap:
            negated, parent, token = heapq.heappop(self._offers)
            if (1 + self._size) % _SIZES_AT_ONE_PRICE == 0 and -negated < self._price(self._size):
                return
            node = proposal.tree.add(parent, token)
            if node in proposal.pending or not self._is_allowed(node):
                continue
            proposal.pending[node] = -negated
            _, second, last = self._contexts[parent]
            self._contexts[node] = second, last, token
            self._size += 1
            if not self._branches:
                self._offers.clear()
            self._offer_after(node, -negated, self._copies.get((parent, token)))

    def _offer_after(self, node: int, reached: float, copy: _Copy | None = None) -> None:
        """`reached` is the chance that the target gets to the node."""
        proposal, row, bar = self._proposal, self._proposal.row, self._bar
        if (prediction := proposal.predictions.get(node)) is not None:
            # Lookup can be right only where the draft's tokens are not.
            reached -= sum(proposal.pending.get(child, 0.0) for child in prediction.candidates)
        if copy is None and reached * _SELDOM_EXCEEDED < bar[0] and node != proposal.tip:
            return
        if reached <= 0 or proposal.is_leaf(node):
            return

        recycled: list[tuple[int, float]] = []
        chances, trust = {}, None
        if row.recycler is not None:
            least = max(bar[0], row.recycler.least_chance) / reached
            kind, recycled = row.recycler.guess(self._contexts[node], least)
            trust = row.recycler.trust[kind, prediction is not None]
            chances = {token: trust.chance(claimed) for token, claimed in recycled}

        copy = copy or free_guesses(proposal, node, self._ngrams)
        if (copied := next(copy, None)) is not None:
            token, claimed = copied
            if claimed < _WEAK_CLAIM and recycled and recycled[0][0] != token:
                copied = token, claimed**2
            own = row.lookup_estimator.acceptance_prob(copied[1])
            chances = {other: (1 - own) * chance for other, chance in chances.items()}
            chances[token] = chances.get(token, 0.0) + own
            self._copies[node, token] = copy

        proposal.free_guesses[node] = FreeGuesses(copied, recycled, trust)
        for token, own in chances.items():
            if (chance := reached * own) >= bar[0]:
                heapq.heappush(self._offers, (-chance, node, token))
                if self._branches:
                    heapq.heapreplace(bar, chance)

    def _is_allowed(self, node: int) -> bool:
        proposal, guide = self._proposal, self._proposal.row.guide
        return guide is None or guide.accepts(proposal.text, proposal.tree.path(node))


def free_guesses(proposal: Proposal, node: int, ngrams: bool) -> Iterator[tuple[int, float]]:
    """Tokens to follow the node, each with its chance of being right. It may never end."""
    row, text, path = proposal.row, proposal.text, proposal.tree.path(node)
    if (guide := row.guide) is None:
        yield from _copied(row, text, path, ngrams)
        return
    while True:
        guesses = [(token, _FORCED) for token in guide.forced(text, path)]
        if not guesses:
            first = itertools.islice(_copied(row, text, path, ngrams), 1)
            guesses = [each for each in first if guide.accepts(text, [*path, each[0]])]
        if not guesses:
            return
        yield from guesses
        path += [token for token, _ in guesses]


def _copied(
    row: Row, text: list[int], path: list[int], ngrams: bool
) -> Iterator[tuple[int, float]]:
    """Guesses from the prediction or from lookup, whichever has the likelier first one."""
    sources = [row.prediction.guess(text, path)] if row.prediction else []
    sources += [row.lookup.guess(text, path)] if ngrams else []
    started = [(first, source) for source in sources if (first := next(source, None))]
    if started:
        first, source = max(started, key=lambda each: each[0][1])
        yield first
        yield from source
