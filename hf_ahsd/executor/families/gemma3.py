"""Gemma 3, which has a norm after each part of a layer too."""

from typing import Any

from hf_ahsd.executor.families.llama import LlamaReader
from hf_ahsd.kernels.specs import DecoderSpec, LayerSpec, NormSpec


class Gemma3Reader(LlamaReader):
    def decoder(self) -> DecoderSpec:
        return super().decoder()._replace(logit_cap=self.config.final_logit_softcapping)

    def layer(self, index: int, layer: Any) -> LayerSpec:
        mixer = self.attention_mixer(index, layer.self_attn, self.norm(layer.input_layernorm))
        feed_forward = self.feed_forward(layer, self.norm(layer.pre_feedforward_layernorm))
        return LayerSpec(
            mixer._replace(after=self.norm(layer.post_attention_layernorm)),
            feed_forward._replace(after=self.norm(layer.post_feedforward_layernorm)),
        )

    def norm(self, module: Any) -> NormSpec:
        return NormSpec(1 + self.own(module, "RMSNorm").weight.detach().float(), module.eps)
