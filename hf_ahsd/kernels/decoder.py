"""The core's whole pass: what it needs to know of a model, and the checked call."""

import array
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hf_ahsd.kernels.cache import CacheLayout, RowBlocks
from hf_ahsd.kernels.cache_specs import KeyValues
from hf_ahsd.kernels.library import Core
from hf_ahsd.kernels.structs import (
    Batch,
    Binder,
    Decoder,
    Layer,
    Norm,
    Rope,
    Weights,
    check_tensor,
)


class NormSpec(NamedTuple):
    gain: Tensor
    epsilon: float


class RopeSpec(NamedTuple):
    frequencies: Tensor
    scale: float


class LayerSpec(NamedTuple):
    #: Each is one matrix, or several whose outputs follow one another.
    qkv: Sequence[Weights]
    out: Sequence[Weights]
    gate_up: Sequence[Weights]
    down: Sequence[Weights]
    before_attention: NormSpec
    query: NormSpec | None
    key: NormSpec | None
    after_attention: NormSpec | None
    before_mlp: NormSpec
    after_mlp: NormSpec | None
    #: An index into the decoder's `ropes`.
    rope: int | None
    window: int | None
    attention_scale: float
    uses_gelu: bool


class DecoderSpec(NamedTuple):
    embedding: Tensor
    embedding_scale: float
    heads: int
    kv_heads: int
    head_size: int
    layers: Sequence[LayerSpec]
    ropes: Sequence[RopeSpec]
    final_norm: NormSpec
    head: Weights

    @property
    def cache_specs(self) -> list[KeyValues]:
        return [KeyValues(self.kv_heads, self.head_size, layer.window) for layer in self.layers]


class Token(NamedTuple):
    """It sees the cells before `trunk_end`, and those from there on that its `ancestry` flags."""

    id: int
    position: int
    slot: int
    cell: int
    trunk_end: int
    rope_position: int
    ancestry: bytes
    wants_logits: bool


class BoundDecoder:
    """Raises ValueError unless the shapes fit together. It reads the weights where they are."""

    def __init__(self, core: Core, spec: DecoderSpec, dtype: torch.dtype) -> None:
        """Keys and values are rounded to `dtype`. Only an all-fp32 model keeps them in 32 bits."""
        self._core, self._spec, self._binder = core, spec, Binder()
        self._vocabulary, self._hidden = spec.embedding.shape
        if min(spec.heads, spec.kv_heads, spec.head_size, len(spec.layers)) < 1:
            raise ValueError("The core needs at least one layer, head and channel.")
        if spec.heads % spec.kv_heads:
            raise ValueError(f"{spec.heads} heads cannot share {spec.kv_heads} key heads evenly.")
        table = check_tensor("the embedding", spec.embedding, spec.embedding.shape)
        self._decoder = Decoder(
            self._binder.matrix(Weights(table, self._vocabulary, self._hidden)),
            spec.embedding_scale,
            *(spec.heads, spec.kv_heads, spec.head_size, len(spec.layers), len(spec.ropes)),
            (Layer * len(spec.layers))(*map(self._layer, spec.layers)),
            (Rope * len(spec.ropes))(*map(self._rope, spec.ropes)),
            self._norm(spec.final_norm, self._hidden),
            self._binder.projection([spec.head], self._hidden, spec.head.outputs),
        )
        is_int16 = dtype.itemsize == 2 or any(layer.out[0].is_int8 for layer in spec.layers)
        self.cache_layout = CacheLayout(core, spec.cache_specs, dtype, is_int16)

    def __call__(
        self,
        tokens: Sequence[Token],
        rows: Sequence[RowBlocks],
        features: tuple[Sequence[int], Tensor] | None = None,
    ) -> Tensor:
        """The logits of the tokens that want them. A token's slot is an index into `rows`.

        `features` are some layers, and the [tokens, layers, hidden] tensor that gets their inputs.
        """
        cache, numbers, flags = self.cache_layout.bind(rows), array.array("i"), array.array("B")
        for token in tokens:
            self._check(token, rows)
            numbers.extend((*token[:-2], len(flags), bool(token.wants_logits)))
            flags.frombytes(token.ancestry)
        batch = Batch(len(tokens), numbers.buffer_info()[0], flags.buffer_info()[0])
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
        self._core.call("decode", self._decoder, cache, batch, logits)
        return logits

    def _check(self, token: Token, rows: Sequence[RowBlocks]) -> None:
        if not 0 <= token.id < self._vocabulary:
            raise IndexError(f"Token {token.id} is outside a vocabulary of {self._vocabulary}.")
        fits = 0 <= token.slot < len(rows) and 0 <= token.position <= token.cell
        if not fits or not 0 <= token.trunk_end == token.cell + 1 - len(token.ancestry):
            raise ValueError(f"{token} does not fit a pass of {len(rows)} rows.")
        for window, table in zip(self.cache_layout.windows, rows[token.slot].tables, strict=True):
            earliest = max(token.position - window + 1, 0) if window else 0
            if not table.holds(min(earliest, token.trunk_end), token.cell + 1):
                raise ValueError(f"{token} does not fit the blocks of its row.")

    def _layer(self, layer: LayerSpec) -> Layer:
        spec, hidden, projection = self._spec, self._hidden, self._binder.projection
        queries, inner = spec.heads * spec.head_size, layer.down[0].inputs
        if layer.rope not in (None, *range(len(spec.ropes))) or (layer.window or 0) < 0:
            raise ValueError(f"There is no RoPE {layer.rope}, or no window of {layer.window}.")
        return Layer(
            projection(layer.qkv, hidden, queries + 2 * spec.kv_heads * spec.head_size),
            projection(layer.out, queries, hidden),
            projection(layer.gate_up, hidden, 2 * inner),
            projection(layer.down, inner, hidden),
            self._norm(layer.before_attention, hidden),
            self._optional_norm(layer.query, spec.head_size),
            self._optional_norm(layer.key, spec.head_size),
            self._optional_norm(layer.after_attention, hidden),
            self._norm(layer.before_mlp, hidden),
            self._optional_norm(layer.after_mlp, hidden),
            -1 if layer.rope is None else layer.rope,
            min(layer.window or 0, 2**31 - 1),
            layer.attention_scale,
            layer.uses_gelu,
        )

    def _norm(self, norm: NormSpec, size: int) -> Norm:
        return Norm(self._binder.vector("a norm's gain", norm.gain, size), norm.epsilon)

    def _optional_norm(self, norm: NormSpec | None, size: int) -> Norm:
        return Norm() if norm is None else self._norm(norm, size)

    def _rope(self, rope: RopeSpec) -> Rope:
        pairs = min(len(rope.frequencies), self._spec.head_size // 2)
        return Rope(self._binder.vector("RoPE's table", rope.frequencies, pairs), pairs, rope.scale)
