"""LFM2, dense or with experts, in which most layers are gated short convolutions."""

from typing import Any

from torch import nn

from hf_ahsd.executor.families.llama import LlamaReader
from hf_ahsd.executor.families.modules import convolution, linears, require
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

_SILU = ActivationSpec(ActivationKind.SILU)


class Lfm2Reader(LlamaReader):
    def layer(self, index: int, layer: Any) -> LayerSpec:
        before = self.norm(layer.operator_norm)
        if layer.is_attention_layer:
            mixer = self.attention_mixer(index, layer.self_attn, before)
        else:
            projection, output = linears(self.own(layer.conv, "ShortConv"), "in_proj", "out_proj")
            mixer = MixerSpec(convolution(layer.conv.conv), [projection], output, before)
        return LayerSpec(mixer, self.feed_forward(layer, self.norm(layer.ffn_norm)))

    def feed_forward(self, layer: Any, before: NormSpec) -> FeedForwardSpec:
        if hasattr(block := layer.feed_forward, "experts"):
            biases = block.expert_bias if self.own(block, "MoeBlock").use_expert_bias else None
            return FeedForwardSpec(experts=self.sigmoid_experts(block, biases, before))
        gate, up, down = linears(self.own(block, "MLP"), "w1", "w3", "w2")
        return FeedForwardSpec(MlpSpec([gate, up], down, _SILU, before))

    def experts_activation(self, module: Any) -> ActivationSpec:
        require(module.act_fn is nn.functional.silu, "experts without SiLU")
        return _SILU

    def attention_weights(self, module: nn.Module) -> list[Weights]:
        return linears(module, "q_proj", "k_proj", "v_proj", "out_proj")

    def attention(self, index: int, module: Any) -> AttentionSpec:
        query, key = self.norm(module.q_layernorm), self.norm(module.k_layernorm)
        return super().attention(index, module)._replace(query_norm=query, key_norm=key)

    def final_norm(self) -> NormSpec:
        return self.norm(self.tower.embedding_norm)
