"""A Llama-family forward pass with few dispatches, for drafts that the compiled core cannot run.

It works on a copy of the weights, in which Q, K and V are one matrix, gate and up are one matrix,
each norm's gain is folded into the matrix that follows it, and the channels that RoPE turns
together are neighbours, so that RoPE is one complex product.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

from hf_ahsd.executor.families.readers import has_reader, read_decoder
from hf_ahsd.executor.forward.attention import attend
from hf_ahsd.executor.forward.batch import ForwardBatch, PaddedForward
from hf_ahsd.executor.kv.dense import DenseCache, Part, Placement
from hf_ahsd.kernels.binding import Weights
from hf_ahsd.kernels.specs import ActivationKind, AttentionSpec, LayerSpec, MlpSpec, NormSpec
from hf_ahsd.kernels.timings.float_products import float_products
from hf_ahsd.kernels.timings.timing import Linear

_FAMILIES = frozenset({"llama", "mistral", "qwen2", "qwen3"})


def suits_lean(model: PreTrainedModel) -> bool:
    if model.config.model_type not in _FAMILIES or not has_reader(model):
        return False
    try:
        activations = {_parts(layer)[1].activation.kind for layer in read_decoder(model).layers}
        return activations == {ActivationKind.SILU}
    except (AttributeError, ValueError):
        return False


@dataclass
class _Layer:
    qkv: Linear
    out: Linear
    gate_up: Linear
    down: Linear
    qk_gain: Tensor | None  # [query heads + key heads, head size]; Qwen3 norms each head
    window: int | None


class LeanForward(PaddedForward):
    @torch.inference_mode()
    def __init__(self, model: PreTrainedModel) -> None:
        spec = read_decoder(model)
        self.device, self._dtype = model.device, model.dtype
        shape, _ = _parts(spec.layers[0])
        self._groups = shape.heads // shape.kv_heads
        self._heads, self._kv_heads, self._head_size = shape.heads, shape.kv_heads, shape.head_size
        self._epsilon = spec.final_norm.epsilon
        products = float_products(model)
        self._product = products.linear if products else functional.linear
        self._embedding = spec.embedding.data.detach()

        # One product serves the whole QKV output: V's heads turn by an angle of zero.
        turned, [rope] = self._heads + self._kv_heads, spec.ropes
        is_turned = (torch.arange(turned + self._kv_heads, device=self.device) < turned)[:, None]
        self._frequencies = rope.frequencies.float() * is_turned
        self._rope_scale = torch.where(is_turned, rope.scale, 1.0).float()

        self._layers = [self._copy_layer(layer) for layer in spec.layers]
        self._windows = list({layer.window for layer in self._layers})
        self._head = self._linear(*_join([spec.head]), spec.final_norm)

    @torch.inference_mode()
    def run_batch(self, batch: ForwardBatch, cache: DenseCache, outputs: int) -> Tensor:
        masks = [batch.mask(self._dtype, w) if batch.needs_mask(w) else None for w in self._windows]
        tokens, positions, at = batch.tokens, batch.positions, batch.placement
        rows, width = tokens.shape
        hidden = functional.embedding(tokens.view(-1), self._embedding)
        angles = positions.view(-1, 1, 1) * self._frequencies
        turns = torch.polar(self._rope_scale, angles).flatten(1)
        # As `attend` needs them, made once for all layers.
        folded = (None if mask is None else mask.repeat(1, 1, self._groups, 1) for mask in masks)
        by_window = dict(zip(self._windows, folded, strict=True))

        for index, layer in enumerate(self._layers):
            qkv = self._apply_rope(layer, layer.qkv(self._normalize(hidden)), turns)
            hidden += layer.out(self._attend(qkv, by_window[layer.window], cache, index, at))
            gate, up = layer.gate_up(self._normalize(hidden)).chunk(2, -1)
            hidden += layer.down(functional.silu(gate).mul_(up))

        last = hidden.view(rows, width, -1)[:, -outputs:].reshape(rows * outputs, -1)
        return self._head(self._normalize(last)).view(rows, outputs, -1)

    def _apply_rope(self, layer: _Layer, qkv: Tensor, turns: Tensor) -> Tensor:
        if layer.qk_gain is not None:
            qk = qkv.view(len(qkv), -1, self._head_size)[:, : len(layer.qk_gain)]
            qk.copy_(functional.rms_norm(qk, (self._head_size,), eps=self._epsilon) * layer.qk_gain)
        exact = qkv.float()
        exact.view(torch.complex64).mul_(turns)
        return exact.to(self._dtype)

    def _attend(
        self, qkv: Tensor, mask: Tensor | None, cache: DenseCache, index: int, at: Placement
    ) -> Tensor:
        rows, width = at.cells.shape
        heads = qkv.view(rows, width, -1, self._head_size).transpose(1, 2)
        queries, keys_values = heads.split_with_sizes([self._heads, 2 * self._kv_heads], 1)
        keys, values = cache.store(Part("keys and values", index), keys_values, at).chunk(2, 1)
        return attend(queries, keys, values, mask, at.runs).reshape(rows * width, -1)

    def _normalize(self, hidden: Tensor) -> Tensor:
        return functional.rms_norm(hidden, hidden.shape[-1:], eps=self._epsilon)

    def _copy_layer(self, layer: LayerSpec) -> _Layer:
        size, turned = self._head_size, self._heads + self._kv_heads
        pairs = torch.arange(size, device=self.device).view(2, -1).T.flatten()

        def arrange(qkv: Tensor) -> Tensor:
            qk, v = qkv.unflatten(0, (-1, size)).split([turned, self._kv_heads])
            return torch.cat([qk[:, pairs], v]).flatten(0, 1)

        (attention, mlp), mixer = _parts(layer), layer.mixer
        assert mixer is not None
        qkv, qkv_bias = _join(mixer.projection)
        qkv_bias = None if qkv_bias is None else arrange(qkv_bias)
        qk_gain = None
        if attention.query_norm and attention.key_norm:
            gains = (
                attention.query_norm.gain.expand(self._heads, -1),
                attention.key_norm.gain.expand(self._kv_heads, -1),
            )
            qk_gain = torch.cat(gains)[:, pairs].to(self._dtype)
        return _Layer(
            qkv=self._linear(arrange(qkv), qkv_bias, mixer.before),
            out=self._linear(*_join([mixer.output])),
            gate_up=self._linear(*_join(mlp.gate_up), mlp.before),
            down=self._linear(*_join([mlp.down])),
            qk_gain=qk_gain,
            window=attention.window,
        )

    def _linear(self, weight: Tensor, bias: Tensor | None, norm: NormSpec | None = None) -> Linear:
        """One matrix for some layers. The gain of a `norm` is folded into it, in place."""
        weight = weight if norm is None else weight.mul_(norm.gain)
        return functools.partial(self._product, weight=weight, bias=bias)


def _parts(layer: LayerSpec) -> tuple[AttentionSpec, MlpSpec]:
    attention, mlp = layer.mixer and layer.mixer.method, layer.feed_forward.mlp
    assert isinstance(attention, AttentionSpec) and mlp is not None
    return attention, mlp


def _join(parts: Sequence[Weights]) -> tuple[Tensor, Tensor | None]:
    biases = [part.bias for part in parts if part.bias is not None]
    return torch.cat([part.data for part in parts]), torch.cat(biases) if biases else None
