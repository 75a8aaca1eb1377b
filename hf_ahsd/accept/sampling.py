"""Sampling along a drawn chain, with block verification (Sun et al., arXiv 2403.10444)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from hf_ahsd.accept.gate import top_probability
from hf_ahsd.accept.policy import AcceptancePolicy, Candidates, Place, Verdict
from hf_ahsd.runner.tree import ROOT
from hf_ahsd.sequence.proposal import Proposal
from hf_ahsd.sequence.row import Scores
from hf_ahsd.stats import Origin


class SamplingPolicy(AcceptancePolicy):
    def pick(self, places: Sequence[Place], scores: Scores) -> Candidates:
        distributions = scores.final.softmax(-1)
        usable = distributions[:, :1].isfinite()
        distributions = distributions.nan_to_num(1.0)
        for proposal, _ in places:
            proposal.is_drawn = True
        top = torch.where(usable, top_probability(scores.constrained)[:, None], math.nan)
        pairs = zip(places, distributions, strict=True)
        tokens = torch.stack([q.multinomial(1, generator=at.row.generator) for (at, _), q in pairs])
        return Candidates(tokens, top, distributions)

    def accept(self, proposals: Sequence[Proposal]) -> list[list[Verdict]]:
        outcomes = [_draw(proposal) for proposal in proposals]
        found = torch.nn.utils.rnn.pad_sequence(outcomes, batch_first=True).tolist()  # one sync
        return [
            _verdicts(proposal, int(kept), int(token), overlaps)
            for proposal, (kept, token, *overlaps) in zip(proposals, found, strict=True)
        ]


def _draw(proposal: Proposal) -> Tensor:
    """How many tokens are kept, the token after them, and each position's overlap of p and q."""
    chain, tree, generator = proposal.block, proposal.tree, proposal.row.generator
    p = proposal.scores.softmax(-1)
    q = torch.zeros_like(p)
    for at, node in enumerate([ROOT, *chain]):
        if (prediction := proposal.predictions.get(node)) is None:
            continue
        if prediction.distribution is None:  # a guess is a draw that was certain
            q[at, tree.tokens[prediction.candidates[0]]].fill_(1)
        else:
            q[at] = prediction.distribution
    overlaps = torch.minimum(p, q).sum(-1)
    q[-1] = 0  # nothing was proposed after the chain, so its residual is p itself

    # Picked out as views, which takes no upload. The last is there for an empty chain.
    tokens = [*(tree.tokens[node] for node in chain), 0]
    ours, theirs = (torch.stack([each[at, t] for at, t in enumerate(tokens)]) for each in (p, q))
    drawn = (ours / theirs)[:-1].nan_to_num(0.0)
    drawn[: len(proposal.bypassed_prefix)] = 1
    survivals = _survivals(drawn)
    residuals = (survivals[:, None] * p - q).clamp(min=0)
    # Each prefix is tried on its own, so a likely token can make up for an unlikely one before it.
    mass, luck = residuals.sum(-1), torch.rand(len(p), generator=generator, device=p.device)
    passes = (luck * (mass + 1 - survivals) < mass) | (survivals == 1)
    kept = (passes * torch.arange(len(p), device=p.device)).amax(0, keepdim=True)

    residual = residuals[kept]
    # Rounding can reject a token where p equals q, and then nothing is left over.
    residual = torch.where(residual.sum() > 0, residual, p[kept])
    token = kept
    with proposal.row.guarded():  # the scores may hold NaN, or allow no token
        token = torch.multinomial(residual[0], 1, generator=generator)
    return torch.cat([kept.float(), token.float(), overlaps])


def _survivals(ratios: Tensor) -> Tensor:
    """w[0] = 1 and w[i] = min(w[i - 1] * ratios[i - 1], 1): the chance that a prefix is kept."""
    # In logs that is a walk that cannot rise above 0, or the free walk less its highest point yet.
    walk = torch.nn.functional.pad(ratios.log().clamp(-80, 80), (1, 0)).cumsum(0)
    possible = torch.nn.functional.pad(ratios > 0, (1, 0), value=True).cumprod(0)
    # Not `cummax`, which MPS lacks in older torch. The walk starts at 0, so zeros change no peak.
    peaks = walk.expand(len(walk), -1).tril().amax(1)
    return (walk - peaks).exp() * possible


def _verdicts(proposal: Proposal, kept: int, last: int, overlaps: list[float]) -> list[Verdict]:
    chain = proposal.block
    tokens = [*(proposal.tree.tokens[node] for node in chain[:kept]), last]
    origins: list[Origin] = ["bypassed"] * len(proposal.bypassed_prefix)
    origins += ["accepted"] * (kept - len(origins))
    origins.append("corrected" if kept < len(chain) else "decoded")
    verdicts = []
    for parent, token, origin, mass in zip([ROOT, *chain], tokens, origins, overlaps, strict=False):
        prediction, overlap = proposal.predictions.get(parent), min(mass, 1.0)
        charged = origin == "bypassed" or (prediction is not None and prediction.charged)
        verdicts.append(Verdict(parent, token, origin, overlap, 1 - overlap if charged else 0.0))
    return verdicts
