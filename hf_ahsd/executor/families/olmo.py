"""OLMo 2 and 3, whose norms come after each part of a layer."""

from typing import Any

from torch import nn

from hf_ahsd.executor.families.llama import LlamaReader
from hf_ahsd.kernels.specs import AttentionSpec, FeedForwardSpec, LayerSpec


class OlmoReader(LlamaReader):
    def layer(self, index: int, layer: Any) -> LayerSpec:
        mixer = self.attention_mixer(index, layer.self_attn, before=None)
        mlp = self.mlp(layer.mlp, before=None)
        return LayerSpec(
            mixer._replace(after=self.norm(layer.post_attention_layernorm)),
            FeedForwardSpec(mlp, after=self.norm(layer.post_feedforward_layernorm)),
        )

    def attention(self, index: int, module: nn.Module) -> AttentionSpec:
        return super().attention(index, module)._replace(norms_span_heads=True)
