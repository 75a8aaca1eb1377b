"""gpt-oss: attention with sinks, and experts with biases and a clamped activation."""

from typing import Any

from hf_ahsd.executor.families.llama import LlamaReader
from hf_ahsd.kernels.specs import (
    ActivationKind,
    ActivationSpec,
    AttentionSpec,
    FeedForwardSpec,
    NormSpec,
)


class GptOssReader(LlamaReader):
    def attention(self, index: int, module: Any) -> AttentionSpec:
        return super().attention(index, module)._replace(sinks=module.sinks)

    def feed_forward(self, layer: Any, before: NormSpec) -> FeedForwardSpec:
        block = self.own(layer.mlp, "MLP")
        return FeedForwardSpec(experts=self.experts(block.router, block.experts, before))

    def experts_activation(self, module: Any) -> ActivationSpec:
        return ActivationSpec(ActivationKind.CLAMPED_SWIGLU, module.alpha, module.limit)
