"""The checked call of the core's whole pass."""

import array
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hf_ahsd.kernels.binding import check_tensor
from hf_ahsd.kernels.cache import CacheLayout, RowBlocks
from hf_ahsd.kernels.layers import DecoderBinder
from hf_ahsd.kernels.library import Core
from hf_ahsd.kernels.specs import DecoderSpec
from hf_ahsd.kernels.structs import ROPE_AXES, Batch


class Token(NamedTuple):
    """A token of a pass. It sees the cells before `trunk_end`, and those that `ancestry` flags."""

    id: int
    position: int
    slot: int
    cell: int
    trunk_end: int
    rope_positions: Sequence[int]
    ancestry: bytes
    wants_logits: bool
    #: It gets a copy of the row's recurrent state after this token.
    checkpoint: Tensor | None = None
    #: In place of its row of the table, as for a part of an image.
    embedding: Tensor | None = None
    #: The name of its only adapter, in place of the active ones. An unknown name stands for none.
    adapter: str | None = None


class BoundDecoder:
    """Raises ValueError unless the shapes fit together. It reads the weights where they are."""

    def __init__(self, core: Core, spec: DecoderSpec, dtype: torch.dtype) -> None:
        """Keys and values are rounded to `dtype`. Only an all-fp32 model keeps them in 32 bits."""
        self._core, self._spec, self._bound = core, spec, DecoderBinder(spec)
        self._vocabulary, self._hidden = spec.embedding.outputs, spec.embedding.inputs
        mixers = [each.mixer for each in spec.layers if each.mixer]
        # x86 multiplies 16-bit integers twice as fast as floats.
        is_int16 = dtype.itemsize == 2 or any(each.output.format for each in mixers)
        key_values, recurrent = self._bound.key_values, self._bound.recurrent
        self.cache_layout = CacheLayout(core, key_values, dtype, is_int16, recurrent)

    def __call__(
        self,
        tokens: Sequence[Token],
        rows: Sequence[RowBlocks],
        features: tuple[Sequence[int], Tensor] | None = None,
    ) -> Tensor:
        """The logits of the tokens that want them. A token's slot is an index into `rows`.

        `features` are some layers, and the [tokens, layers, hidden] tensor that gets their inputs.
        """
        cache, aliases = self.cache_layout.bind(rows), self._spec.aliases
        adapters = self._bound.adapter_numbers
        numbers, flags = array.array("i"), array.array("B")
        checkpoints, embeddings = array.array("Q"), array.array("Q")
        for token in tokens:
            self._check(token_id := aliases.get(token.id, token.id), token, rows)
            numbers.extend((token_id, token.position, token.slot, token.cell, token.trunk_end))
            numbers.extend((*token.rope_positions, token.wants_logits, len(flags)))
            numbers.append(_listed(token.checkpoint, checkpoints))
            numbers.append(_listed(token.embedding, embeddings))
            numbers.append(0 if token.adapter is None else adapters.get(token.adapter, -1))
            flags.frombytes(token.ancestry)
        arrays = numbers, flags, checkpoints, embeddings
        batch = Batch(len(tokens), *(each.buffer_info()[0] for each in arrays))
        if features is not None:
            layers, count = array.array("i", features[0]), len(self._spec.layers)
            if not all(0 <= each <= count for each in layers):
                raise ValueError(f"There are {count} layers, so not all of {features[0]}.")
            wanted = len(tokens), len(layers), self._hidden
            check_tensor("features", features[1], wanted, [torch.float32])
            batch.feature_count, batch.feature_layers = len(layers), layers.buffer_info()[0]
            batch.features = features[1].data_ptr()
        shape = sum(bool(token.wants_logits) for token in tokens), self._spec.head.outputs
        logits = torch.empty(shape, dtype=torch.float32, device="cpu")
        self._core.call("decode", self._bound.decoder, cache, batch, logits)
        return logits

    def _check(self, token_id: int, token: Token, rows: Sequence[RowBlocks]) -> None:
        if not 0 <= token_id < self._vocabulary:
            raise IndexError(f"Token {token_id} is outside a vocabulary of {self._vocabulary}.")
        fits = 0 <= token.slot < len(rows) and 0 <= token.position <= token.cell
        fits = fits and len(token.rope_positions) == ROPE_AXES
        if not fits or not 0 <= token.trunk_end == token.cell + 1 - len(token.ancestry):
            raise ValueError(f"{token} does not fit a pass of {len(rows)} rows.")
        row = rows[token.slot]
        for window, table in zip(self.cache_layout.windows, row.tables, strict=True):
            earliest = max(token.position - window + 1, 0) if window else 0
            if not table.holds(min(earliest, token.trunk_end), token.cell + 1):
                raise ValueError(f"{token} does not fit the blocks of its row.")
        if row.recurrent is not None and len(token.ancestry) > row.recurrent.room:
            raise ValueError(f"The row has no room for the trace of {token}.")
        if token.checkpoint is not None:
            self.cache_layout.recurrent.check(token.checkpoint)
        if token.embedding is not None:
            check_tensor("an embedding", token.embedding, (self._hidden,), [torch.float32])


def _listed(tensor: Tensor | None, addresses: "array.array[int]") -> int:
    """The index of an address, which is added to the list if it is new, or -1."""
    if tensor is None:
        return -1
    addresses.append(tensor.data_ptr())
    return len(addresses) - 1
