"""Moves states between transformers' padded caches and the engine's unpadded rows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def read_cached_row(cache: Any, row: int, mask: Tensor) -> list[Tensor]:
    """One row's keys and values by layer. `mask` covers the columns that the cache holds."""
    states = []
    for layer in self_attention(cache).layers:
        if layer.keys is None:  # the last layers may use the keys of earlier ones
            break
        for held in (layer.keys[row], layer.values[row]):
            # A sliding layer has dropped what no later token can see.
            whole = torch.nn.functional.pad(held, (0, 0, len(mask) - held.shape[1], 0))
            states.append(whole[:, mask.to(held.device)])
    return states


def extend_cache(cache: Any, states: Sequence[list[Tensor]], mask: Tensor) -> None:
    """Grow the cache to the width of the [rows, columns] mask, using `states` up on the way."""
    cache = self_attention(cache)
    past = int(cache.get_seq_length())
    for layer in range(len(states[0]) // 2):
        keys, values = (_pad([row.pop(0) for row in states], mask)[:, :, past:] for _ in range(2))
        cache.update(keys, values, layer)


def _pad(rows: Sequence[Tensor], mask: Tensor) -> Tensor:
    heads, _, size = rows[0].shape
    padded = rows[0].new_zeros(len(rows), heads, mask.shape[1], size)
    for target, row, keep in zip(padded, rows, mask, strict=True):
        columns = keep.nonzero().view(-1)
        target[:, columns.to(row.device)] = row[:, : len(columns)]
    return padded


def self_attention(cache: Any) -> Any:
    return getattr(cache, "self_attention_cache", cache)
