"""The refining check under sampling: speculative sampling along a chain."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hf_ahsd.method.proposal import Proposal
from hf_ahsd.method.verdict import Verdict
from hf_ahsd.stats import Origin


def judge_sampled(proposals: Sequence[Proposal], scores: Sequence[Tensor]) -> list[list[Verdict]]:
    """`scores` has, for each proposal, a row for its text and then one for each of its paths."""
    outcomes = [_draw(proposal, rows) for proposal, rows in zip(proposals, scores, strict=True)]
    found = torch.nn.utils.rnn.pad_sequence(outcomes, batch_first=True).tolist()  # one host sync
    return [
        _verdicts(proposal, int(kept), int(token), overlaps)
        for proposal, (kept, token, *overlaps) in zip(proposals, found, strict=True)
    ]


def _draw(proposal: Proposal, scores: Tensor) -> Tensor:
    """How many tokens are kept, the token after them, and each position's overlap of p and q."""
    paths, generator = proposal.paths, proposal.row.generator
    p = scores.softmax(-1)
    q = torch.zeros_like(p)
    for at, path in enumerate([(), *paths]):
        if (reading := proposal.readings.get(path)) is None:
            continue
        if reading.distribution is None:  # a lookup guess is a draw that was certain
            q[at, reading.choices[0][0]] = 1
        else:
            q[at] = reading.distribution
    overlaps = torch.minimum(p, q).sum(-1)
    q[-1] = 0  # nothing was proposed after the chain, so its residual is p itself

    tokens = torch.tensor([path[-1] for path in paths], dtype=torch.long).to(p.device)[:, None]
    luck = torch.rand(tokens.shape, generator=generator, device=p.device)
    keeps = luck * q[:-1].gather(1, tokens) < p[:-1].gather(1, tokens)
    keeps[: len(proposal.stem)] = True
    kept = keeps.view(-1).cumprod(0).sum(0, keepdim=True)

    residual = (p[kept] - q[kept]).clamp(min=0)
    # Rounding can reject a token where p equals q, and then nothing is left over.
    residual = torch.where(residual.sum() > 0, residual, p[kept])
    token = torch.multinomial(residual[0], 1, generator=generator)
    return torch.cat([kept.float(), token.float(), overlaps])


def _verdicts(proposal: Proposal, kept: int, last: int, overlaps: list[float]) -> list[Verdict]:
    paths = proposal.paths
    chain = paths[kept - 1] if kept else ()
    origins: list[Origin] = ["bypassed"] * len(proposal.stem)
    origins += ["accepted"] * (kept - len(origins))
    origins.append("corrected" if kept < len(paths) else "decoded")
    verdicts = []
    for at, (token, origin) in enumerate(zip((*chain, last), origins, strict=True)):
        reading = proposal.readings.get(chain[:at])
        charged = origin == "bypassed" or (reading is not None and reading.gated)
        overlap = min(overlaps[at], 1.0)
        verdicts.append(Verdict(token, origin, overlap, 1 - overlap if charged else 0.0))
    return verdicts
