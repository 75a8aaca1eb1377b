"""A Llama-family forward pass with few dispatches, for drafts.

It works on a copy of the weights, in which Q, K and V are one matrix, gate and up are one matrix,
each norm's gain is folded into the matrix that follows it, and the channels that RoPE turns
together are neighbours, so that RoPE is one complex product.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from hf_ahsd.models.attention import attend
from hf_ahsd.models.cache import LaneCache, Placement
from hf_ahsd.models.draft_kernels import DraftKernel
from hf_ahsd.models.int8 import rotate
from hf_ahsd.models.kernel_timing import Linear
from hf_ahsd.models.layout import Block
from hf_ahsd.models.llama_family import layer_windows


@dataclass
class _Layer:
    qkv: Linear
    out: Linear
    gate_up: Linear
    down: Linear
    down_scales: bool  # whether each token is scaled on its own, which a bias rules out
    qk_gain: Tensor | None  # [query heads + key heads, head size]; Qwen3 norms each head
    window: int | None


class LeanForward:
    """With an `int8` kernel, activations are fp32, and every product's input is rotated."""

    @torch.inference_mode()
    def __init__(self, model: Any, int8: DraftKernel | None) -> None:
        config, body = model.config, model.model
        self.device: torch.device = model.device
        self.groups: int = config.num_attention_heads // config.num_key_value_heads
        self._int8 = int8
        self._dtype = torch.float32 if int8 else model.dtype
        self._heads, self._kv_heads = config.num_attention_heads, config.num_key_value_heads
        self._head_size = body.layers[0].self_attn.head_dim
        self._epsilon = config.rms_norm_eps
        self._least_length = torch.tensor(math.sqrt(config.hidden_size * self._epsilon))
        self._embedding = body.embed_tokens.weight.detach()

        # One product serves the whole QKV output: V's heads turn by an angle of zero.
        turned = self._heads + self._kv_heads
        is_turned = (torch.arange(turned + self._kv_heads, device=self.device) < turned)[:, None]
        self._frequencies = body.rotary_emb.original_inv_freq.float() * is_turned
        self._rope_scale = torch.where(is_turned, body.rotary_emb.attention_scaling, 1.0).float()

        layers = zip(body.layers, layer_windows(model), strict=False)
        self._layers = [self._copy_layer(layer, window) for layer, window in layers]
        self._windows = list({layer.window for layer in self._layers})
        self._head = self._reader(*self._join([model.lm_head]), body.norm)

    def __call__(self, block: Block, cache: LaneCache, outputs: int) -> Tensor:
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
        embedded = functional.embedding(tokens.view(-1), self._embedding)
        hidden = self._hadamard_rotate(embedded.to(self._dtype))
        angles = positions.view(-1, 1, 1) * self._frequencies
        turns = torch.polar(self._rope_scale, angles).flatten(1)
        by_window = dict(zip(self._windows, masks, strict=True))

        for index, layer in enumerate(self._layers):
            qkv = self._apply_rope(layer, layer.qkv(self._normalize(hidden)), turns)
            hidden += layer.out(self._attend(qkv, by_window[layer.window], cache, index, at))
            gate, up = layer.gate_up(self._normalize(hidden)).chunk(2, -1)
            hidden += self._project_down(layer, functional.silu(gate).mul_(up))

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

    def _project_down(self, layer: _Layer, inner: Tensor) -> Tensor:
        inner = self._hadamard_rotate(inner)
        if not layer.down_scales or inner.shape[0] == 1:
            return layer.down(inner)
        # All tokens of a pass share one int8 scale, and here a few dwarf the others.
        sizes = torch.linalg.vector_norm(inner, dim=-1, keepdim=True).clamp_(min=1e-12)
        return layer.down(inner.div_(sizes)).mul_(sizes)

    def _normalize(self, hidden: Tensor) -> Tensor:
        if not self._int8:
            return functional.rms_norm(hidden, hidden.shape[-1:], eps=self._epsilon)
        # On the CPU `rms_norm` takes twice as long. The missing factor is in the next matrix.
        length = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True)
        return hidden / length.hypot_(self._least_length)

    def _hadamard_rotate(self, values: Tensor, dim: int = -1) -> Tensor:
        return rotate(values, dim) if self._int8 else values

    def _copy_layer(self, layer: Any, window: int | None) -> _Layer:
        attention, mlp = layer.self_attn, layer.mlp
        size, turned = self._head_size, self._heads + self._kv_heads
        pairs = torch.arange(size, device=self.device).view(2, -1).T.flatten()

        def arrange(qkv: Tensor) -> Tensor:
            qk, v = qkv.unflatten(0, (-1, size)).split([turned, self._kv_heads])
            # Attention mixes whole value heads, so their rotation can be done once, here.
            return torch.cat([qk[:, pairs], self._hadamard_rotate(v, dim=1)]).flatten(0, 1)

        qkv, qkv_bias = self._join([attention.q_proj, attention.k_proj, attention.v_proj])
        qkv_bias = None if qkv_bias is None else arrange(qkv_bias)
        out, out_bias = self._join([attention.o_proj])
        down, down_bias = self._join([mlp.down_proj])
        qk_gain = None
        if hasattr(attention, "q_norm"):
            query_gain = attention.q_norm.weight.expand(self._heads, -1)
            key_gain = attention.k_norm.weight.expand(self._kv_heads, -1)
            qk_gain = torch.cat([query_gain, key_gain])[:, pairs].to(self._dtype)
        return _Layer(
            qkv=self._reader(arrange(qkv), qkv_bias, layer.input_layernorm),
            out=self._writer(
                self._hadamard_rotate(out.unflatten(1, (-1, size))).flatten(1), out_bias
            ),
            gate_up=self._reader(
                *self._join([mlp.gate_proj, mlp.up_proj]), layer.post_attention_layernorm
            ),
            down=self._writer(self._hadamard_rotate(down), down_bias),
            down_scales=bool(self._int8 and self._int8.shares_scale) and down_bias is None,
            qk_gain=qk_gain,
            window=window,
        )

    def _join(self, parts: Sequence[nn.Linear]) -> tuple[Tensor, Tensor | None]:
        weight = torch.cat([part.weight for part in parts]).to(self._dtype)
        if parts[0].bias is None:
            return weight, None
        return weight, torch.cat([part.bias for part in parts]).to(self._dtype)

    def _reader(self, weight: Tensor, bias: Tensor | None, norm: Any) -> Linear:
        """A product that reads the residual stream through `norm`."""
        gain = norm.weight.to(self._dtype) * (math.sqrt(weight.shape[1]) if self._int8 else 1)
        for rows in weight.split(4096):  # in pieces, since the head is large
            rows.copy_(self._hadamard_rotate(rows * gain))
        return self._linear(weight, bias)

    def _writer(self, weight: Tensor, bias: Tensor | None) -> Linear:
        """A product that adds to the residual stream."""
        return self._linear(
            self._hadamard_rotate(weight, dim=0),
            None if bias is None else self._hadamard_rotate(bias),
        )

    def _linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        if self._int8:
            return self._int8.build(weight.contiguous(), bias)
        return lambda inputs: functional.linear(inputs, weight, bias)
