"""Acceptance under sampling: speculative sampling along a chain."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_ahsd.method.gate import top_probability
from hf_ahsd.method.policy import Candidates, Verdict
from hf_ahsd.method.proposal import Proposal
from hf_ahsd.method.row import Row, Scores
from hf_ahsd.method.trust import DraftTrust
from hf_ahsd.stats import Origin
from hf_ahsd.tree import ROOT


@dataclass(frozen=True)
class SamplingPolicy:
    prior: DraftTrust

    def initial_trust(self) -> DraftTrust:
        return dataclasses.replace(self.prior)

    def random_stream(self, seed: int, device: torch.device) -> torch.Generator:
        return torch.Generator(device).manual_seed(seed)

    def pick(self, rows: Sequence[Row], scores: Scores) -> Candidates:
        distributions = scores.final.softmax(-1)
        usable = distributions[:, :1].isfinite()
        distributions = distributions.nan_to_num(1.0)
        draws = [
            torch.multinomial(distribution, 1, generator=row.generator)
            for row, distribution in zip(rows, distributions, strict=True)
        ]
        top = torch.where(usable, top_probability(scores.constrained)[:, None], math.nan)
        return Candidates(torch.stack(draws), top, distributions)

    def accept(
        self, proposals: Sequence[Proposal], scores: Sequence[Tensor]
    ) -> list[list[Verdict]]:
        outcomes = [_draw(proposal, rows) for proposal, rows in zip(proposals, scores, strict=True)]
        found = torch.nn.utils.rnn.pad_sequence(outcomes, batch_first=True).tolist()  # one sync
        return [
            _verdicts(proposal, int(kept), int(token), overlaps)
            for proposal, (kept, token, *overlaps) in zip(proposals, found, strict=True)
        ]


def _draw(proposal: Proposal, scores: Tensor) -> Tensor:
    """How many tokens are kept, the token after them, and each position's overlap of p and q."""
    chain, tree, generator = proposal.block, proposal.tree, proposal.row.generator
    p = scores.softmax(-1)
    q = torch.zeros_like(p)
    for at, node in enumerate([ROOT, *chain]):
        if (prediction := proposal.predictions.get(node)) is None:
            continue
        if prediction.distribution is None:  # a guess is a draw that was certain
            q[at, tree.tokens[prediction.candidates[0]]] = 1
        else:
            q[at] = prediction.distribution
    overlaps = torch.minimum(p, q).sum(-1)
    q[-1] = 0  # nothing was proposed after the chain, so its residual is p itself

    tokens = torch.tensor([tree.tokens[n] for n in chain], dtype=torch.long).to(p.device)[:, None]
    luck = torch.rand(tokens.shape, generator=generator, device=p.device)
    keeps = luck * q[:-1].gather(1, tokens) < p[:-1].gather(1, tokens)
    keeps[: len(proposal.bypassed_prefix)] = True
    kept = keeps.view(-1).cumprod(0).sum(0, keepdim=True)

    residual = (p[kept] - q[kept]).clamp(min=0)
    # Rounding can reject a token where p equals q, and then nothing is left over.
    residual = torch.where(residual.sum() > 0, residual, p[kept])
    token = torch.multinomial(residual[0], 1, generator=generator)
    return torch.cat([kept.float(), token.float(), overlaps])


def _verdicts(proposal: Proposal, kept: int, last: int, overlaps: list[float]) -> list[Verdict]:
    chain = proposal.block
    tokens = [*(proposal.tree.tokens[node] for node in chain[:kept]), last]
    origins: list[Origin] = ["bypassed"] * len(proposal.bypassed_prefix)
    origins += ["accepted"] * (kept - len(origins))
    origins.append("corrected" if kept < len(chain) else "decoded")
    verdicts = []
    for parent, token, origin, found in zip(
        [ROOT, *chain], tokens, origins, overlaps, strict=False
    ):
        prediction, overlap = proposal.predictions.get(parent), min(found, 1.0)
        charged = origin == "bypassed" or (prediction is not None and prediction.charged)
        verdicts.append(Verdict(parent, token, origin, overlap, 1 - overlap if charged else 0.0))
    return verdicts
