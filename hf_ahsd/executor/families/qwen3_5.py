"""Qwen3.5, dense or with experts, and Qwen3-Next. Most of their layers use the gated delta rule."""

from typing import Any

import torch
from torch import Tensor, nn

from hf_ahsd.executor.families.mixtral import MixtralReader
from hf_ahsd.executor.families.modules import convolution, linear, linears, require
from hf_ahsd.kernels.specs import (
    AttentionSpec,
    DeltaRuleSpec,
    LayerSpec,
    MixerSpec,
    NormSpec,
)


class Qwen35Reader(MixtralReader):
    def layer(self, index: int, layer: Any) -> LayerSpec:
        if layer.block_type != "linear_attention":
            return super().layer(index, layer)
        mixer = self._delta_mixer(layer.linear_attn, self.norm(layer.input_layernorm))
        return LayerSpec(mixer, self.feed_forward(layer, self.norm(layer.post_attention_layernorm)))

    def attention(self, index: int, module: nn.Module) -> AttentionSpec:
        return super().attention(index, module)._replace(is_gated=True)

    def norm(self, module: Any) -> NormSpec:
        return NormSpec(1 + self.own(module, "RMSNorm").weight.detach().float(), module.eps)

    def _delta_mixer(self, module: Any, before: NormSpec) -> MixerSpec:
        norm = self.own(self.own(module, "GatedDeltaNet").norm, "RMSNormGated")
        require(module.activation == norm.activation == "silu", "a delta rule without SiLU")
        rule = DeltaRuleSpec(
            convolution(module.conv1d),
            *(module.num_k_heads, module.num_v_heads, module.head_k_dim, module.head_v_dim),
            decay_rates=module.A_log.float().exp(),
            step_biases=module.dt_bias,
            output_norm=NormSpec(norm.weight, norm.variance_epsilon),
        )
        if hasattr(module, "in_proj_qkvz"):
            projection = linears(module, "in_proj_qkvz", "in_proj_ba")
            rule = rule._replace(order=_order_of_outputs(module))
        else:
            projection = linears(module, "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")
        return MixerSpec(rule, projection, linear(module.out_proj), before)


def _order_of_outputs(module: Any) -> Tensor:
    """Qwen3-Next groups its outputs by key head. Given their numbers, it shows where each goes."""
    sizes = [module.in_proj_qkvz.out_features, module.in_proj_ba.out_features]
    numbers = torch.arange(sum(sizes), device="cpu")[None, None].split(sizes, -1)
    return torch.cat([each.flatten() for each in module.fix_query_key_value_ordering(*numbers)])
