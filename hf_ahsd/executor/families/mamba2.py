"""Granite 4.0 and Nemotron-H, in which most of the layers that mix tokens are Mamba-2."""

import math
from typing import Any

from hf_ahsd.executor.families.granite import GraniteReader
from hf_ahsd.executor.families.llama import LlamaReader
from hf_ahsd.executor.families.modules import activation, convolution, linear, linears, require
from hf_ahsd.kernels.specs import (
    DeltaRuleSpec,
    FeedForwardSpec,
    LayerSpec,
    MixerSpec,
    MlpSpec,
    NormSpec,
)


class GraniteHybridReader(GraniteReader):
    def layer(self, index: int, layer: Any) -> LayerSpec:
        if layer.mamba is None:
            return super().layer(index, layer)
        mixer = _mamba(self, self.own(layer.mamba, "MambaLayer"), self.norm(layer.input_layernorm))
        return LayerSpec(mixer, self.feed_forward(layer, self.norm(layer.post_attention_layernorm)))

    def feed_forward(self, layer: Any, before: NormSpec) -> FeedForwardSpec:
        gate_up, down = linears(self.own(layer.shared_mlp, "MLP"), "input_linear", "output_linear")
        mlp = MlpSpec([gate_up], down, activation(layer.shared_mlp.activation), before)
        if not layer.has_experts:
            return FeedForwardSpec(mlp)
        block = self.own(layer.block_sparse_moe, "MoE")
        return FeedForwardSpec(mlp, self.experts(block.router, block.experts, before))


class NemotronHReader(LlamaReader):
    """Each of its layers is only one half of a usual one."""

    layer_class = "Block"

    def layer(self, index: int, layer: Any) -> LayerSpec:
        before, part, nothing = self.norm(layer.norm), layer.mixer, FeedForwardSpec()
        if layer.block_type == "linear_attention":
            return LayerSpec(_mamba(self, self.own(part, "Mamba2Mixer"), before), nothing)
        if layer.block_type == "full_attention":
            return LayerSpec(self.attention_mixer(index, part, before), nothing)
        if layer.block_type == "mlp":
            return LayerSpec(None, FeedForwardSpec(self.mlp(part, before)))
        require(self.own(part, "MoE").config.moe_latent_size is None, "experts in a latent space")
        require(part.gate.num_group == part.gate.topk_group, "a router that first picks groups")
        experts = self.sigmoid_experts(part, part.gate.e_score_correction_bias, before)
        return LayerSpec(None, FeedForwardSpec(self.mlp(part.shared_experts, before), experts))

    def mlp(self, module: Any, before: NormSpec | None) -> MlpSpec:
        up, down = linears(self.own(module, "MLP"), "up_proj", "down_proj")
        return MlpSpec([up], down, activation(module.act_fn), before)

    def final_norm(self) -> NormSpec:
        return self.norm(self.tower.norm_f)


def _mamba(reader: LlamaReader, module: Any, before: NormSpec) -> MixerSpec:
    norm = reader.own(module.norm, "RMSNormGated")
    require(module.activation == "silu", "Mamba-2 without SiLU")
    require(tuple(module.time_step_limit) == (0, math.inf), "a limit on Mamba-2's steps")
    require(norm.group_size * module.n_groups == module.intermediate_size, "this grouped norm")
    rule = DeltaRuleSpec(
        convolution(module.conv1d),
        *(module.n_groups, module.num_heads, module.ssm_state_size, module.head_dim),
        decay_rates=module.A_log.float().exp(),
        step_biases=module.dt_bias,
        output_norm=NormSpec(norm.weight, norm.variance_epsilon),
        skips=module.D,
    )
    return MixerSpec(rule, [linear(module.in_proj)], linear(module.out_proj), before)
