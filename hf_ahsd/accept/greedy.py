"""Acceptance under greedy decoding: accept, relax or correct."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from hf_ahsd.accept.policy import AcceptancePolicy, Candidates, Place, Verdict
from hf_ahsd.kernels.products import best_few
from hf_ahsd.runner.tree import ROOT
from hf_ahsd.sequence.budget import Loss
from hf_ahsd.sequence.proposal import Proposal
from hf_ahsd.sequence.row import Scores
from hf_ahsd.stats import Origin


@dataclass(frozen=True)
class GreedyPolicy(AcceptancePolicy):
    #: For the draft's probabilities. It changes none of its choices.
    temperature: float = 1.0

    def pick(self, places: Sequence[Place], scores: Scores) -> Candidates:
        final = scores.final if self.temperature == 1 else scores.final / self.temperature
        return Candidates(*best_few(final, self.choices))

    def accept(self, proposals: Sequence[Proposal]) -> list[list[Verdict]]:
        blocks = [[ROOT, *proposal.block] for proposal in proposals]
        edges: list[tuple[int, int]] = []  # each token, and the row of scores that judges it
        for proposal, nodes in zip(proposals, blocks, strict=True):
            tree, index = proposal.tree, {node: at for at, node in enumerate(nodes, len(edges))}
            edges.append((0, index[ROOT]))
            edges += [(tree.tokens[node], index[tree.parents[node]]) for node in nodes[1:]]
        table = torch.cat([proposal.scores for proposal in proposals])
        best, choices = table.max(-1)
        # Picked out as views, which takes no upload.
        flat, size = table.view(-1), table.shape[1]
        own = torch.stack([flat[parent * size + token] for token, parent in edges])
        columns = torch.stack([choices.float(), best, own], -1).tolist()  # one host sync
        found = (
            (choice, columns[parent][1] - score)
            for (choice, _, score), (_, parent) in zip(columns, edges, strict=True)
        )
        return [
            _Judge(proposal, {node: next(found) for node in nodes}).verdicts()
            for proposal, nodes in zip(proposals, blocks, strict=True)
        ]


class _Path(NamedTuple):
    """The best way to go on from a node."""

    #: The tokens that it gains, less the price of its near-ties.
    value: float
    #: The pending child that it goes through, or None if the target's own token comes next.
    child: int | None


class _Judge:
    """Finds the most valuable path through one block, in time linear in its size."""

    def __init__(self, proposal: Proposal, found: dict[int, tuple[float, float]]) -> None:
        self._proposal = proposal
        self._tree = proposal.tree
        #: The target's token after each node, and the regret of each node's own token.
        self._choice = {node: int(choice) for node, (choice, _) in found.items()}
        self._regret = {node: found[node][1] for node in proposal.block}
        # Where a constraint leaves no token at all, the difference of two infinities is NaN.
        self._regret.update({node: 0.0 for node in proposal.block if self._matches(node)})

    def verdicts(self) -> list[Verdict]:
        proposal = self._proposal
        verdicts = [self._keep(node, "bypassed") for node in proposal.bypassed_prefix]
        paths, node = self._best_paths(), proposal.tip
        while (child := paths[node].child) is not None:
            verdicts.append(self._keep(child, "accepted" if self._matches(child) else "relaxed"))
            node = child
        origin: Origin = "corrected" if proposal.pending_children(node) else "decoded"
        return [*verdicts, Verdict(node, self._choice[node], origin, self._agreement(node))]

    def _best_paths(self) -> dict[int, _Path]:
        prices = self._prices()
        paths: dict[int, _Path] = {}
        for node in reversed(prices):
            options = [_Path(1.0, None)]
            options += [
                _Path(1 + paths[child].value - prices[child], child)
                for child in self._proposal.pending_children(node)
                if child in prices and self._saves_a_pass(child, paths[child])
            ]
            paths[node] = max(options, key=lambda path: path.value)
        return paths

    def _saves_a_pass(self, node: int, onward: _Path) -> bool:
        """A mismatch is worth its loss only if the target goes on to agree with the draft."""
        return self._regret[node] == 0 or (onward.child is not None and self._matches(onward.child))

    def _prices(self) -> dict[int, float]:
        """What it costs to keep each node that can be reached, parents first."""
        proposal = self._proposal
        prices = {proposal.tip: 0.0}
        # The loss on the way to each node. That of this pass's audits has yet to reach the budget.
        audits = (self._regret[node] for node in proposal.bypassed_prefix)
        losses = {proposal.tip: functools.reduce(Loss.with_token, audits, Loss())}
        for node in proposal.pending:
            if (parent := self._tree.parents[node]) in prices:
                price = 0.0 if self._matches(node) else self._relaxing_price(node, losses[parent])
                if price < math.inf:
                    prices[node] = price
                    losses[node] = losses[parent].with_token(self._regret[node])
        return prices

    def _relaxing_price(self, node: int, planned: Loss) -> float:
        proposal, parent = self._proposal, self._tree.parents[node]
        row, prediction = proposal.row, proposal.predictions[parent]
        # Where the text ends is the target's decision alone.
        at_end = proposal.ends_text(node) or self._choice[parent] in row.end_tokens
        if at_end or prediction is None or prediction.confidence is None:
            return math.inf
        n = row.new_tokens + self._tree.depths[node] - len(proposal.bypassed_prefix)
        return row.budget.relaxing_price(self._regret[node], n, planned)

    def _matches(self, node: int) -> bool:
        return self._tree.tokens[node] == self._choice[self._tree.parents[node]]

    def _agreement(self, node: int) -> float:
        prediction = self._proposal.predictions.get(node)
        first = self._tree.tokens[prediction.candidates[0]] if prediction else None
        return float(first == self._choice[node])

    def _keep(self, node: int, origin: Origin) -> Verdict:
        parent, token = self._tree.parents[node], self._tree.tokens[node]
        regret = self._regret[node]
        return Verdict(parent, token, origin, self._agreement(parent), float(regret != 0), regret)
