"""Turns the draft's logits into candidates, with one host sync for the whole batch."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from hf_ahsd.method.gate import confidence_of
from hf_ahsd.method.proposal import Proposal, Reading
from hf_ahsd.method.scoring import score
from hf_ahsd.models.cache import Path


def take_readings(
    requests: Sequence[tuple[Proposal, list[Path]]], logits: Tensor, choices: int
) -> None:
    """Record a reading after each path. `logits` has one row per path, in order.

    A position where the draft has nothing usable to say, such as NaN, gets no reading.
    """
    usable = logits.amax(-1).isfinite()
    logits = torch.where(usable[:, None], logits, 0.0)
    pieces = logits.split([len(paths) for _, paths in requests])
    scored = [score(*request, piece) for request, piece in zip(requests, pieces, strict=True)]
    places = [(proposal, path) for proposal, paths in requests for path in paths]
    distributions = torch.cat([final for _, final in scored]).softmax(-1)

    sampling = requests[0][0].row.generator is not None
    if sampling:
        usable &= distributions[:, 0].isfinite()
        distributions = distributions.nan_to_num(1.0)
        probabilities = confidence_of(torch.cat([constrained for constrained, _ in scored]))[
            :, None
        ]
        tokens = torch.stack(
            [
                torch.multinomial(distribution, 1, generator=proposal.row.generator)
                for (proposal, _), distribution in zip(places, distributions, strict=True)
            ]
        )
    else:
        probabilities, tokens = distributions.topk(min(choices, logits.shape[-1]))
    probabilities = torch.where(usable[:, None], probabilities, math.nan)

    # Ids are exact in fp32 up to 16 million, so one transfer carries both.
    table = torch.stack([tokens.float(), probabilities], -1).tolist()
    for at, ((proposal, path), line) in enumerate(zip(places, table, strict=True)):
        if found := [(int(token), chance) for token, chance in line if chance > 0]:
            drawn_from = distributions[at] if sampling else None
            proposal.readings[path] = Reading(found, found[0][1], drawn_from)
