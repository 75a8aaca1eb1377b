"""Writes ahead with a draft model."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from hf_ahsd.drafts.proposers.lookup import free_guesses
from hf_ahsd.drafts.proposers.predictions import record_predictions
from hf_ahsd.engine.proposer import DraftPass, Proposer
from hf_ahsd.engine.sequence.proposal import Proposal
from hf_ahsd.engine.sequence.row import Row
from hf_ahsd.executor.runners.base import ModelRunner

_GUESS_WORTH_READING = 0.1  # a token adds about a tenth to the cost of a draft pass


@dataclass
class ModelProposer(Proposer):
    """Spare width in a pass goes to free guesses, so that copied or forced text takes no step."""

    _draft: ModelRunner
    _lookup: bool
    _device: torch.device

    def admit(self, rows: Sequence[Row]) -> None:
        self._draft.admit([row.as_new() for row in rows])

    def propose(self, draft_pass: DraftPass) -> None:
        reads = {
            proposal: nodes + self._guesses(proposal, nodes[0], draft_pass.width - len(nodes))
            for proposal, nodes in draft_pass.frontiers.items()
        }
        read = self._draft.forward([proposal.request(nodes) for proposal, nodes in reads.items()])
        record_predictions(reads, read, self._device)
        self.passes = self._draft.passes
        for proposal in reads:
            proposal.row.draft_passes += 1

    def observe(self, proposals: Sequence[Proposal]) -> None:
        self._draft.commit_accepted((each.row, each.row.tokens) for each in proposals)

    def release(self, row: Row) -> None:
        self._draft.release(row)

    def _guesses(self, proposal: Proposal, node: int, limit: int) -> list[int]:
        limit = min(limit, proposal.max_depth - proposal.tree.depths[node] - 1)
        if limit <= 0 or not self._draft.reads_chains:
            return []
        tokens, chance = [], proposal.acceptance_prob(node)
        guesses = free_guesses(proposal, node, self._lookup)
        for token, probability in itertools.islice(guesses, limit):
            chance *= probability
            if chance < _GUESS_WORTH_READING:
                break
            tokens.append(token)
        return proposal.tree.add_chain(tokens, node)
