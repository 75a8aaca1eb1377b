"""Sampling with trees: draft and target draw with the same Gumbel noise.

The best token of `log p + noise` is a sample of p, whatever was proposed. The draft's best few
under that noise are draws without replacement, and mostly hold the target's. So a tree can be grown
and pruned by its worth, as under greedy decoding, and no choice of the draft can bias a sample.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from hf_ahsd.accept.gate import top_probability
from hf_ahsd.accept.policy import AcceptancePolicy, Candidates, Place, Verdict, exact_verdict
from hf_ahsd.runner.tree import ROOT
from hf_ahsd.sequence.proposal import Proposal
from hf_ahsd.sequence.row import Scores

ByPlace = dict[Place, float]


class CoupledPolicy(AcceptancePolicy):
    def pick(self, places: Sequence[Place], scores: Scores) -> Candidates:
        final = scores.final
        best = _perturbed(places, final).softmax(-1).topk(min(self.choices, final.shape[-1]))
        # A token may bypass only if nothing so far has depended on its noise.
        gated = [_position(*place) >= place[0].row.noise.unseen_from for place in places]
        confidences = top_probability(scores.constrained)
        return Candidates(best.indices, best.values, final.softmax(-1), confidences, gated)

    def choose(self, places: Sequence[Place], scores: Tensor) -> list[int]:
        return list(map(_checked, places, _draws(places, scores).tolist()))

    def accept(self, proposals: Sequence[Proposal]) -> list[list[Verdict]]:
        places = [(each, node) for each in proposals for node in (ROOT, *each.block)]
        table = torch.cat([proposal.scores for proposal in proposals])
        distances = {
            place: (table[at].softmax(-1) - q).abs().sum(0, keepdim=True) / 2
            for at, place in enumerate(places)
            if (q := _charged_distribution(*place)) is not None
        }
        found = torch.cat([_draws(places, table), *distances.values()]).tolist()  # one host sync
        tokens = dict(zip(places, found, strict=False))
        charges = dict(zip(distances, found[len(places) :], strict=True))
        return [_verdicts(proposal, tokens, charges) for proposal in proposals]


def _position(proposal: Proposal, node: int) -> int:
    return len(proposal.text) + proposal.tree.depths[node]


def _perturbed(places: Sequence[Place], scores: Tensor) -> Tensor:
    noise = [
        each.row.noise.at(_position(each, node), len(each.text), scores[0], each.row.generator)
        for each, node in places
    ]
    return scores + torch.stack(noise)


def _draws(places: Sequence[Place], scores: Tensor) -> Tensor:
    """Each place's token as a float, or NaN where there is no distribution to draw from."""
    best, tokens = _perturbed(places, scores).max(-1)
    return torch.where(best.isfinite(), tokens.float(), math.nan)


def _checked(place: Place, token: float) -> int:
    if not math.isnan(token):
        return int(token)
    with place[0].row.guarded():
        raise RuntimeError("There is nothing to sample: the scores hold NaN, or allow no token.")
    return 0


def _charged_distribution(proposal: Proposal, node: int) -> Tensor | None:
    """The draft's distribution after a node, if the gate let its draw through."""
    prediction = proposal.predictions.get(node)
    is_bypassed = proposal.tree.depths[node] < len(proposal.bypassed_prefix)
    return prediction.distribution if prediction and (is_bypassed or prediction.charged) else None


def _verdicts(proposal: Proposal, tokens: ByPlace, charges: ByPlace) -> list[Verdict]:
    tree, verdicts = proposal.tree, []
    for node in proposal.bypassed_prefix:
        charge = charges[proposal, parent := tree.parents[node]]
        verdicts.append(Verdict(parent, tree.tokens[node], "bypassed", 1 - charge, charge))
    at: int | None = proposal.tip
    while at is not None:
        verdict = exact_verdict(proposal, at, _checked((proposal, at), tokens[proposal, at]))
        verdicts.append(verdict._replace(divergence=charges.get((proposal, at), 0.0)))
        at = proposal.pending_child(at, verdict.token)
    if proposal.tip in proposal.predictions:
        proposal.row.noise.mark_seen()
    return verdicts
