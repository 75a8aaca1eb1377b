"""The core's whole pass: what it needs to know of a model, and the checked call."""

import array
import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hf_ahsd.kernels.library import Core
from hf_ahsd.kernels.structs import (
    TYPES,
    Batch,
    Binder,
    Cache,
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


class BoundCache:
    """The keys and the values of each layer, all [slots, heads, cells, head size]."""

    def __init__(self, buffers: Sequence[Tensor]) -> None:
        if not buffers or buffers[0].dim() != 4:
            raise ValueError("The core needs a cache of buffers with four dimensions.")
        self._binder, like = Binder(), check_tensor("the cache", buffers[0], buffers[0].shape)
        self.shape = len(buffers), *like.shape
        starts = [self._binder.address("the cache", b, like.shape, [like.dtype]) for b in buffers]
        pointers = (ctypes.c_void_p * len(starts))(*starts)
        self.struct = Cache(pointers, TYPES[like.dtype], like.shape[2])


class BoundDecoder:
    """Raises ValueError unless the shapes fit together. It reads the weights where they are."""

    def __init__(self, core: Core, spec: DecoderSpec) -> None:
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

    def __call__(
        self,
        tokens: Sequence[Token],
        cache: BoundCache,
        moves: Sequence[int] = (),
        features: tuple[Sequence[int], Tensor] | None = None,
    ) -> Tensor:
        """The logits of the tokens that want them.

        `moves` are made in the cache first: the slot, the source cell and the target cell of each.
        `features` are some layers, and the [tokens, layers, hidden] tensor that gets their inputs.
        """
        spec, (buffers, slots, heads, cells, size) = self._spec, cache.shape
        if (buffers, heads, size) != (2 * len(spec.layers), spec.kv_heads, spec.head_size):
            raise ValueError(f"A cache of shape {cache.shape} is another model's.")
        limits = (slots, cells, cells) * (len(moves) // 3)
        if len(limits) != len(moves) or not all(map(_is_index, moves, limits)):
            raise ValueError(f"A move leaves {slots} slots of {cells} cells: {moves}.")
        numbers, flags = array.array("i"), array.array("B")
        for token in tokens:
            self._check(token, slots, cells)
            numbers.extend((*token[:-2], len(flags), bool(token.wants_logits)))
            flags.frombytes(token.ancestry)
        arrays = numbers, flags, array.array("i", moves)
        batch = Batch(len(tokens), len(moves) // 3, *(each.buffer_info()[0] for each in arrays))
        if features is not None:
            layers, wanted = (
                array.array("i", features[0]),
                (len(tokens), len(features[0]), self._hidden),
            )
            if not all(_is_index(each, len(spec.layers) + 1) for each in layers):
                raise ValueError(
                    f"There are {len(spec.layers)} layers, so not all of {features[0]}."
                )
            batch.feature_count, batch.feature_layers = len(layers), layers.buffer_info()[0]
            batch.features = check_tensor(
                "features", features[1], wanted, [torch.float32]
            ).data_ptr()
        shape = sum(bool(token.wants_logits) for token in tokens), spec.head.outputs
        logits = torch.empty(shape, dtype=torch.float32, device="cpu")
        self._core.call("decode", self._decoder, cache.struct, batch, logits)
        return logits

    def _check(self, token: Token, slots: int, cells: int) -> None:
        if not 0 <= token.id < self._vocabulary:
            raise IndexError(f"Token {token.id} is outside a vocabulary of {self._vocabulary}.")
        fits = 0 <= token.slot < slots and 0 <= token.position <= token.cell < cells
        if not fits or not 0 <= token.trunk_end == token.cell + 1 - len(token.ancestry):
            raise ValueError(f"{token} does not fit {slots} slots of {cells} cells.")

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


def _is_index(value: int, limit: int) -> bool:
    return 0 <= value < limit
