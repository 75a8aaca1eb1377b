"""Turns a draft's logits into predictions, with one host sync for the whole batch."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from hf_ahsd.engine.accept.rules import rules_of
from hf_ahsd.engine.sequence.proposal import Proposal
from hf_ahsd.kernels.products import best_few


def record_predictions(
    reads: Mapping[Proposal, Sequence[int]],
    logits: Sequence[Tensor],
    device: torch.device,
    confidences: Tensor | None = None,
) -> None:
    """Record a prediction after each node, from each row's logits: [its nodes, vocabulary].

    A position where the draft has nothing usable to say, such as NaN, gets none. A draft may bring
    `confidences` of its own, with one for each of all these nodes.
    """
    scores, rankings = [], []
    for (proposal, nodes), own in zip(reads.items(), logits, strict=True):
        scores.append(_processed(proposal, nodes, own.to(device, torch.float32)))
        ranking, temperature = (
            proposal.with_noise(nodes, scores[-1]),
            rules_of(proposal).temperature,
        )
        rankings.append(ranking if temperature == 1 else ranking / temperature)
    table = torch.cat(rankings) if rankings[1:] else rankings[0]
    tokens, probabilities = best_few(table, max(rules_of(each).choices for each in reads))
    rated = probabilities if confidences is None else _rated(probabilities, confidences.to(device))
    # Ids are exact in fp32 up to 16 million, so one transfer carries all.
    lines = iter(torch.stack([tokens.float(), probabilities, rated], -1).tolist())
    for (proposal, nodes), own, ranking in zip(reads.items(), scores, rankings, strict=True):
        rules, is_sampled = rules_of(proposal), proposal.row.noise is not None
        for at, node in enumerate(nodes):
            # A draft's own confidence knows nothing of what a grammar has ruled out.
            choices = [
                (int(token), probability if proposal.row.guide else rating)
                for token, probability, rating in next(lines)[: rules.choices]
                if probability > 0
            ]
            confidence = choices[0][1] if choices else None
            if choices and (measure := rules.gate.own_confidence) is not None:
                with proposal.row.guarded():
                    confidence = measure(proposal.text_through(node), ranking[at])
            proposal.predict(node, choices, confidence, own[at] if is_sampled else None)


def _rated(probabilities: Tensor, confidences: Tensor) -> Tensor:
    """The first choice gets the confidence. The others share what it leaves, and get no more."""
    first, others = confidences[:, None], probabilities[:, 1:]
    others = others * (1 - first) / (1 - probabilities[:, :1]).clamp(min=1e-6)
    return torch.cat([first, others.minimum(first)], 1)


def _processed(proposal: Proposal, nodes: Sequence[int], logits: Tensor) -> Tensor:
    """Processors may raise on NaN, so they do not get to see it."""
    if not (proposal.row.scorer or proposal.row.guide):
        return logits
    if logits.is_cpu and np.isfinite(logits.numpy().max(-1)).all():  # this waits for no device
        return proposal.score(nodes, logits)
    usable = logits.amax(-1, keepdim=True).isfinite()
    return proposal.score(nodes, logits.where(usable, 0.0)).where(usable, math.nan)
