"""Moves states between transformers' padded caches and the engine's unpadded rows."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache
from transformers.cache_utils import DummyLayer

from hf_ahsd.executor.kv.cache import States
from hf_ahsd.kernels.recurrent import LayerState


def read_cached_row(cache: Cache, row: int, mask: Tensor) -> States:
    """`mask` covers the columns that the cache has read."""
    layers, recurrent = [], []
    for layer in self_attention(cache).layers:
        if is_recurrent(layer):
            inputs = layer.conv_states[0][row, :, -layer.conv_kernel_size[0] :]
            matrices = layer.recurrent_states[0]
            recurrent.append(LayerState(inputs, None if matrices is None else matrices[row]))
        elif layer.keys is not None:  # the last layers may use the keys of earlier ones
            # A sliding layer has dropped what no later token can see.
            kept = mask[len(mask) - layer.keys.shape[2] :].to(layer.keys.device)
            layers.append((layer.keys[row][:, kept], layer.values[row][:, kept]))
    return States(int(mask.sum()), layers, recurrent)


def extend_cache(cache: Cache, rows: Sequence[States], mask: Tensor) -> None:
    """Grow the cache to the width of the [rows, columns] mask, using the states up on the way."""
    cache = self_attention(cache)
    past, lengths = int(cache.get_seq_length()), [row.length for row in rows]
    recurrent = [at for at, layer in enumerate(cache.layers) if is_recurrent(layer)]
    for at, states in zip(
        recurrent, zip(*(row.recurrent for row in rows), strict=True), strict=True
    ):
        _set_state(cache.layers[at], states, mask.shape[1])
    idle = [at for at, layer in enumerate(cache.layers) if isinstance(layer, DummyLayer)]
    attending = (at for at in itertools.count() if at not in recurrent and at not in idle)
    for layer in itertools.islice(attending, len(rows[0].layers)):
        keys, values = zip(*(row.layers.pop(0) for row in rows), strict=True)
        cache.update(*(_pad(each, lengths, mask)[:, :, past:] for each in (keys, values)), layer)


def is_recurrent(layer: nn.Module) -> bool:
    return hasattr(layer, "conv_states")


def _set_state(layer: Any, rows: Sequence[LayerState], columns: int) -> None:
    layer.update_conv_state(torch.stack([row.inputs for row in rows]))
    if matrices := [row.matrices for row in rows if row.matrices is not None]:
        layer.update_recurrent_state(torch.stack(matrices))
    layer.cumulative_length_linear.fill_(columns)


def _pad(rows: Sequence[Tensor], lengths: Sequence[int], mask: Tensor) -> Tensor:
    heads, _, size = rows[0].shape
    padded = rows[0].new_zeros(len(rows), heads, mask.shape[1], size)
    for target, row, length, keep in zip(padded, rows, lengths, mask, strict=True):
        columns = keep.nonzero().view(-1)[length - row.shape[1] :]
        target[:, columns.to(row.device)] = row[:, : len(columns)]
    return padded


def self_attention(cache: Cache) -> Any:
    return getattr(cache, "self_attention_cache", cache)
