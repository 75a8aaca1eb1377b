"""Drafting with no draft model, from n-gram matches in the context."""

from hf_ahsd.method.proposer import DraftPass, Proposer
from hf_ahsd.tree import ROOT

_HOPELESS = 1e-4  # no pass is so cheap that it would take a guess with this chance


class LookupProposer(Proposer):
    """One chain a round. A guess has no confidence, so only the exact rule keeps it."""

    def __init__(self, fixed_blocks: bool) -> None:
        self._least_chance = 0.0 if fixed_blocks else _HOPELESS

    def propose(self, draft_pass: DraftPass) -> None:
        for proposal in draft_pass.frontiers:
            row, node, chance = proposal.row, ROOT, 1.0
            for token, probability in row.lookup.guess(proposal.text, ()):
                [node] = proposal.predict(node, [(token, probability)])
                chance *= row.trust.acceptance_prob(probability)
                if proposal.is_leaf(node) or chance < self._least_chance:
                    break
