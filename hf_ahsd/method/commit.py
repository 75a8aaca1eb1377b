"""How a row takes in the target's verdicts."""

from collections.abc import Sequence

from torch import Tensor

from hf_ahsd.method.gatekeeper import Gatekeeper
from hf_ahsd.method.policy import Verdict
from hf_ahsd.method.proposal import Proposal
from hf_ahsd.stats import TokenTrace
from hf_ahsd.tree import ROOT


def commit_verdicts(
    proposal: Proposal,
    verdicts: Sequence[Verdict],
    gate: Gatekeeper,
    logits: Tensor,
    scores: Tensor,
) -> None:
    """Audit the bypassed tokens, commit the others, and learn from both."""
    proposal.row.target_passes += 1
    index = {node: at for at, node in enumerate([ROOT, *proposal.block])}
    for verdict in verdicts:
        if proposal.row.finished and verdict.origin != "bypassed":
            return
        at = index[verdict.parent]
        commit_verdict(proposal, verdict, gate, logits[at], scores[at])


def commit_verdict(
    proposal: Proposal, verdict: Verdict, gate: Gatekeeper, logits: Tensor, scores: Tensor
) -> None:
    parent, token, origin, agreement, divergence, regret = verdict
    row, prediction = proposal.row, proposal.predictions.get(parent)
    confidence = prediction.confidence if prediction else None
    if origin == "bypassed":
        row.audit(divergence, regret)
    else:
        row.commit(TokenTrace(token, origin, confidence, gate.threshold(row), divergence, regret))
    if prediction is not None:
        proposal.trust.observe(proposal.tree.probabilities[prediction.candidates[0]], agreement)
    if confidence is not None:
        gate.observe(row, confidence, agreement)
    if row.outputs is not None:
        row.outputs.append((logits.clone(), scores.clone()))
