"""Finds the prompts in what a tokenizer returns, without their padding."""

import itertools
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

from transformers import PreTrainedModel

from hf_ahsd.frontend.planning.settings import generation_setting
from hf_ahsd.support.aliases import Arguments
from hf_ahsd.support.tokens import as_token_set, common_length

_ENCODING_KEYS = {"input_ids", "attention_mask", "token_type_ids", "length"}


class SpecialTokens(NamedTuple):
    #: These are nothing but padding.
    pads: frozenset[int]
    #: These begin or end a text, and tokenizers with no pad token pad with them too.
    marks: frozenset[int]

    @classmethod
    def of(cls, model: PreTrainedModel, arguments: Arguments) -> "SpecialTokens":
        pad, start, end = (
            as_token_set(generation_setting(model, arguments, f"{name}_token_id"))
            for name in ("pad", "bos", "eos")
        )
        return cls(pad - start - end, start | end)


def unpadded_prompts(prompts: Any, masks: Any, special: SpecialTokens) -> list[list[int] | None]:
    """An attention mask says what is padding. With none, the special tokens have to.

    A prompt that is no list of ids gives None.
    """
    if not isinstance(prompts, Mapping):
        prompts = list(prompts)
        if prompts and all(isinstance(row, Mapping) for row in prompts):
            names = _ENCODING_KEYS.intersection(*prompts)
            prompts = {name: [row[name] for row in prompts] for name in names}
    if isinstance(prompts, Mapping):
        if "input_ids" not in prompts:
            raise ValueError("The prompts have no `input_ids`. Tokenize them first.")
        if others := prompts.keys() - _ENCODING_KEYS:
            raise ValueError(f"generate_batch takes no `{min(others)}`. Use hf_ahsd.generate.")
        masks = prompts.get("attention_mask") if masks is None else masks
        prompts = prompts["input_ids"]
    rows = list(map(_as_ids, prompts))
    good = [row for row in rows if row is not None]
    if rows and not good:
        raise ValueError("The prompts are not lists of token ids. Tokenize them first.")
    if masks is None:
        unpadded = iter(_without_padding(good, special))
        return [None if row is None else next(unpadded) for row in rows]
    pairs = list(zip(rows, masks, strict=False))
    if len(masks) != len(rows) or any(row and len(row) != len(mask) for row, mask in pairs):
        raise ValueError("`attention_mask` does not have the shape of the prompts.")
    return [row and list(itertools.compress(row, mask)) for row, mask in pairs]


def _as_ids(prompt: Any) -> list[int] | None:
    try:
        return [operator.index(token) for token in prompt]
    except TypeError:
        return None


def _without_padding(rows: list[list[int]], special: SpecialTokens) -> list[list[int]]:
    if len(set(map(len, rows))) != 1:
        return rows  # padding would have made them one length
    starts = _padding_lengths(rows, special)
    ends = _padding_lengths([row[::-1] for row in rows], special)
    return [row[start : len(row) - end] for row, start, end in zip(rows, starts, ends, strict=True)]


def _padding_lengths(rows: list[list[int]], special: SpecialTokens) -> list[int]:
    """The length of the padding at the start of each row."""
    lengths = [0] * len(rows)
    for token in special.pads | special.marks:
        runs = [common_length(row, itertools.repeat(token)) for row in rows]
        # A mark that every row has is the tokenizer's own, and so part of the prompt.
        own = int(token in special.marks and all(runs))
        lengths = [max(length, run - own) for length, run in zip(lengths, runs, strict=True)]
    return lengths
