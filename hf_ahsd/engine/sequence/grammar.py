"""Lets a draft follow the grammar of an xgrammar or llguidance processor, on a matcher of its own.

A guide only shapes the guesses. The user's processor still decides every token.
"""

import math
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor

from hf_ahsd.support.devices import upload
from hf_ahsd.support.tokens import common_length


class Guide:
    """A matcher that moves to any continuation of the prompt, by rollback."""

    def __init__(self, matcher: Any, prompt_length: int) -> None:
        self._matcher = matcher
        self._prompt_length = prompt_length
        self._consumed: list[int] = []

    def accepts(self, text: Sequence[int], path: Sequence[int]) -> bool:
        """Move to the end of the path. False if the grammar has ended or rules it out."""
        wanted = [*text[self._prompt_length :], *path]
        kept = common_length(self._consumed, wanted)
        if kept < len(self._consumed):
            self._matcher.rollback(len(self._consumed) - kept)
            del self._consumed[kept:]
        for token in wanted[kept:]:
            if not self._consume(token):
                return False
            self._consumed.append(token)
        return True

    def forced(self, text: Sequence[int], path: Sequence[int]) -> list[int]:
        """Tokens that spell what has to come next."""
        return self._forced() if self.accepts(text, path) else []

    def masked(self, text: Sequence[int], paths: Sequence[list[int]], logits: Tensor) -> Tensor:
        masks = [self.bitmask() if self.accepts(text, path) else None for path in paths]
        return masked_by(masks, logits)

    def _consume(self, token: int) -> bool:
        raise NotImplementedError

    def _forced(self) -> list[int]:
        raise NotImplementedError

    def bitmask(self) -> Tensor | None:
        """A bit for each token that may come next, or None if any may."""
        raise NotImplementedError


def masked_by(bitmasks: Sequence[Tensor | None], logits: Tensor) -> Tensor:
    words = torch.full((len(bitmasks), -(-logits.shape[1] // 32)), -1, dtype=torch.int32)
    for row, bits in zip(words, bitmasks, strict=True):
        if bits is not None:
            row.zero_()[: len(bits)] = bits[: len(row)]
    shifts = torch.arange(32, dtype=torch.int32, device=logits.device)
    allowed = (upload(words, logits.device)[..., None] >> shifts & 1).flatten(1)
    return logits.masked_fill(allowed[:, : logits.shape[1]] == 0, -math.inf)


class XGrammarGuide(Guide):
    def __init__(self, grammar: Any, prompt_length: int) -> None:
        super().__init__(sys.modules["xgrammar"].GrammarMatcher(grammar), prompt_length)
        self._vocabulary = grammar.tokenizer_info.vocab_size

    def _consume(self, token: int) -> bool:
        return not self._matcher.is_terminated() and self._matcher.accept_token(token)

    def _forced(self) -> list[int]:
        return list(self._matcher.find_jump_forward_tokens())

    def bitmask(self) -> Tensor | None:
        if self._matcher.is_terminated():
            return None
        bits = sys.modules["xgrammar"].allocate_token_bitmask(1, self._vocabulary)
        self._matcher.fill_next_token_bitmask(bits)
        return bits[0]


class _LLGuidanceGuide(Guide):
    def _consume(self, token: int) -> bool:
        return not self._matcher.is_stopped() and self._matcher.try_consume_tokens([token]) == 1

    def _forced(self) -> list[int]:
        return [] if self._matcher.is_stopped() else list(self._matcher.compute_ff_tokens())

    def bitmask(self) -> Tensor | None:
        return torch.frombuffer(bytearray(self._matcher.compute_bitmask()), dtype=torch.int32)


def find_guides(
    processors: Sequence[LogitsProcessor], prompt_lengths: Sequence[int]
) -> list[Guide]:
    """One for each row, if a processor holds a grammar, or matchers that have consumed nothing."""
    for value in (v for each in processors for v in getattr(each, "__dict__", {}).values()):
        held = list(value) if isinstance(value, list | tuple) else [value]
        held *= len(prompt_lengths) if len(held) == 1 else 1
        if len(held) != len(prompt_lengths):
            continue
        rows = zip(held, prompt_lengths, strict=True)
        if kind_of(held[0]) == "xgrammar.CompiledGrammar":
            return [XGrammarGuide(grammar, length) for grammar, length in rows]
        if kind_of(held[0]) == "llguidance.LLMatcher":
            return [_LLGuidanceGuide(each.deep_copy(), length) for each, length in rows]
    return []


def kind_of(value: object) -> str:
    """An object's library and class, by name, so that neither library has to be imported."""
    kind = type(value)
    library = "llguidance" if kind.__name__ in ("LLMatcher", "LLTokenizer") else kind.__module__
    return f"{library.partition('.')[0]}.{kind.__name__}"
