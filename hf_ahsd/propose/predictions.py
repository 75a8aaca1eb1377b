"""Turns a draft's logits into predictions, with one host sync for the whole batch."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from hf_ahsd.accept.policy import AcceptancePolicy
from hf_ahsd.accept.rules import by_policy, rules_of
from hf_ahsd.sequence.proposal import Proposal
from hf_ahsd.sequence.row import Scores


def record_predictions(
    reads: Mapping[Proposal, Sequence[int]], logits: Sequence[Tensor], device: torch.device
) -> None:
    """Record a prediction after each node, from each row's logits: [its nodes, vocabulary].

    A position where the draft has nothing usable to say, such as NaN, gets none.
    """
    by_row = dict(zip(reads, logits, strict=True))
    for policy, members in by_policy(reads).items():
        table = torch.cat([by_row[each] for each in members]) if members[1:] else by_row[members[0]]
        _record({each: reads[each] for each in members}, table.to(device, torch.float32), policy)


def _record(
    reads: Mapping[Proposal, Sequence[int]], logits: Tensor, policy: AcceptancePolicy
) -> None:
    # Drawing and processors may raise on NaN. Otherwise it just ends up in the probabilities.
    is_delicate = any(p.row.generator or p.row.scorer or p.row.guide for p in reads)
    if is_delicate:
        usable = logits.amax(-1, keepdim=True).isfinite()
        logits = torch.where(usable, logits, 0.0)
    pieces = logits.split_with_sizes([len(nodes) for nodes in reads.values()])
    by_row = [each.score(reads[each], piece) for each, piece in zip(reads, pieces, strict=True)]
    scores = by_row[0]
    if len(by_row) > 1:
        scores = Scores(*map(torch.cat, zip(*by_row, strict=True)))
    places = [(proposal, node) for proposal, nodes in reads.items() for node in nodes]
    tokens, probabilities, drawn_from, confidences, gated = policy.pick(places, scores)
    sureness = probabilities[:, :1] if confidences is None else confidences[:, None]
    if is_delicate:
        probabilities = torch.where(usable, probabilities, math.nan)

    # Ids are exact in fp32 up to 16 million, so one transfer carries all.
    table = torch.cat([sureness, tokens.float(), probabilities], 1).tolist()
    for at, ((proposal, node), (sure, *line)) in enumerate(zip(places, table, strict=True)):
        pairs = zip(line, line[tokens.shape[1] :], strict=False)
        choices = [(int(token), probability) for token, probability in pairs if probability > 0]
        if gated is not None and not gated[at]:
            sure = None
        elif choices and (confidence := rules_of(proposal).gate.own_confidence) is not None:
            with proposal.row.guarded():
                sure = confidence(proposal.text_through(node), scores.constrained[at])
        proposal.predict(node, choices, sure, None if drawn_from is None else drawn_from[at])
