"""LFM2, in which most layers are gated short convolutions."""

from typing import Any

from torch import nn

from hf_ahsd.executor.families.llama import LlamaReader
from hf_ahsd.executor.families.modules import convolution, linears
from hf_ahsd.kernels.binding import Weights
from hf_ahsd.kernels.specs import (
    ActivationKind,
    ActivationSpec,
    AttentionSpec,
    FeedForwardSpec,
    LayerSpec,
    MixerSpec,
    MlpSpec,
    NormSpec,
)


class Lfm2Reader(LlamaReader):
    def layer(self, index: int, layer: Any) -> LayerSpec:
        before = self.norm(layer.operator_norm)
        if layer.is_attention_layer:
            mixer = self.attention_mixer(index, layer.self_attn, before)
        else:
            projection, output = linears(self.own(layer.conv, "ShortConv"), "in_proj", "out_proj")
            mixer = MixerSpec(convolution(layer.conv.conv), [projection], output, before)
        gate, up, down = linears(self.own(layer.feed_forward, "MLP"), "w1", "w3", "w2")
        silu = ActivationSpec(ActivationKind.SILU)
        mlp = MlpSpec([gate, up], down, silu, self.norm(layer.ffn_norm))
        return LayerSpec(mixer, FeedForwardSpec(mlp))

    def attention_weights(self, module: nn.Module) -> list[Weights]:
        return linears(module, "q_proj", "k_proj", "v_proj", "out_proj")

    def attention(self, index: int, module: Any) -> AttentionSpec:
        query, key = self.norm(module.q_layernorm), self.norm(module.k_layernorm)
        return super().attention(index, module)._replace(query_norm=query, key_norm=key)

    def final_norm(self) -> NormSpec:
        return self.norm(self.tower.embedding_norm)
