"""A Llama-family forward pass with few dispatches, for drafts that the compiled core cannot run.

It works on a copy of the weights, in which Q, K and V are one matrix, gate and up are one matrix,
each norm's gain is folded into the matrix that follows it, and the channels that RoPE turns
together are neighbours, so that RoPE is one complex product.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from hf_ahsd.models.attention import attend
from hf_ahsd.models.cache import LaneCache, Placement
from hf_ahsd.models.float_products import float_products
from hf_ahsd.models.kernel_timing import Linear
from hf_ahsd.models.layout import Block, PaddedForward
from hf_ahsd.models.llama_family import is_llama_family, layer_windows

_FAMILIES = frozenset({"llama", "mistral", "qwen2", "qwen3"})


def suits_lean(model: Any) -> bool:
    config = model.config
    return config.model_type in _FAMILIES and is_llama_family(model) and config.hidden_act == "silu"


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
    def __init__(self, model: Any) -> None:
        config, body = model.config, model.model
        self.device = model.device
        self.groups: int = config.num_attention_heads // config.num_key_value_heads
        self._dtype = model.dtype
        self._heads, self._kv_heads = config.num_attention_heads, config.num_key_value_heads
        self._head_size = body.layers[0].self_attn.head_dim
        self._epsilon = config.rms_norm_eps
        products = float_products(model)
        self._product = products.linear if products else functional.linear
        self._embedding = body.embed_tokens.weight.detach()

        # One product serves the whole QKV output: V's heads turn by an angle of zero.
        turned = self._heads + self._kv_heads
        is_turned = (torch.arange(turned + self._kv_heads, device=self.device) < turned)[:, None]
        self._frequencies = body.rotary_emb.original_inv_freq.float() * is_turned
        self._rope_scale = torch.where(is_turned, body.rotary_emb.attention_scaling, 1.0).float()

        layers = zip(body.layers, layer_windows(model), strict=False)
        self._layers = [self._copy_layer(layer, window) for layer, window in layers]
        self._windows = list({layer.window for layer in self._layers})
        self._head = self._linear(*_join([model.lm_head]), body.norm)

    def run_block(self, block: Block, cache: LaneCache, outputs: int) -> Tensor:
        masks = [block.folded_mask(self._dtype, window, self.groups) for window in self._windows]
        return self.run(block.tokens, block.positions, masks, block.placement, cache, outputs)

    def masks(self, block: Block) -> list[Tensor]:
        return [block.mask(self._dtype, window) for window in self._windows]

    @torch.inference_mode()
    def run(
        self,
        tokens: Tensor,
        positions: Tensor,
        masks: Sequence[Tensor | None],
        at: Placement,
        cache: LaneCache,
        outputs: int,
    ) -> Tensor:
        """The pass itself. It never waits for the device, so a graph can capture it."""
        rows, width = tokens.shape
        hidden = functional.embedding(tokens.view(-1), self._embedding)
        angles = positions.view(-1, 1, 1) * self._frequencies
        turns = torch.polar(self._rope_scale, angles).flatten(1)
        by_window = dict(zip(self._windows, masks, strict=True))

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
        self, qkv: Tensor, mask: Tensor | None, cache: LaneCache, index: int, at: Placement
    ) -> Tensor:
        rows, width = at.cells.shape
        heads = qkv.view(rows, width, -1, self._head_size).transpose(1, 2)
        queries, keys_values = heads.split_with_sizes([self._heads, 2 * self._kv_heads], 1)
        keys, values = cache.store(index, keys_values, at).chunk(2, 1)
        return attend(queries, keys, values, mask, at.runs).reshape(rows * width, -1)

    def _normalize(self, hidden: Tensor) -> Tensor:
        return functional.rms_norm(hidden, hidden.shape[-1:], eps=self._epsilon)

    def _copy_layer(self, layer: Any, window: int | None) -> _Layer:
        attention, mlp = layer.self_attn, layer.mlp
        size, turned = self._head_size, self._heads + self._kv_heads
        pairs = torch.arange(size, device=self.device).view(2, -1).T.flatten()

        def arrange(qkv: Tensor) -> Tensor:
            qk, v = qkv.unflatten(0, (-1, size)).split([turned, self._kv_heads])
            return torch.cat([qk[:, pairs], v]).flatten(0, 1)

        qkv, qkv_bias = _join([attention.q_proj, attention.k_proj, attention.v_proj])
        qkv_bias = None if qkv_bias is None else arrange(qkv_bias)
        qk_gain = None
        if hasattr(attention, "q_norm"):
            query_gain = attention.q_norm.weight.expand(self._heads, -1)
            key_gain = attention.k_norm.weight.expand(self._kv_heads, -1)
            qk_gain = torch.cat([query_gain, key_gain])[:, pairs]
        return _Layer(
            qkv=self._linear(arrange(qkv), qkv_bias, layer.input_layernorm),
            out=self._linear(*_join([attention.o_proj])),
            gate_up=self._linear(
                *_join([mlp.gate_proj, mlp.up_proj]), layer.post_attention_layernorm
            ),
            down=self._linear(*_join([mlp.down_proj])),
            qk_gain=qk_gain,
            window=window,
        )

    def _linear(self, weight: Tensor, bias: Tensor | None, norm: Any = None) -> Linear:
        """With a `norm`, its gain is folded into the weight, in place."""
        weight = weight if norm is None else weight.mul_(norm.weight)
        return functools.partial(self._product, weight=weight, bias=bias)


def _join(parts: Sequence[nn.Linear]) -> tuple[Tensor, Tensor | None]:
    weight = torch.cat([part.weight for part in parts])
    return weight, None if parts[0].bias is None else torch.cat([part.bias for part in parts])
