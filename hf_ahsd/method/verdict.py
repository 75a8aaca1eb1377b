"""The target's judgement of a proposal, and how a row takes it in."""

from typing import NamedTuple

from torch import Tensor

from hf_ahsd.method.proposal import Proposal
from hf_ahsd.models.cache import Path
from hf_ahsd.stats import Origin, TokenTrace


class Verdict(NamedTuple):
    """One position. A row's verdicts follow one path: the stem, kept tokens, the target's own."""

    token: int
    origin: Origin
    #: How well the proposer's first choice matched the target, from 0 to 1.
    agreement: float
    divergence: float = 0.0
    regret: float = 0.0


def apply_verdicts(
    proposal: Proposal, verdicts: list[Verdict], logits: Tensor, scores: Tensor
) -> None:
    """Audit the bypassed tokens, commit the others, and tell the controller what was seen."""
    row = proposal.row
    index = {path: at for at, path in enumerate([(), *proposal.paths])}
    path: Path = ()
    for verdict in verdicts:
        reading = proposal.readings.get(path)
        if verdict.origin == "bypassed":
            row.audit(verdict.divergence, verdict.regret)
        elif row.finished:
            return
        else:
            confidence = reading.confidence if reading else None
            threshold = row.controller.threshold(row.new_tokens + 1)
            token, origin, _, divergence, regret = verdict
            row.commit(TokenTrace(token, origin, confidence, threshold, divergence, regret))
        if reading is not None:
            row.controller.calibration.observe(reading.choices[0][1], verdict.agreement)
        if row.outputs is not None:
            row.outputs.append((logits[index[path]].clone(), scores[index[path]].clone()))
        path += (verdict.token,)
