"""The confidence gate, as users pass it to `generate`."""

from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor

from hf_ahsd.config import check_number
from hf_ahsd.tokens import as_token_set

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
        self._lowest_threshold = threshold or 0.0
        self._end_tokens = as_token_set(eos_token_id)
        #: One [batch] tensor for each step so far.
        self.confidences: list[Tensor] = []
        self.decisions: list[Tensor] = []

    def confidence(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """One value a row, from 0 to 1: by default, the top probability."""
        return top_probability(scores)

    def __call__(self, input_ids: Tensor, scores: Any) -> Any:
        confidence = checked_confidence(self, input_ids, scores).cpu()
        rows = zip(confidence.tolist(), scores.argmax(-1).tolist(), strict=True)
        decision = [
            clears(top, self.threshold) and token not in self._end_tokens for top, token in rows
        ]
        self.confidences.append(confidence)
        self.decisions.append(torch.tensor(decision))
        return scores


def top_probability(scores: Tensor) -> Tensor:
    return scores.float().softmax(-1).amax(-1)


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


def is_inherited(instance: Any, qualified_name: str) -> bool:
    """Whether the instance runs this very method. By name: an exported folder has own classes."""
    method = getattr(instance, qualified_name.partition(".")[2], None)
    return getattr(method, "__qualname__", None) == qualified_name
