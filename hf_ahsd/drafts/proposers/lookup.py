"""Guesses that cost no pass: a prediction, n-gram matches, and what a grammar forces."""

import itertools
from collections.abc import Iterator

from hf_ahsd.engine.proposer import DraftPass, Proposer
from hf_ahsd.engine.sequence.proposal import Proposal
from hf_ahsd.engine.sequence.row import Row
from hf_ahsd.executor.tree import ROOT

_HOPELESS = 1e-4  # no pass is so cheap that it would take a guess with this chance
_FORCED = 0.95  # the text is certain, but the target may spell it with other tokens


class LookupProposer(Proposer):
    """One chain a round. A guess has no confidence, so only the exact rule keeps it."""

    def __init__(self, fixed_blocks: bool, ngrams: bool) -> None:
        self._ngrams = ngrams
        self._least_chance = 0.0 if fixed_blocks else _HOPELESS

    def propose(self, draft_pass: DraftPass) -> None:
        for proposal in draft_pass.frontiers:
            node, chance = ROOT, 1.0
            for token, probability in free_guesses(proposal, ROOT, self._ngrams):
                [node] = proposal.predict(node, [(token, probability)])
                chance *= proposal.estimator.acceptance_prob(probability)
                if proposal.is_leaf(node) or chance < self._least_chance:
                    break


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
