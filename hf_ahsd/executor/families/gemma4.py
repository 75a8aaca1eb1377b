"""Gemma 4: inputs for each layer, keys that later layers share, and experts beside the MLP."""

from typing import Any

import torch
from torch import nn

from hf_ahsd.executor.families.gemma3 import Gemma3Reader
from hf_ahsd.executor.families.llama import LlamaReader
from hf_ahsd.executor.families.modules import activation, linear, linears, require
from hf_ahsd.kernels.binding import Weights
from hf_ahsd.kernels.specs import (
    AttentionSpec,
    DecoderSpec,
    FeedForwardSpec,
    LayerInputsSpec,
    LayerSpec,
    MlpSpec,
    NormSpec,
)

_PLACEHOLDERS = ("image_token_id", "video_token_id", "audio_token_id")


class Gemma4Reader(Gemma3Reader):
    def decoder(self) -> DecoderSpec:
        # Where no image or sound takes its place, the model reads a placeholder as padding.
        placeholders = (getattr(self.model.config, name, None) for name in _PLACEHOLDERS)
        aliases = {token: self.config.pad_token_id for token in placeholders if token is not None}
        inputs = self._layer_inputs() if _has_own_inputs(self.tower) else None
        return super().decoder()._replace(layer_inputs=inputs, aliases=aliases)

    def layer(self, index: int, layer: Any) -> LayerSpec:
        spec = super().layer(index, layer)._replace(output_scale=layer.layer_scalar.item())
        if not _has_own_inputs(layer):
            return spec
        gate, down = linears(layer, "per_layer_input_gate", "per_layer_projection")
        after = self.norm(layer.post_per_layer_input_norm)
        return spec._replace(injection=MlpSpec([gate], down, activation(layer.act_fn), None, after))

    def attention_weights(self, module: nn.Module) -> list[Weights]:
        own = [name for name in ("k_proj", "v_proj") if getattr(module, name, None) is not None]
        return linears(module, "q_proj", *own, "o_proj")

    def attention(self, index: int, module: Any) -> AttentionSpec:
        spec = super().attention(index, module)
        if module.is_kv_shared_layer:
            earlier = [each.self_attn for each in self.layers[:index]]
            stores = [each for each in earlier if each.store_full_length_kv]
            source = max(each.layer_idx for each in stores if each.layer_type == module.layer_type)
            return spec._replace(keys_from=source)
        value_norm = self._norm_without_gain(module.v_norm, module.head_dim)
        return spec._replace(value_norm=value_norm, keys_as_values=module.v_proj is None)

    def feed_forward(self, layer: Any, before: NormSpec) -> FeedForwardSpec:
        mlp = self.mlp(layer.mlp, before)
        if not getattr(layer, "enable_moe_block", False):
            return FeedForwardSpec(mlp)
        router = layer.router
        experts = self.experts(router, layer.experts, self.norm(layer.pre_feedforward_layernorm_2))
        norm = self._norm_without_gain(router.norm, router.hidden_size)
        return FeedForwardSpec(
            mlp._replace(after=self.norm(layer.post_feedforward_layernorm_1)),
            experts._replace(
                before_router=norm._replace(gain=router.scale.float() * router.scalar_root_size),
                after=self.norm(layer.post_feedforward_layernorm_2),
                scales=router.per_expert_scale,
            ),
        )

    def router(self, module: Any) -> tuple[Weights, int]:
        return linear(module.proj), self.config.top_k_experts

    def norm(self, module: Any) -> NormSpec:
        return LlamaReader.norm(self, module)

    def _norm_without_gain(self, module: Any, size: int) -> NormSpec:
        require(not self.own(module, "RMSNorm").with_scale, "a norm that has gained a scale")
        return NormSpec(torch.ones(size, device="cpu"), module.variance_epsilon)

    def _layer_inputs(self) -> LayerInputsSpec:
        """The scale before the norm is folded into its epsilon, and the one after into its gain."""
        tower = self.tower
        before, after = tower.per_layer_model_projection_scale, tower.per_layer_input_scale
        table, scale = self.embedding(tower.embed_tokens_per_layer)
        gain, epsilon = self.norm(tower.per_layer_projection_norm)
        norm = NormSpec(gain.float() * after, epsilon / before**2)
        return LayerInputsSpec(table, scale * after, linear(tower.per_layer_model_projection), norm)


def _has_own_inputs(module: nn.Module) -> bool:
    """Gemma 4 12B lacks even the setting."""
    return bool(getattr(module, "hidden_size_per_layer_input", 0))
