"""The confidence gate: as users pass it to `generate`, and as the engine applies it to each row."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor

from hf_ahsd.config import check_number
from hf_ahsd.engine.sequence.proposal import Proposal
from hf_ahsd.engine.sequence.row import Row
from hf_ahsd.stats import TokenTrace
from hf_ahsd.support.devices import upload_ids
from hf_ahsd.support.tokens import as_token_set

#: The threshold that nothing clears, not even a confidence that rounds to 1.
CLOSED = 1.0
_DEFAULT_THRESHOLD = 0.9


class ConfidenceGate(LogitsProcessor):
    """Decides which draft tokens bypass verification. It leaves the scores as they are.

    Under AHSD, a draft token bypasses if its confidence reaches the threshold and the budget
    allows it. With `adaptive=True`, feedback sets each row's threshold, though never below a
    `threshold` that was given. In any other `generate`, it records which steps would bypass.
    """

    def __init__(
        self,
        threshold: float | None = None,
        eos_token_id: int | list[int] | None = None,
        *,
        adaptive: bool = False,
    ) -> None:
        if threshold is not None:
            check_number("threshold", threshold, most=1)
        if not isinstance(adaptive, bool):
            raise ValueError(f"adaptive must be True or False, not {adaptive!r}.")
        self.threshold = _DEFAULT_THRESHOLD if threshold is None else threshold
        self.adaptive = adaptive
        self._floor = threshold or 0.0
        self._end_tokens = as_token_set(eos_token_id)
        #: One [batch] tensor for each step so far.
        self.confidences: list[Tensor] = []
        self.decisions: list[Tensor] = []

    def confidence(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """One value a row, from 0 to 1: by default, the top probability."""
        return scores.float().softmax(-1).amax(-1)

    def __call__(self, input_ids: Tensor, scores: Any) -> Any:
        confidence = checked_confidence(self, input_ids, scores).cpu()
        rows = zip(confidence.tolist(), scores.argmax(-1).tolist(), strict=True)
        decision = [clears(p, self.threshold) and best not in self._end_tokens for p, best in rows]
        self.confidences.append(confidence)
        self.decisions.append(torch.tensor(decision))
        return scores


def clears(confidence: float, threshold: float) -> bool:
    return threshold < CLOSED and confidence >= threshold


def checked_confidence(gate: ConfidenceGate, input_ids: Tensor, scores: Tensor) -> Tensor:
    values = torch.as_tensor(gate.confidence(input_ids, scores))
    if values.numel() != len(scores):
        raise ValueError(
            f"{type(gate).__name__}.confidence must return one value a row. For {len(scores)} "
            f"rows it returned the shape {tuple(values.shape)}."
        )
    return values.reshape(-1).float()


def is_gate(processor: object) -> bool:
    """A subclass with a `__call__` of its own may change scores, so it stays a processor."""
    return (
        isinstance(processor, ConfidenceGate)
        and type(processor).__call__ is ConfidenceGate.__call__
    )


class Gatekeeper:
    """What feedback learns is kept in the rows, so one gate can serve many calls at once."""

    def __init__(self, gate: ConfidenceGate, bypass: bool) -> None:
        self._gate = gate
        self._bypass = bypass

    @property
    def own_confidence(self) -> Callable[[Sequence[int], Tensor], float] | None:
        """The gate's measure, unless it is the top probability, which proposers have anyway."""
        is_usual = getattr(self._gate.confidence, "__func__", None) is ConfidenceGate.confidence
        return None if is_usual else self._measure

    def threshold(self, row: Row) -> float:
        """The confidence that the row's next token needs in order to bypass."""
        budget, credit = row.budget, row.budget.credit(row.new_tokens + 1)
        if not self._bypass or budget.max_divergence == 0 or credit.nats < 0:
            return CLOSED
        if not self._gate.adaptive:
            return self._gate.threshold
        risk = budget.risk(row.new_tokens + 1)
        return min(max(row.gate_estimator.confidence_for(risk), self._gate._floor), CLOSED)

    def admit(self, proposal: Proposal) -> TokenTrace | None:
        """If the token after the bypassed prefix passes, it joins the prefix and is returned."""
        row, prediction = proposal.row, proposal.predictions.get(proposal.tip)
        if prediction is None or prediction.confidence is None or prediction.asked:
            return None
        prediction.asked = True
        # A draft borrows only once it has a record, or every short row could lose its allowance.
        may_borrow = row.gate_estimator.verdicts > 0 or not self._gate.adaptive
        if row.finished or not row.budget.covers_bypass(row.new_tokens + 1, may_borrow):
            return None
        if not clears(prediction.confidence, threshold := self.threshold(row)):
            return None
        node = prediction.candidates[0]
        token = proposal.tree.tokens[node]
        if token in row.end_tokens or token in self._gate._end_tokens:
            return None
        proposal.bypassed_prefix.append(node)
        return TokenTrace(token, "bypassed", prediction.confidence, threshold, audited=False)

    def observe(self, row: Row, confidence: float, agreement: bool) -> None:
        if not math.isnan(confidence):
            row.gate_estimator.observe(min(max(confidence, 0.0), 1.0), agreement)

    def _measure(self, text: Sequence[int], scores: Tensor) -> float:
        input_ids = upload_ids([text], scores.device)
        return checked_confidence(self._gate, input_ids, scores[None].clone()).item()


def record_decisions(gate: ConfidenceGate, rows: Sequence[Row]) -> None:
    """Leave the gate the record that it keeps on its own. NaN is where the draft had no say."""
    for at in range(max(row.new_tokens for row in rows)):
        column = [row.trace[at] if at < row.new_tokens else None for row in rows]
        values = [math.nan if t is None or t.confidence is None else t.confidence for t in column]
        gate.confidences.append(torch.tensor(values))
        gate.decisions.append(torch.tensor([bool(t and t.origin == "bypassed") for t in column]))
