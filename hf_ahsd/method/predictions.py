"""Turns a draft's logits into predictions, with one host sync for the whole batch."""

import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from hf_ahsd.method.policy import AcceptancePolicy
from hf_ahsd.method.proposal import Proposal
from hf_ahsd.method.row import Scores
from hf_ahsd.method.scoring import score

#: A gate's own measure of confidence, from a text and the scores that follow it.
Confidence = Callable[[Sequence[int], Tensor], float]


def record_predictions(
    reads: Mapping[Proposal, Sequence[int]],
    logits: Tensor,
    policy: AcceptancePolicy,
    confidence: Confidence | None,
) -> None:
    """Record a prediction after each node. `logits` has one row per node, in order.

    A position where the draft has nothing usable to say, such as NaN, gets none.
    """
    usable = logits.amax(-1, keepdim=True).isfinite()
    pieces = torch.where(usable, logits, 0.0).split([len(nodes) for nodes in reads.values()])
    by_row = [score(*read, piece) for read, piece in zip(reads.items(), pieces, strict=True)]
    scores = by_row[0]
    if len(by_row) > 1:
        scores = Scores(*map(torch.cat, zip(*by_row, strict=True)))
    places = [(proposal, node) for proposal, nodes in reads.items() for node in nodes]
    tokens, probabilities, drawn_from = policy.pick([each.row for each, _ in places], scores)

    # Ids are exact in fp32 up to 16 million, so one transfer carries both.
    table = torch.stack([tokens.float(), torch.where(usable, probabilities, math.nan)], -1).tolist()
    for at, ((proposal, node), line) in enumerate(zip(places, table, strict=True)):
        choices = [(int(token), probability) for token, probability in line if probability > 0]
        sureness = line[0][1]
        if choices and confidence is not None:
            sureness = confidence(proposal.text_through(node), scores.constrained[at])
        proposal.predict(node, choices, sureness, None if drawn_from is None else drawn_from[at])
