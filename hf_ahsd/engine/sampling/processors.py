"""Runs a batch's logits processors for one row at many positions, as plain decoding would."""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor
from transformers.generation import logits_process

from hf_ahsd.engine.sampling.top_p import keep_top_p
from hf_ahsd.engine.sequence.row import Positions, Scorer
from hf_ahsd.stats import TokenTrace
from hf_ahsd.support.compat import prefix_constraint
from hf_ahsd.support.devices import upload_ids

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
            "EncoderNoRepeatNGram SequenceBias NoBadWords ForcedBOSToken "
            "ForcedEOSToken InfNanRemove SuppressTokens SuppressTokensAtBegin WhisperTimeStamp"
        ).split()
    ),
}
_IGNORE_THE_TEXT = _WARPERS | {"LogitNormalization", "InfNanRemoveLogitsProcessor"}
_ALL_AT_ONCE = {"SuppressTokensLogitsProcessor", "RepetitionPenaltyLogitsProcessor"}
_PREFIX_CONSTRAINT = "PrefixConstrainedLogitsProcessor"
_RUN_USERS_CODE = (None, _PREFIX_CONSTRAINT)
_AT_BEGIN = "SuppressTokensAtBeginLogitsProcessor"

Processor = Callable[[Tensor, Tensor], Tensor]
#: A processor over the scores of several positions.
Step = Callable[[Positions, Tensor], Tensor]


def is_stateless(processor: object) -> bool:
    """Whether it may be asked about guesses. The user's own code has to say so itself."""
    if _stock_name(processor) == _PREFIX_CONSTRAINT:
        processor, _ = prefix_constraint(processor)
    return _stock_name(processor) in _STATELESS or getattr(processor, "stateless", False) is True


def takes_all_positions(processor: object) -> bool:
    """Whether one call of it serves all the nodes of a block."""
    return _stock_name(processor) in _IGNORE_THE_TEXT | _ALL_AT_ONCE


def row_scorer(processors: Sequence[LogitsProcessor], view: "RowView") -> Scorer:
    steps = [view.step(each) for each in processors]

    def score(positions: Positions, scores: Tensor) -> Tensor:
        for step in steps:
            scores = step(positions, scores)
        return scores

    return score


@dataclass
class RowView:
    """Shows a processor one row's positions, with as few calls as its kind allows."""

    #: The padded batch.
    prompts: Tensor
    _row: int
    _prompt_length: int
    #: The new tokens of each row of the batch, as they are written.
    _traces: Sequence[Sequence[TokenTrace]]

    def step(self, processor: Any) -> Step:
        name = _stock_name(processor)
        if name == "TopPLogitsWarper" and self.prompts.is_cpu:
            return lambda _, scores: keep_top_p(scores, processor)
        if name in _IGNORE_THE_TEXT:
            return lambda _, scores: processor(self.prompts[:1], scores)
        if name == "SuppressTokensLogitsProcessor":  # its own search of the vocabulary is slow
            return functools.partial(_suppress, processor.suppress_tokens)
        single = self._for_this_row(processor)
        if name == "RepetitionPenaltyLogitsProcessor":
            single = copy.copy(single)
            if (ignored := int(vars(single)["prompt_ignore_length"] or 0)) <= self.prompts.shape[1]:
                vars(single)["prompt_ignore_length"] = None
                return functools.partial(self._all_at_once, single, ignored)
        return functools.partial(self._one_by_one, single, may_raise=name in _RUN_USERS_CODE)

    def _ids(self, positions: Positions) -> Tensor:
        """What plain decoding would show a processor at each position, in one upload.

        A short path is filled up with repeats of the text's last token.
        """
        text, depth = positions.text, max(map(len, positions.paths))
        numbers, count = list(text[self._prompt_length :]), len(positions.paths)
        written = len(numbers)
        for path in positions.paths:
            numbers += [*path, *[text[-1]] * (depth - len(path))]
        new = upload_ids(numbers, self.prompts.device)
        shared = self.prompts[self._row].expand(count, -1), new[:written].expand(count, -1)
        return torch.cat([*shared, new[written:].view(count, depth)], 1)

    def _all_at_once(
        self, processor: Processor, ignored: int, positions: Positions, scores: Tensor
    ) -> Tensor:
        """One call of a processor that goes by the set of tokens so far, and so is blind to
        repeats.
        """
        if len(positions.text) > self._prompt_length or ignored < self.prompts.shape[1]:
            return processor(self._ids(positions)[:, ignored:], scores)
        # The token that fills paths up is not itself among those that count.
        return self._one_by_one(
            lambda ids, own: processor(ids[:, ignored:], own), positions, scores
        )

    def _one_by_one(
        self, processor: Processor, positions: Positions, scores: Tensor, may_raise: bool = False
    ) -> Tensor:
        ids = None
        scores = scores.clone()  # a user's processor may write in place
        only_at = vars(processor)["begin_index"] if _stock_name(processor) == _AT_BEGIN else None
        written = self.prompts.shape[1] + len(positions.text) - self._prompt_length
        for at, (path, parent) in enumerate(zip(positions.paths, positions.parents, strict=True)):
            # A constraint may not survive a prefix that it has ruled out.
            if may_raise and parent is not None:
                if parent in positions.unused or _rules_out(scores[parent], path[-1]):
                    positions.unused.add(at)
            if at in positions.unused or only_at not in (None, written + len(path)):
                continue
            ids = self._ids(positions) if ids is None else ids
            scores[at] = processor(ids[at, None, : written + len(path)], scores[at, None])[0]
        return scores

    def _for_this_row(self, processor: Any) -> Processor:
        """A processor for a batch of one. Several stock ones hold a value for each row."""
        name, row, rows = _stock_name(processor), self._row, len(self.prompts)
        if rows == 1:
            return processor
        if name not in (*_STATELESS, _PREFIX_CONSTRAINT):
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
        elif name == _PREFIX_CONSTRAINT:
            allowed, beams = prefix_constraint(processor)
            single = type(processor)(lambda _, ids: allowed(row // beams, ids), num_beams=1)
        return single

    def _in_full_batch(self, processor: Processor, ids: Tensor, scores: Tensor) -> Tensor:
        """A user's processor may depend on the row index, so the other rows stand in."""
        length = ids.shape[1] - self.prompts.shape[1]
        others = [
            [entry.token for entry in trace[:length]] + [0] * (length - len(trace))
            for trace in self._traces
        ]
        batch = torch.cat([self.prompts, upload_ids(others, self.prompts.device)], dim=1)
        batch[self._row] = ids[0]
        return processor(batch, scores.repeat(len(batch), 1))[self._row, None]


def _rules_out(scores: Tensor, token: int) -> bool:
    """Where nothing is allowed, plain decoding goes on with some token all the same."""
    return bool(scores[token] == -math.inf) and token != int(scores.argmax())


def _suppress(tokens: Tensor, positions: Positions, scores: Tensor) -> Tensor:
    tokens = tokens.to(scores.device, torch.long)
    # Ids past the vocabulary go to a spare column, which saves asking the device about them.
    spare = torch.nn.functional.pad(scores, (0, 1))
    inside = tokens.where(tokens >= 0, scores.shape[1]).clamp(max=scores.shape[1])
    return spare.index_fill_(1, inside, -math.inf)[:, :-1]


def _stock_name(processor: object) -> str | None:
    """The class name, if the class is exactly one of transformers' own."""
    kind = type(processor)
    return kind.__name__ if kind.__module__ == logits_process.__name__ else None
