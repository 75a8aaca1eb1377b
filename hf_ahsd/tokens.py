"""End tokens, in the forms that `generate` takes them."""

from typing import Any

import torch


def as_token_set(eos_token_id: Any) -> frozenset[int]:
    """The setting may be None, an id, a list or a tensor."""
    return frozenset(
        [] if eos_token_id is None else torch.as_tensor(eos_token_id).view(-1).tolist()
    )


def up_to_end(tokens: list[int], end_tokens: frozenset[int]) -> list[int]:
    """A row of new tokens without the padding that follows its end token."""
    return tokens[: next((at + 1 for at, token in enumerate(tokens) if token in end_tokens), None)]
