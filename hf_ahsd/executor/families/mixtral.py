"""Mixtral, and Qwen's mixtures, which may have a shared expert and some dense layers."""

from typing import Any

from hf_ahsd.executor.families.llama import LlamaReader
from hf_ahsd.executor.families.modules import linear
from hf_ahsd.kernels.specs import (
    FeedForwardSpec,
    NormSpec,
)


class MixtralReader(LlamaReader):
    def feed_forward(self, layer: Any, before: NormSpec) -> FeedForwardSpec:
        if not hasattr(layer.mlp, "experts"):
            return super().feed_forward(layer, before)
        block, shared = self.own(layer.mlp, "SparseMoeBlock"), None
        if hasattr(block, "shared_expert"):
            gate = linear(block.shared_expert_gate)
            shared = self.mlp(block.shared_expert, before)._replace(output_gate=gate)
        return FeedForwardSpec(shared, self.experts(block.gate, block.experts, before))
