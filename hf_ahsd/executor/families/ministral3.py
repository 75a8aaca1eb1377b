"""Ministral 3, whose attention grows sharper in long texts."""

from torch import nn

from hf_ahsd.executor.families.llama import LlamaReader
from hf_ahsd.kernels.specs import AttentionSpec


class Ministral3Reader(LlamaReader):
    def attention(self, index: int, module: nn.Module) -> AttentionSpec:
        rope = self.config.rope_parameters
        growth, period = rope["llama_4_scaling_beta"], rope["original_max_position_embeddings"]
        spec = super().attention(index, module)
        return spec._replace(scale_growth=growth, growth_period=period)
