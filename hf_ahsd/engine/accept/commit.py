"""Turns the logits of a target pass into verdicts, and commits those to the rows."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hf_ahsd.engine.accept.judge import Verdict, choose, exact_verdict, judge, recycle_scores
from hf_ahsd.engine.accept.rules import rules_of
from hf_ahsd.engine.sequence.budget import Loss
from hf_ahsd.engine.sequence.proposal import Proposal
from hf_ahsd.engine.sequence.row import LockstepGroup
from hf_ahsd.executor.logprobs import Logprobs
from hf_ahsd.executor.tree import ROOT
from hf_ahsd.stats import TokenTrace

_MOST_PADS = 64  # in a pass; each token gets a row of logits, so this bounds the memory


class Outcome(NamedTuple):
    """One position of a row. It has no verdict if the row has ended, and reads on in padding."""

    proposal: Proposal
    verdict: Verdict | None
    logits: Tensor
    scores: Tensor


def commit(outcome: Outcome) -> None:
    """Audit a bypassed token or commit a new one, and learn from either."""
    proposal, verdict, logits, scores = outcome
    row = proposal.row
    if verdict is None:
        row.pad()
    elif row.finished and verdict.origin != "bypassed":
        return  # an earlier token of the block has ended the row
    else:
        _commit_verdict(proposal, verdict)
        if row.logprobs is not None:
            row.logprobs.append(Logprobs.of(logits[None], [verdict.token], row.top_logprobs))
    if row.outputs is not None:
        row.outputs.append((logits.clone(), scores.clone()))


def _commit_verdict(proposal: Proposal, verdict: Verdict) -> None:
    parent, token, origin, first_regret, regret, doubt = verdict
    row, gate = proposal.row, rules_of(proposal).gate
    prediction = proposal.predictions.get(parent)
    confidence = prediction.confidence if prediction else None
    if prediction is not None:
        # To the planner a near-tie is a success, even one that it had left out of the block.
        n, is_guess = row.new_tokens + 1, confidence is None
        is_near = not is_guess and row.budget.keeps(first_regret, n, Loss())
        claimed = proposal.tree.probabilities[prediction.candidates[0]]
        row.estimator.observe(claimed, is_near or first_regret == 0, is_guess)
    if regret == 0:  # or else the token is not the target's choice
        proposal.judge_free_guesses(parent, token)
    if origin == "bypassed":
        entry = row.audit(float(regret != 0), regret)
    else:
        entry = TokenTrace(
            token, origin, confidence, gate.threshold(row), float(regret != 0), regret
        )
        row.commit(entry)
    row.budget.observe(doubt)
    if confidence is not None:
        entry.draft_was_right = first_regret == 0
        gate.observe(row, confidence, entry.draft_was_right)


def propose_padding(bucket: Sequence[Proposal]) -> None:
    """Give each row that has ended its padding: what is due, or as far as its group may get."""
    for each in bucket:
        if (row := each.row).finished and not row.budget.unaudited:
            mates = [mate for mate in bucket if row.lockstep and mate.row.lockstep is row.lockstep]
            depths = [mate.depth for mate in mates if not mate.row.finished]
            each.pad(min(min(depths) + 1 if depths else row.padding_due - row.padding, _MOST_PADS))


def judge_at_once(proposals: Sequence[Proposal]) -> Iterator[Outcome]:
    """Scores every node of every block, so that the judge can pick the best path through each."""
    for each in proposals:
        each.scores = each.score([ROOT, *each.block], each.logits)
    writing = [each for each in proposals if not each.is_padding]
    for proposal, verdicts in zip(writing, judge(writing), strict=True):
        index = {node: at for at, node in enumerate([ROOT, *proposal.block])}
        for verdict in verdicts:
            at = index[verdict.parent]
            yield Outcome(proposal, verdict, proposal.logits[at], proposal.scores[at])
    for proposal in (each for each in proposals if each.is_padding):
        for pair in zip(proposal.logits, proposal.scores, strict=True):
            yield Outcome(proposal, None, *pair)


def judge_in_order(
    lockstep: LockstepGroup, proposals: Sequence[Proposal]
) -> Iterator[list[Outcome]]:
    """Scores a column only once the one before is committed, for processors that keep state.

    They then get exactly plain decoding's calls, and never see a guess. It goes on for as long as
    every row stays within its tree.
    """
    recycle_scores(proposals)
    by_row = {each.row: each for each in proposals}
    after = {each: dict(zip([ROOT, *each.block], each.logits, strict=True)) for each in proposals}
    places = [(by_row[row], ROOT) for row in lockstep.rows]
    while len(places) == len(lockstep.rows) and not all(row.finished for row in lockstep.rows):
        column = torch.stack([after[proposal][node] for proposal, node in places])
        scores = column
        with lockstep.rows[0].guarded():
            scores = lockstep.process(column.clone())
        tokens = choose(places, scores)
        outcomes = []
        for at, (proposal, node) in enumerate(places):
            verdict = None if proposal.row.finished else exact_verdict(proposal, node, tokens[at])
            outcomes.append(Outcome(proposal, verdict, column[at], scores[at]))
        yield outcomes
        children = [(p, p.pending_child(node, p.row.tokens[-1])) for p, node in places]
        places = [(proposal, child) for proposal, child in children if child is not None]
        if not lockstep.is_ready():
            return
