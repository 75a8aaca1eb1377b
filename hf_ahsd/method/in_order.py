"""Verification for logits processors that keep state: they get exactly plain decoding's calls.

A position is processed only once the token before it is committed. So a processor never sees a
guess, and needs no rollback. The pass has already computed the logits, so nothing is lost.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hf_ahsd.method.commit import commit_verdict
from hf_ahsd.method.gatekeeper import Gatekeeper
from hf_ahsd.method.policy import AcceptancePolicy, exact_verdict
from hf_ahsd.method.proposal import Proposal
from hf_ahsd.method.row import Cohort
from hf_ahsd.tree import ROOT


def by_cohort(bucket: Sequence[Proposal]) -> dict[Cohort, list[Proposal]]:
    """The proposals of each cohort, in the order of its rows."""
    proposals = {proposal.row: proposal for proposal in bucket}
    cohorts = dict.fromkeys(row.cohort for row in proposals)
    return {each: [proposals[row] for row in each.rows] for each in cohorts if each is not None}


def propose_padding(cohort: Cohort, proposals: Sequence[Proposal]) -> None:
    """Plain decoding shows processors a finished row's logits too, as it reads on in padding."""
    writing = [each for each in proposals if not each.row.finished]
    depth = min(max((each.tree.depths[n] for n in each.pending), default=0) for each in writing)
    for each in proposals:
        if each.row.finished:
            each.pending = dict.fromkeys(each.tree.add_chain([cohort.pad_token] * depth), 1.0)


def commit_in_order(
    cohort: Cohort,
    logits: dict[Proposal, Tensor],
    policy: AcceptancePolicy,
    gate: Gatekeeper,
    on_commit: Callable[[], None],
) -> None:
    """Commit column after column, for as long as every row stays within its tree."""
    after = {each: dict(zip([ROOT, *each.block], logits[each], strict=True)) for each in logits}
    places = [(proposal, ROOT) for proposal in logits]
    for proposal in logits:
        proposal.row.target_passes += not proposal.row.finished
    while len(places) == len(logits) and not all(row.finished for row in cohort.rows):
        column = torch.stack([after[proposal][node] for proposal, node in places])
        scores = cohort.process(column.clone())
        tokens = policy.choose(places, scores)
        for at, (proposal, node) in enumerate(places):
            if proposal.row.finished:
                proposal.row.pad(cohort.pad_token, column[at], scores[at])
            else:
                verdict = exact_verdict(proposal, node, tokens[at])
                commit_verdict(proposal, verdict, gate, column[at], scores[at])
        on_commit()
        children = [(p, p.pending_child(node, p.row.tokens[-1])) for p, node in places]
        places = [(proposal, child) for proposal, child in children if child is not None]
    if all(row.finished for row in cohort.rows):
        for row in cohort.rows:
            row.cohort = None  # which lets it leave
