"""The one rule: a guess is kept if it is the target's choice, or a near-tie within the budget.

Under sampling, the target's choice is its best token once the row's noise is added to its scores.
That is a true sample whatever was proposed, so trees are grown and judged as under greedy decoding.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hf_ahsd.engine.sequence.budget import Loss
from hf_ahsd.engine.sequence.proposal import Proposal
from hf_ahsd.engine.sequence.recycling import RECYCLED_TOKENS
from hf_ahsd.executor.tree import ROOT
from hf_ahsd.kernels.products import best_few, best_one
from hf_ahsd.stats import Origin

_PRICE_OF_A_TIE = 0.01  # in tokens, so that the target's own comes first
_TOKENS_PER_NAT = 0.4  # so that even the widest near-tie is worth the one token that it gains
_REGRET_OF_A_CUT_TOKEN = 10.0  # a bypassed one may lie outside the target's top-k or top-p


class Verdict(NamedTuple):
    """One position. A row's verdicts follow one path: bypassed, kept, then the target's own."""

    #: The node that the token follows.
    parent: int
    token: int
    origin: Origin
    #: That of the proposer's first choice here, whether or not it was kept.
    first_regret: float = math.inf
    regret: float = 0.0
    doubt: float = 0.0


class _Finding(NamedTuple):
    """What the target says after one node."""

    choice: int
    #: The best score.
    score: float
    #: Minus the log of its top probability, before any processor.
    doubt: float


def judge(proposals: Sequence[Proposal]) -> list[list[Verdict]]:
    """Judge each block by the scores that the target gave it, in one read from the device."""
    if not proposals:
        return []
    measured = _read([_measure(proposal) for proposal in proposals])
    verdicts = []
    for proposal, (choices, scores, own, *likeliest) in zip(proposals, measured, strict=True):
        nodes, doubts = [ROOT, *proposal.block], np.zeros_like(scores)
        if likeliest:
            _recycle(proposal, *likeliest)
            with np.errstate(all="ignore"):  # a pass may give NaN
                doubts = -np.log(likeliest[1][:, 0])
        columns = choices.astype(int).tolist(), scores.tolist(), doubts.tolist()
        findings = dict(zip(nodes, map(_Finding, *columns), strict=True))
        by_child = dict(zip((child for _, child in _edges(proposal)), own.tolist(), strict=True))
        verdicts.append(_Judge(proposal, findings, by_child).verdicts())
    return verdicts


def recycle_scores(proposals: Sequence[Proposal]) -> None:
    """For rows that are judged a column at a time. `judge` does this for the others."""
    if recycling := [each for each in proposals if each.row.recycler and not each.is_padding]:
        likeliest = _read([best_few(each.logits, RECYCLED_TOKENS) for each in recycling])
        for proposal, (tokens, probabilities) in zip(recycling, likeliest, strict=True):
            _recycle(proposal, tokens, probabilities)


def choose(places: Sequence[tuple[Proposal, int]], scores: Tensor) -> list[int]:
    """The target's own token after each node, for rows that are judged a column at a time."""
    rows = zip(places, scores, strict=True)
    best, tokens = torch.cat(
        [each.with_noise([node], row[None]) for (each, node), row in rows]
    ).max(-1)
    choices, peaks = torch.stack([tokens.float(), best]).tolist()
    for (proposal, _), peak in zip(places, peaks, strict=True):
        _check_sample(proposal, peak)
    return list(map(int, choices))


def exact_verdict(proposal: Proposal, node: int, token: int) -> Verdict:
    """The verdict when the target's own token follows the node."""
    prediction = proposal.predictions.get(node)
    agrees = prediction is not None and proposal.tree.tokens[prediction.candidates[0]] == token
    origin: Origin = "corrected" if proposal.pending_children(node) else "decoded"
    if proposal.pending_child(node, token) is not None:
        origin = "accepted"
    return Verdict(node, token, origin, 0.0 if agrees else math.inf)


def _edges(proposal: Proposal) -> list[tuple[int, int]]:
    """Each candidate after a node of the block, with that node's place in the scores."""
    predictions = map(proposal.predictions.get, [ROOT, *proposal.block])
    return [(at, child) for at, each in enumerate(predictions) if each for child in each.candidates]


def _measure(proposal: Proposal) -> list[Tensor]:
    """Each node's choice and its score, and each edge's score.

    Each node's likeliest tokens and their probabilities follow, if the row has a use for them.
    """
    row, logits = proposal.row, proposal.logits
    scores = proposal.with_noise([ROOT, *proposal.block], proposal.scores)
    likeliest = None
    if row.recycler is not None or row.budget.max_divergence:
        likeliest = best_few(logits, 1 if row.recycler is None else RECYCLED_TOKENS)
    best, choices = best_one(scores, likeliest if scores is logits else None)
    # Picked out as views, which takes no upload.
    own = [scores[at, proposal.tree.tokens[child], None] for at, child in _edges(proposal)]
    return [choices, best, torch.cat(own) if own else best[:0], *(likeliest or ())]


def _read(groups: Sequence[Sequence[Tensor]]) -> list[list[np.ndarray]]:
    """All the tensors on the host, in one transfer. Ids are exact in fp32 up to 16 million."""
    tensors = [tensor for group in groups for tensor in group]
    numbers = torch.cat([tensor.flatten() for tensor in tensors]).cpu().numpy()
    ends = itertools.accumulate(tensor.numel() for tensor in tensors)
    arrays = (
        numbers[end - tensor.numel() : end].reshape(tensor.shape)
        for tensor, end in zip(tensors, ends, strict=True)
    )
    return [[next(arrays) for _ in group] for group in groups]


def _recycle(proposal: Proposal, tokens: np.ndarray, probabilities: np.ndarray) -> None:
    if (recycler := proposal.row.recycler) is not None:
        recycler.learn(list(proposal.contexts().values()), tokens.astype(int), probabilities)


def _check_sample(proposal: Proposal, best_score: float) -> None:
    if proposal.row.noise is not None and not math.isfinite(best_score):
        with proposal.row.guarded():
            raise RuntimeError(
                "There is nothing to sample: the scores hold NaN, or allow no token."
            )


class _Path(NamedTuple):
    """The best way to go on from a node."""

    #: The tokens that it gains, less the price of its near-ties.
    value: float
    #: The pending child that it goes through, or None if the target's own token comes next.
    child: int | None


class _Judge:
    """Finds the most valuable path through one block, in time linear in its size."""

    def __init__(
        self, proposal: Proposal, findings: dict[int, _Finding], scores: dict[int, float]
    ) -> None:
        self._proposal, self._tree, self._findings = proposal, proposal.tree, findings
        # Where a constraint leaves no token at all, the difference of two infinities is NaN.
        self._regrets = {
            node: 0.0 if self._matches(node) else self._finding_for(node).score - score
            for node, score in scores.items()
        }

    def verdicts(self) -> list[Verdict]:
        proposal = self._proposal
        verdicts = [self._keep(node, "bypassed") for node in proposal.bypassed_prefix]
        paths, node = self._best_paths(), proposal.tip
        while (child := paths[node].child) is not None:
            verdicts.append(self._keep(child, "accepted" if self._matches(child) else "relaxed"))
            node = child
        origin: Origin = "corrected" if proposal.pending_children(node) else "decoded"
        return [*verdicts, self._verdict(node, self._findings[node].choice, origin, 0.0)]

    def _best_paths(self) -> dict[int, _Path]:
        prices = self._prices()
        paths: dict[int, _Path] = {}
        for node in reversed(prices):
            options = [_Path(1.0, None)]
            options += [
                _Path(1 + paths[child].value - prices[child], child)
                for child in self._proposal.pending_children(node)
                if child in prices
            ]
            paths[node] = max(options, key=lambda path: path.value)
        return paths

    def _prices(self) -> dict[int, float]:
        """What it costs to keep each node that can be reached, parents first."""
        proposal = self._proposal
        prices = {proposal.tip: 0.0}
        # The loss on the way to each node. That of this pass's audits has yet to reach the budget.
        audits = map(self._regret_if_kept, proposal.bypassed_prefix)
        losses = {proposal.tip: functools.reduce(Loss.with_token, audits, Loss())}
        for node in proposal.pending:
            if (parent := self._tree.parents[node]) in prices:
                price = 0.0 if self._matches(node) else self._near_tie_price(node, losses[parent])
                if price < math.inf:
                    prices[node] = price
                    losses[node] = losses[parent].with_token(self._regret_if_kept(node))
        return prices

    def _near_tie_price(self, node: int, planned: Loss) -> float:
        proposal, row = self._proposal, self._proposal.row
        prediction = proposal.predictions.get(self._tree.parents[node])
        if prediction is None or prediction.confidence is None or node not in prediction.candidates:
            return math.inf
        # Where the text ends is the target's decision alone.
        if proposal.ends_text(node) or self._finding_for(node).choice in row.end_tokens:
            return math.inf
        n = row.new_tokens + self._tree.depths[node] - len(proposal.bypassed_prefix)
        if not row.budget.keeps(regret := self._regrets[node], n, planned) or self._repeats(node):
            return math.inf
        return _PRICE_OF_A_TIE + _TOKENS_PER_NAT * regret

    def _repeats(self, node: int) -> bool:
        """A small draft leans towards what has been said, and kept near-ties would add that up."""
        proposal = self._proposal
        prompt_length = len(proposal.row.tokens) - proposal.row.new_tokens
        answer = proposal.text[prompt_length:] + self._tree.path(node)
        return len(answer) > 2 and (answer[-2], answer[-1]) in itertools.pairwise(answer[:-1])

    def _finding_for(self, node: int) -> _Finding:
        return self._findings[self._tree.parents[node]]

    def _matches(self, node: int) -> bool:
        return self._tree.tokens[node] == self._finding_for(node).choice

    def _regret_if_kept(self, node: int) -> float:
        regret = self._regrets.get(node, 0.0)  # a free guess has none, and is kept only if right
        return regret if math.isfinite(regret) else _REGRET_OF_A_CUT_TOKEN

    def _keep(self, node: int, origin: Origin) -> Verdict:
        parent, token = self._tree.parents[node], self._tree.tokens[node]
        return self._verdict(parent, token, origin, self._regret_if_kept(node))

    def _verdict(self, parent: int, token: int, origin: Origin, regret: float) -> Verdict:
        finding, prediction = self._findings[parent], self._proposal.predictions.get(parent)
        if not self._proposal.ends_text(parent):
            _check_sample(self._proposal, finding.score)
        first = self._regrets[prediction.candidates[0]] if prediction else math.inf
        return Verdict(parent, token, origin, first, regret, finding.doubt)
