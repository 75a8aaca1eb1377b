"""Runs a batch's logits processors for one row at one position, as plain decoding would."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.generation import logits_process

from hf_ahsd.stats import TokenTrace

_WARPERS = frozenset(
    f"{name}LogitsWarper" for name in "Temperature TopK TopP TopH MinP Typical Epsilon Eta".split()
)
_STATELESS = _WARPERS | {
    "ExponentialDecayLengthPenalty",
    "LogitNormalization",
    *(
        f"{name}LogitsProcessor"
        for name in (
            "MinLength MinNewTokensLength RepetitionPenalty EncoderRepetitionPenalty NoRepeatNGram "
            "EncoderNoRepeatNGram SequenceBias NoBadWords PrefixConstrained ForcedBOSToken "
            "ForcedEOSToken InfNanRemove SuppressTokens SuppressTokensAtBegin"
        ).split()
    ),
}

Processor = Callable[[Tensor, Tensor], Tensor]


def is_stateless(processor: Any) -> bool:
    return _stock_name(processor) in _STATELESS or getattr(processor, "stateless", False) is True


class RowScorer:
    """`prompts` is the padded batch. `traces` holds, live, the new tokens of each of its rows."""

    def __init__(
        self,
        processors: Sequence[Any],
        prompts: Tensor,
        row: int,
        prompt_length: int,
        traces: Sequence[Sequence[TokenTrace]],
    ) -> None:
        self._prompts = prompts
        self._row = row
        self._prompt_length = prompt_length
        self._traces = traces
        self._steps = [self._for_this_row(processor) for processor in processors]
        warpers = (at for at, step in enumerate(processors) if _stock_name(step) in _WARPERS)
        self._first_warper = next(warpers, len(processors))

    def __call__(self, text: Sequence[int], logits: Tensor) -> tuple[Tensor, Tensor]:
        new = self._prompts.new_tensor(text[self._prompt_length :])
        ids = torch.cat([self._prompts[self._row], new])[None]
        scores = logits[None].clone()  # a user's processor may write in place
        for step in self._steps[: self._first_warper]:
            scores = step(ids, scores)
        constrained = scores[0]
        for step in self._steps[self._first_warper :]:
            scores = step(ids, scores)
        return constrained, scores[0]

    def _for_this_row(self, processor: Any) -> Processor:
        """A processor for a batch of one. Several stock ones hold a value for each row."""
        name, row, rows = _stock_name(processor), self._row, len(self._prompts)
        if rows == 1:
            return processor
        if name not in _STATELESS:
            return lambda ids, scores: self._in_full_batch(processor, ids, scores)

        def own(values: Any) -> Any:
            # With `num_return_sequences`, neighbouring rows share a prompt.
            at = row * len(values) // rows
            return values[at : at + 1]

        single = copy.copy(processor)
        if isinstance(getattr(processor, "prompt_ignore_length", None), Tensor):
            single.prompt_ignore_length = own(processor.prompt_ignore_length)
        elif name == "EncoderRepetitionPenaltyLogitsProcessor":
            single.encoder_input_ids = own(processor.encoder_input_ids)
        elif name == "EncoderNoRepeatNGramLogitsProcessor":
            single.generated_ngrams, single.batch_size = own(processor.generated_ngrams), 1
        elif name == "PrefixConstrainedLogitsProcessor":
            allowed, index = processor._prefix_allowed_tokens_fn, row // processor._num_beams
            single = type(processor)(lambda _, ids: allowed(index, ids), num_beams=1)
        return single

    def _in_full_batch(self, processor: Processor, ids: Tensor, scores: Tensor) -> Tensor:
        """A user's processor may depend on the row index, so the other rows stand in."""
        length = ids.shape[1] - self._prompts.shape[1]
        others = [
            [entry.token for entry in trace[:length]] + [0] * (length - len(trace))
            for trace in self._traces
        ]
        batch = torch.cat([self._prompts, self._prompts.new_tensor(others)], dim=1)
        batch[self._row] = ids[0]
        return processor(batch, scores.repeat(len(batch), 1))[self._row, None]


def _stock_name(processor: Any) -> str | None:
    """The class name, if the class is exactly one of transformers' own."""
    kind = type(processor)
    return kind.__name__ if kind.__module__ == logits_process.__name__ else None
