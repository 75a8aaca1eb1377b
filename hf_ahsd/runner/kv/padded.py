"""Moves states between transformers' padded caches and the engine's unpadded rows."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from hf_ahsd.runner.kv.cache import States


def read_cached_row(cache: Any, row: int, mask: Tensor) -> States:
    """`mask` covers the columns that the cache has read."""
    layers = []
    for layer in self_attention(cache).layers:
        if layer.keys is None:  # the last layers may use the keys of earlier ones
            break
        # A sliding layer has dropped what no later token can see.
        kept = mask[len(mask) - layer.keys.shape[2] :].to(layer.keys.device)
        layers.append((layer.keys[row][:, kept], layer.values[row][:, kept]))
    return States(int(mask.sum()), layers)


def extend_cache(cache: Any, rows: Sequence[States], mask: Tensor) -> None:
    """Grow the cache to the width of the [rows, columns] mask, using the states up on the way."""
    cache = self_attention(cache)
    past, lengths = int(cache.get_seq_length()), [row.length for row in rows]
    for layer in range(len(rows[0].layers)):
        keys, values = zip(*(row.layers.pop(0) for row in rows), strict=True)
        cache.update(*(_pad(each, lengths, mask)[:, :, past:] for each in (keys, values)), layer)


def _pad(rows: Sequence[Tensor], lengths: Sequence[int], mask: Tensor) -> Tensor:
    heads, _, size = rows[0].shape
    padded = rows[0].new_zeros(len(rows), heads, mask.shape[1], size)
    for target, row, length, keep in zip(padded, rows, lengths, mask, strict=True):
        columns = keep.nonzero().view(-1)[length - row.shape[1] :]
        target[:, columns.to(row.device)] = row[:, : len(columns)]
    return padded


def self_attention(cache: Any) -> Any:
    return getattr(cache, "self_attention_cache", cache)
