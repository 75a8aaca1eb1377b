"""Small helpers for lists of token ids."""

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def as_token_set(ids: Any) -> frozenset[int]:
    """End tokens as `generate` takes them: None, an id, a list or a tensor."""
    return frozenset([] if ids is None else torch.as_tensor(ids).view(-1).tolist())


def up_to_end(tokens: list[int], end_tokens: frozenset[int]) -> list[int]:
    """A row of new tokens without the padding that follows its end token."""
    return tokens[: next((at + 1 for at, token in enumerate(tokens) if token in end_tokens), None)]


def common_length(first: Iterable[int], second: Iterable[int]) -> int:
    """How many tokens the two have in common at their start."""
    return sum(itertools.takewhile(bool, map(operator.eq, first, second)))


def left_pad(rows: Sequence[Any], pad_token_id: int) -> tuple[Tensor, Tensor]:
    """The padded ids and their attention mask."""
    ids = [torch.as_tensor(row, dtype=torch.long) for row in rows]
    return (
        pad_sequence(ids, batch_first=True, padding_value=pad_token_id, padding_side="left"),
        pad_sequence([torch.ones_like(row) for row in ids], batch_first=True, padding_side="left"),
    )


def same_vocabulary(ours: Any, theirs: Any) -> bool:
    """Whether two tokenizers have the same tokens. Listing them takes long, so sizes come first."""
    if ours is theirs:
        return True
    return ours.vocab_size == theirs.vocab_size and ours.get_vocab() == theirs.get_vocab()


def added_tokens(tokenizer: "PreTrainedTokenizerBase") -> dict[str, int]:
    """Mistral's own tokenizers have no such list."""
    return tokenizer.get_added_vocab() if hasattr(tokenizer, "get_added_vocab") else {}
