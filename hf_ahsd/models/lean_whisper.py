"""Whisper's decoder with few dispatches, for drafts. The model itself has read the audio."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from hf_ahsd.kernels.products import linear
from hf_ahsd.models.cache import LaneCache
from hf_ahsd.models.int8_layers import Int8Weight
from hf_ahsd.models.kernel_timing import Linear
from hf_ahsd.models.layout import Block, PaddedForward


def suits_lean_whisper(model: Any) -> bool:
    return bool(model.config.model_type == "whisper" and model.config.activation_function == "gelu")


@dataclass
class _Layer:
    """Each of `qkv`, `audio_query` and `up` has the gain and bias of a layer norm folded in."""

    qkv: Linear
    out: Linear
    audio_query: Linear
    audio_out: Linear
    up: Linear
    down: Linear


class LeanWhisperForward(PaddedForward):
    """It keeps the stock forward's keys and values, so it can go on from them."""

    @torch.inference_mode()
    def __init__(self, model: Any, int8: bool = False) -> None:
        decoder = model.get_decoder()
        self.device = model.device
        self._int8 = int8
        self._dtype = torch.float32 if int8 else model.dtype
        self._heads = model.config.decoder_attention_heads
        self._embedding = decoder.embed_tokens.weight.detach()
        self._positions = decoder.embed_positions.weight.detach()
        self._layers = [self._copy_layer(layer) for layer in decoder.layers]
        self._head = self._linear([model.proj_out], decoder.layer_norm)

    @torch.inference_mode()
    def run_block(self, block: Block, cache: LaneCache, outputs: int) -> Tensor:
        (rows, width), at = block.tokens.shape, block.placement
        positions = block.model_positions(cache).clamp(max=len(self._positions) - 1)
        hidden = (self._embedding[block.tokens] + self._positions[positions]).flatten(0, 1)
        hidden, mask = hidden.to(self._dtype), block.mask(self._dtype)

        def heads(values: Tensor, parts: int) -> tuple[Tensor, ...]:
            return values.view(rows, width, parts, self._heads, -1).permute(2, 0, 3, 1, 4).unbind()

        for index, layer in enumerate(self._layers):
            queries, keys, values = heads(layer.qkv(_normalize(hidden)), 3)
            keys = at.gather(cache.store(2 * index, keys, at))
            values = at.gather(cache.store(2 * index + 1, values, at))
            hidden += layer.out(_attend(queries, keys, values, mask))
            [queries] = heads(layer.audio_query(_normalize(hidden)), 1)
            keys, values = (cache.attached((name, index), at) for name in "kv")
            hidden += layer.audio_out(_attend(queries.to(keys.dtype), keys, values).to(self._dtype))
            hidden += layer.down(functional.gelu(layer.up(_normalize(hidden))))

        last = hidden.view(rows, width, -1)[:, -outputs:].flatten(0, 1)
        return self._head(_normalize(last)).view(rows, outputs, -1)

    def _copy_layer(self, layer: Any) -> _Layer:
        own, audio = layer.self_attn, layer.encoder_attn
        return _Layer(
            qkv=self._linear([own.q_proj, own.k_proj, own.v_proj], layer.self_attn_layer_norm),
            out=self._linear([own.out_proj]),
            audio_query=self._linear([audio.q_proj], layer.encoder_attn_layer_norm),
            audio_out=self._linear([audio.out_proj]),
            up=self._linear([layer.fc1], layer.final_layer_norm),
            down=self._linear([layer.fc2]),
        )

    def _linear(self, parts: list[nn.Linear], norm: Any = None) -> Linear:
        weight = torch.cat([part.weight for part in parts]).float()
        bias = torch.cat(
            [p.weight.new_zeros(len(p.weight)) if p.bias is None else p.bias for p in parts]
        ).float()
        if norm is not None:
            weight, bias = weight * norm.weight, bias + weight @ norm.bias.float()
        if not self._int8:
            weight, bias = weight.to(self._dtype), bias.to(self._dtype)
            return lambda inputs: functional.linear(inputs, weight, bias)
        weights = Int8Weight(weight).weights(bias)
        return lambda inputs: linear(inputs, weights)


def _normalize(hidden: Tensor) -> Tensor:
    return functional.layer_norm(hidden, hidden.shape[-1:])


def _attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None) -> Tensor:
    attended = functional.scaled_dot_product_attention(queries, keys, values, mask)
    return attended.transpose(1, 2).flatten(2).flatten(0, 1)
