"""Runs a model's passes in the compiled core, each as one call.

A token's logits have the same bits whatever else the pass holds. Rows need no padding.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_ahsd.executor.families.readers import read_decoder
from hf_ahsd.executor.kv.blocks import BlockCache, BlockSlot
from hf_ahsd.executor.kv.cache import EMBEDDINGS, POSITION_SHIFT, PROMPT_POSITIONS
from hf_ahsd.executor.kv.layout import Line
from hf_ahsd.kernels.cache_specs import Features
from hf_ahsd.kernels.decoder import BoundDecoder, Token
from hf_ahsd.kernels.library import load_core
from hf_ahsd.kernels.structs import ROPE_AXES


class CoreForward:
    #: Each row may have its own.
    picks_adapters = True

    def __init__(self, model: PreTrainedModel, cache_dtype: torch.dtype | None = None) -> None:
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
            tokens += _tokens(line, slot, index, cache)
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


def _tokens(line: Line, slot: BlockSlot, index: int, cache: BlockCache) -> list[Token]:
    first_output, shifts = len(line.places) - line.outputs, _shifts(slot)
    checkpoints = cache.new_checkpoints(slot, slot.end - len(line.places))
    tokens, embedded = [], len(slot.attached.get(EMBEDDINGS, ()))
    is_shifted = any(shifts)
    for number, (token_id, position, cell, trunk_end, ancestry) in enumerate(line.places):
        turns, embedding = [position] * ROPE_AXES, None
        if position < embedded:
            turns = slot.attached[PROMPT_POSITIONS][position].tolist()
            embedding = slot.attached[EMBEDDINGS][position]
        elif is_shifted:
            turns = [max(position + shift, 0) for shift in shifts]
        place = token_id, position, index, cell, trunk_end, turns, ancestry
        extras = checkpoints.get(cell + 1), embedding, slot.adapter
        tokens.append(Token(*place, number >= first_output, *extras))
    return tokens


def _shifts(slot: BlockSlot) -> list[int]:
    """The shift on each of RoPE's axes. A model may number its text on one more, before those."""
    if POSITION_SHIFT not in slot.attached:
        return [0] * ROPE_AXES
    return slot.attached[POSITION_SHIFT].flatten()[-ROPE_AXES:].expand(ROPE_AXES).tolist()
