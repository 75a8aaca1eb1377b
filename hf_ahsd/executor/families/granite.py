"""Granite, dense or with experts, which scales its embedding, its layers and its logits."""

from typing import Any

from hf_ahsd.executor.families.llama import LlamaReader
from hf_ahsd.executor.families.modules import require
from hf_ahsd.kernels.specs import (
    DecoderSpec,
    FeedForwardSpec,
    NormSpec,
)


class GraniteReader(LlamaReader):
    def decoder(self) -> DecoderSpec:
        scales = {layer.residual_multiplier for layer in self.layers}
        require(len(scales) == 1, "layers with different multipliers")
        spec = super().decoder()
        return spec._replace(
            embedding_scale=self.tower.embedding_multiplier,
            residual_scale=scales.pop(),
            logit_scale=1 / self.config.logits_scaling,
        )


class GraniteMoeReader(GraniteReader):
    def feed_forward(self, layer: Any, before: NormSpec) -> FeedForwardSpec:
        block = self.own(layer.block_sparse_moe, "MoE")
        return FeedForwardSpec(experts=self.experts(block.router, block.experts, before))
