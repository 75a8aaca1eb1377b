"""Runs the passes of a Llama-family model in the compiled core, each as one call.

A token's logits have the same bits whatever else the pass holds. Rows need no padding.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hf_ahsd.forward.llama_family import read_decoder
from hf_ahsd.kernels.cache_specs import Features
from hf_ahsd.kernels.decoder import BoundDecoder, Token
from hf_ahsd.kernels.library import load_core
from hf_ahsd.runner.kv.blocks import BlockCache, BlockSlot
from hf_ahsd.runner.kv.cache import POSITION_SHIFT
from hf_ahsd.runner.kv.layout import Line


class CoreForward:
    def __init__(self, model: Any, cache_dtype: torch.dtype | None = None) -> None:
        """Raises ValueError or AttributeError if the core cannot run the model."""
        if (core := load_core()) is None:
            raise ValueError("There is no compiled core.")
        self.device = torch.device("cpu")
        self._decoder = BoundDecoder(core, read_decoder(model), cache_dtype or model.dtype)

    def new_cache(self, slots: int, features: Features | None) -> BlockCache:
        return BlockCache(self._decoder.cache_layout, features)

    def __call__(self, lines: Sequence[Line], cache: BlockCache) -> Sequence[Tensor]:
        slots = [cache.slot(line.slot.row) for line in lines]
        tokens = []
        for index, (line, slot) in enumerate(zip(lines, slots, strict=True)):
            cache.reserve(slot)
            tokens += _tokens(line, slot, index)
        rows = [slot.blocks for slot in slots]
        if cache.features is None:
            logits = self._decoder(tokens, rows)
        else:
            layers, size = cache.features
            found = torch.empty(len(tokens), len(layers), size, dtype=torch.float32, device="cpu")
            logits = self._decoder(tokens, rows, (layers, found))
            by_slot = found.flatten(1).split([len(line.places) for line in lines])
            for slot, own in zip(slots, by_slot, strict=True):
                cache.store_features(slot, own)
        return logits.split_with_sizes([line.outputs for line in lines])


def _tokens(line: Line, slot: BlockSlot, index: int) -> list[Token]:
    first_output = len(line.places) - line.outputs
    shift = int(slot.attached.get(POSITION_SHIFT, 0))
    return [
        Token(token, at, index, cell, trunk_end, max(at + shift, 0), ancestry, n >= first_output)
        for n, (token, at, cell, trunk_end, ancestry) in enumerate(line.places)
    ]
