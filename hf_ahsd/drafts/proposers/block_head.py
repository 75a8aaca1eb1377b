"""Writes ahead with a block head: one pass for a round, and then a cheap step for each depth."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from hf_ahsd.drafts.heads.block_runner import BlockRunner
from hf_ahsd.drafts.proposers.predictions import record_predictions
from hf_ahsd.engine.proposer import DraftPass, Proposer
from hf_ahsd.engine.sequence.proposal import Proposal
from hf_ahsd.engine.sequence.row import Row
from hf_ahsd.executor.tree import ROOT
from hf_ahsd.support.devices import upload_ids


@dataclass
class _Block:
    """What the backbone has made of one row. The slot of a node's children is that node's depth."""

    #: [slots, hidden] and [slots, vocabulary]
    states: Tensor
    logits: Tensor
    #: What the Markov head passes on from each node to its children. The root's is under -1.
    memories: dict[int, Tensor] = field(default_factory=dict)


class BlockProposer(Proposer):
    """The scheduler asks for one depth after another, and so only for as much as pays."""

    def __init__(self, backbone: BlockRunner, device: torch.device) -> None:
        self._backbone, self._forward, self._device = backbone, backbone.head_forward, device
        self._blocks: dict[Row, _Block] = {}

    def admit(self, rows: Sequence[Row]) -> None:
        self._backbone.admit([row.as_new() for row in rows])

    def propose(self, draft_pass: DraftPass) -> None:
        frontiers = draft_pass.frontiers
        if starting := [proposal for proposal, nodes in frontiers.items() if nodes == [ROOT]]:
            self._write_blocks(starting)
        places = [(proposal, node) for proposal, nodes in frontiers.items() for node in nodes]
        logits, confidences = self._after(places)
        by_row = logits.split([len(nodes) for nodes in frontiers.values()])
        record_predictions(frontiers, by_row, self._device, confidences)

    def observe(self, proposals: Sequence[Proposal]) -> None:
        self._backbone.commit_accepted((each.row, each.row.tokens) for each in proposals)
        for proposal in proposals:
            self._blocks.pop(proposal.row, None)

    def release(self, row: Row) -> None:
        self._blocks.pop(row, None)
        self._backbone.release(row)

    def _write_blocks(self, proposals: Sequence[Proposal]) -> None:
        head, rows = self._forward.head, [proposal.row for proposal in proposals]
        states = torch.stack(self._backbone.forward([each.request([]) for each in proposals]))
        guessing = states[:, head.config.first_slot :]
        with self._forward.products(guessing.shape[:2].numel()):
            logits = self._forward.logits(guessing, rows)
        for row, own_states, own_logits in zip(rows, guessing, logits, strict=True):
            self._blocks[row] = _Block(own_states, own_logits)
            row.draft_passes += 1
        self.passes = self._backbone.passes

        if (markov := head.markov_head) is not None:
            memories = states.new_zeros(len(rows), markov.markov_w1.embedding_dim)
            if head.config.first_slot:  # a slot that guesses nothing still leaves its trace
                anchors = self._last_tokens([(proposal, ROOT) for proposal in proposals])
                _, memories = markov(states[:, 0], anchors, memories)
            for proposal, memory in zip(proposals, memories, strict=True):
                self._blocks[proposal.row].memories[proposal.tree.parents[ROOT]] = memory

    def _after(self, places: Sequence[tuple[Proposal, int]]) -> tuple[Tensor, Tensor | None]:
        """The logits after each node, and the head's own confidence there if it has one."""
        head = self._forward.head
        slots = [(self._blocks[each.row], each.tree.depths[node]) for each, node in places]
        logits = torch.stack([block.logits[depth] for block, depth in slots])
        if not (head.markov_head or head.candidate_selector or head.confidence_head):
            return logits, None
        states = torch.stack([block.states[depth] for block, depth in slots])
        previous = self._last_tokens(places)
        if head.markov_head is not None:
            logits += self._markov_bias(places, states, previous)
        if head.candidate_selector is not None:
            logits = head.candidate_selector(logits, states, previous)
        return logits, head.confidence(states, previous)

    def _markov_bias(
        self, places: Sequence[tuple[Proposal, int]], states: Tensor, previous: Tensor
    ) -> Tensor:
        markov, rows = self._forward.head.markov_head, [proposal.row for proposal, _ in places]
        before = [self._blocks[each.row].memories[each.tree.parents[node]] for each, node in places]
        latent, after = markov(states, previous, torch.stack(before))
        for (proposal, node), memory in zip(places, after, strict=True):
            self._blocks[proposal.row].memories[node] = memory
        with self._forward.products(len(places)):
            return self._forward.token_products(markov.markov_w2, latent[:, None], rows)[:, 0]

    def _last_tokens(self, places: Sequence[tuple[Proposal, int]]) -> Tensor:
        last = self._forward.head.config.vocab_size - 1  # the target's may have more padding
        tokens = [
            each.tree.tokens[node] if node != ROOT else each.text[-1] for each, node in places
        ]
        return upload_ids([min(token, last) for token in tokens], self._forward.device)
