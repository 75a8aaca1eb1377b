"""Applies a `ConfidenceGate` to each row, within that row's budget."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from hf_ahsd.config import REGRET_PER_DIVERGENCE
from hf_ahsd.method.gate import CLOSED, ConfidenceGate, checked_confidence, clears, is_inherited
from hf_ahsd.method.predictions import Confidence
from hf_ahsd.method.proposal import Proposal
from hf_ahsd.method.row import Row
from hf_ahsd.stats import TokenTrace

# Up to this risk, the tokens that clear a threshold lie mostly far above it, and are wrong a
# fraction as often as the worst of them. So a small budget can afford up to twice its size.
_SMALL_RISK = 0.03


class Gatekeeper:
    """What feedback learns is kept in the rows, so one gate can serve many calls at once."""

    def __init__(self, gate: ConfidenceGate, bypass: bool) -> None:
        self._gate = gate
        self._bypass = bypass

    @property
    def own_confidence(self) -> Confidence | None:
        """The gate's measure, unless it is the top probability, which proposers have anyway."""
        return None if is_inherited(self._gate, "ConfidenceGate.confidence") else self._measure

    def threshold(self, row: Row) -> float:
        """The confidence that the row's next token needs in order to bypass."""
        budget, credit = row.budget, row.budget.credit(row.new_tokens + 1)
        if not self._bypass or budget.max_divergence == 0 or credit.nats < 0:
            return CLOSED
        if not self._gate.adaptive:
            return self._gate.threshold
        share = min(budget.max_divergence, budget.max_regret / REGRET_PER_DIVERGENCE)
        # Debt closes the gate, and idle credit opens nothing.
        risk = max(share, min(2 * share, _SMALL_RISK)) * min(1 + credit.tokens, 1)
        return min(max(row.gate_trust.confidence_for(risk), self._gate._lowest_threshold), CLOSED)

    def admit(self, proposal: Proposal) -> TokenTrace | None:
        """If the token after the bypassed prefix passes, it joins the prefix and is returned."""
        row, prediction = proposal.row, proposal.predictions.get(proposal.tip)
        if prediction is None or prediction.confidence is None or prediction.asked:
            return None
        prediction.asked = True
        # A draft borrows only once it has a record, or every short row could lose its allowance.
        may_borrow = row.gate_trust.verdicts > 0 or not self._gate.adaptive
        if row.finished or not row.budget.covers_bypass(row.new_tokens + 1, may_borrow):
            return None
        if not clears(prediction.confidence, threshold := self.threshold(row)):
            return None
        node = prediction.candidates[0]
        token = proposal.tree.tokens[node]
        if token in row.end_tokens or token in self._gate._end_tokens:
            # Checking only this outcome of a draw bends the distribution too, so it is charged.
            prediction.charged = prediction.distribution is not None
            return None
        proposal.bypassed_prefix.append(node)
        return TokenTrace(token, "bypassed", prediction.confidence, threshold, audited=False)

    def observe(self, row: Row, confidence: float, agreement: float) -> None:
        if not math.isnan(confidence):
            row.gate_trust.observe(min(max(confidence, 0.0), 1.0), agreement)

    def _measure(self, text: Sequence[int], scores: Tensor) -> float:
        input_ids = torch.tensor([text], device=scores.device)
        return checked_confidence(self._gate, input_ids, scores[None].clone()).item()


def record_decisions(gate: ConfidenceGate, rows: Sequence[Row]) -> None:
    """Leave the gate the record that it keeps on its own. NaN is where the draft had no say."""
    for at in range(max(row.new_tokens for row in rows)):
        column = [row.trace[at] if at < row.new_tokens else None for row in rows]
        values = [math.nan if t is None or t.confidence is None else t.confidence for t in column]
        gate.confidences.append(torch.tensor(values))
        gate.decisions.append(torch.tensor([bool(t and t.origin == "bypassed") for t in column]))
