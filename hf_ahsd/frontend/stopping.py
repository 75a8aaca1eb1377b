"""Splits stopping criteria into those a row can check alone and those that need the batch."""

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import EosTokenCriteria, MaxLengthCriteria, StoppingCriteria, StopStringCriteria

from hf_ahsd.support.tokens import as_token_set


class AnswerStops(StoppingCriteria):
    """Stop strings that must lie wholly in the answer. Stock ones may begin in the prompt."""

    def __init__(self, criteria: StopStringCriteria, start: int) -> None:
        self._criteria, self._start = criteria, start

    def __call__(self, input_ids: Tensor, scores: object, **_: object) -> Tensor:
        if input_ids.shape[1] <= self._start:
            return input_ids.new_zeros(len(input_ids), dtype=torch.bool)
        return self._criteria(input_ids[:, self._start :], scores)


@dataclass
class Stopping:
    max_length: int
    end_tokens: frozenset[int]
    stop_strings: list[StopStringCriteria | AnswerStops]
    #: Criteria that may keep state, and so see whole columns, once each and in order.
    whole_batch: list[StoppingCriteria]
    #: With no end token, plain decoding has no padding: a stopped row writes on until all stop.
    pads: bool

    @classmethod
    def sort(cls, criteria: Sequence[StoppingCriteria], rows: int) -> "Stopping":
        pads = rows == 1 or any(hasattr(criterion, "eos_token_id") for criterion in criteria)
        stopping = cls(sys.maxsize, frozenset(), [], [], pads)
        for criterion in criteria:
            if type(criterion) is MaxLengthCriteria:
                stopping.max_length = min(stopping.max_length, criterion.max_length)
            elif type(criterion) is EosTokenCriteria:
                stopping.end_tokens |= as_token_set(criterion.eos_token_id)
            elif type(criterion) in (StopStringCriteria, AnswerStops) and pads:
                stopping.stop_strings.append(criterion)
            else:
                stopping.whole_batch.append(criterion)
        return stopping

    def for_row(self, padded_prompt: Tensor, length: int) -> Callable[[Sequence[int]], bool] | None:
        """A check on the tokens of a row whose prompt has `length` tokens without its padding."""
        if not self.stop_strings:
            return None
        return functools.partial(self._meets_stop_string, padded_prompt.tolist(), length)

    def _meets_stop_string(self, prompt: list[int], length: int, tokens: Sequence[int]) -> bool:
        ids: Any = torch.tensor([[*prompt, *tokens[length:]]])
        return any(criterion(ids, None) for criterion in self.stop_strings)
