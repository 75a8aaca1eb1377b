"""The gate as a stand-alone logits processor."""

from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor

from hf_ahsd.config import check_number
from hf_ahsd.integration.stopping import as_token_set
from hf_ahsd.method.gate import clears, confidence_of


class ConfidenceGate(LogitsProcessor):
    """Reports which steps would bypass verification, and leaves the scores as they are.

    Put it last among the constraints. `generate` applies temperature and truncation after it.
    """

    def __init__(self, threshold: float = 0.9, eos_token_id: int | list[int] | None = None) -> None:
        check_number("threshold", threshold, most=1)
        self.threshold = threshold
        self._end_tokens = as_token_set(eos_token_id)
        #: One [batch] tensor for each step so far.
        self.confidences: list[Tensor] = []
        self.decisions: list[Tensor] = []

    def __call__(self, input_ids: Tensor, scores: Any) -> Any:
        confidence = confidence_of(scores).cpu()
        rows = zip(confidence.tolist(), scores.argmax(-1).tolist(), strict=True)
        decision = [
            clears(top, self.threshold) and token not in self._end_tokens for top, token in rows
        ]
        self.confidences.append(confidence)
        self.decisions.append(torch.tensor(decision))
        return scores
