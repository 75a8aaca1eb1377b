"""Runs the passes of a Llama-family model in the compiled core, each as one call.

A token's logits have the same bits whatever else the pass holds. Rows need no padding.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hf_ahsd.forward.llama_family import read_decoder
from hf_ahsd.kernels.decoder import BoundDecoder, Token
from hf_ahsd.kernels.library import load_core
from hf_ahsd.runner.kv.cache import SlotCache
from hf_ahsd.runner.kv.layout import POSITION_SHIFT, Line


class CoreForward:
    is_core = True

    def __init__(self, model: Any, cache_dtype: torch.dtype | None = None) -> None:
        """Raises ValueError or AttributeError if the core cannot run the model."""
        if (core := load_core()) is None:
            raise ValueError("There is no compiled core.")
        spec = read_decoder(model)
        self.device = torch.device("cpu")
        self._decoder = BoundDecoder(core, spec)
        self._buffer_count, self._hidden = 2 * len(spec.layers), spec.embedding.shape[1]
        shape = 0, spec.kv_heads, 0, spec.head_size
        self._states = torch.empty(shape, dtype=cache_dtype or model.dtype, device="cpu")

    def __call__(self, lines: Sequence[Line], cache: SlotCache) -> Sequence[Tensor]:
        tokens = [token for line in lines for token in _tokens(line, cache)]
        span = max(line.slot.end for line in lines)
        buffers = cache.for_core(self._buffer_count, self._states, span)
        moves, layers = cache.take_moves(), cache.feature_layers
        if not layers:
            logits = self._decoder(tokens, buffers, moves)
        else:
            features = self._states.new_empty(
                len(tokens), len(layers), self._hidden, dtype=torch.float32
            )
            logits = self._decoder(tokens, buffers, moves, (layers, features))
            like = self._states.new_empty(0, 1, 0, features[0].numel())
            kept = cache.feature_buffer(like, span)[:, 0]
            kept[moves[::3], moves[2::3]] = kept[moves[::3], moves[1::3]]
            kept[[t.slot for t in tokens], [t.cell for t in tokens]] = features.flatten(1).to(like)
        return logits.split_with_sizes([line.outputs for line in lines])


def _tokens(line: Line, cache: SlotCache) -> list[Token]:
    slot, first_output = line.slot.index, len(line.places) - line.outputs
    shifts = cache.attached.get(POSITION_SHIFT)
    shift = 0 if shifts is None else int(shifts[slot])
    return [
        Token(token, at, slot, cell, trunk_end, max(at + shift, 0), ancestry, n >= first_output)
        for n, (token, at, cell, trunk_end, ancestry) in enumerate(line.places)
    ]
