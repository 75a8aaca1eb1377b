"""Llama, and the families that differ from it only in their settings. The others build on it."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_ahsd.executor.families.modules import (
    activation,
    bare_matrix,
    expert_stack,
    linear,
    linears,
    require,
)
from hf_ahsd.executor.model.info import model_info
from hf_ahsd.kernels.binding import Weights
from hf_ahsd.kernels.specs import (
    ActivationSpec,
    AttentionSpec,
    DecoderSpec,
    ExpertsSpec,
    FeedForwardSpec,
    LayerSpec,
    MixerSpec,
    MlpSpec,
    NormSpec,
    RopeSpec,
)
from hf_ahsd.kernels.structs import ROPE_AXES
from hf_ahsd.quantize.layers import is_quantized


class LlamaReader:
    """Describes a Llama by its modules, since their forwards do not look at the config again.

    A method raises ValueError or AttributeError at a part that the core has no kernel for.
    """

    #: How the name of its layers' class ends.
    layer_class = "DecoderLayer"

    def __init__(self, model: PreTrainedModel) -> None:
        self.model, self.tower = model, model.get_decoder()
        self.config = self.tower.config
        self.layers = list(self.tower.layers)[: self.config.num_hidden_layers]
        kinds = getattr(self.config, "layer_types", None) or [None] * len(self.layers)
        self.layer_types: list[str | None] = list(kinds)[: len(self.layers)]
        self._windows = model_info(model).windows
        self._ropes: list[str | None] = []
        if (rotary := getattr(self.tower, "rotary_emb", None)) is not None:
            has_rope_by_type = isinstance(rotary.rope_type, dict)
            self._ropes = list(dict.fromkeys(self.layer_types if has_rope_by_type else [None]))

    def decoder(self) -> DecoderSpec:
        self.own(self.tower, "Model")
        table, scale = self.embedding(self.tower.get_input_embeddings())
        return DecoderSpec(
            table,
            [
                self.layer(at, self.own(each, self.layer_class))
                for at, each in enumerate(self.layers)
            ],
            [self.rope(kind) for kind in self._ropes],
            self.final_norm(),
            linear(self.model.lm_head),
            embedding_scale=scale,
        )

    def embedding(self, table: Any) -> tuple[Weights, float]:
        """The table, and its scale."""
        require(table.max_norm is None, "an embedding that changes as it is read")
        if is_quantized(table):
            return table.weights(), table.scale
        if type(table) is nn.Embedding:
            return bare_matrix(table), 1.0
        scale = self.own(table, "ScaledWordEmbedding").embed_scale.to(table.weight.dtype)
        return bare_matrix(table), scale.item()

    def final_norm(self) -> NormSpec:
        return self.norm(self.tower.norm)

    def layer(self, index: int, layer: Any) -> LayerSpec:
        mixer = self.attention_mixer(index, layer.self_attn, self.norm(layer.input_layernorm))
        return LayerSpec(mixer, self.feed_forward(layer, self.norm(layer.post_attention_layernorm)))

    def attention_mixer(self, index: int, module: Any, before: NormSpec | None) -> MixerSpec:
        self.own(module, "Attention")
        require(module.is_causal and module.layer_idx == index, "a rewired layer")
        require(getattr(module, "attn_logit_softcapping", None) is None, "capped attention")
        *projection, output = self.attention_weights(module)
        return MixerSpec(self.attention(index, module), projection, output, before)

    def attention_weights(self, module: nn.Module) -> list[Weights]:
        """The weights of the projection, and then that of the output."""
        return linears(module, "q_proj", "k_proj", "v_proj", "o_proj")

    def attention(self, index: int, module: Any) -> AttentionSpec:
        kind, heads = self.layer_types[index], self.config.num_attention_heads
        rope = self._ropes.index(kind) if kind in self._ropes else 0
        return AttentionSpec(
            heads,
            heads // module.num_key_value_groups,
            module.head_dim,
            float(module.scaling),
            rope if self._ropes and getattr(module, "use_rope", True) else None,
            self._windows[kind],
            query_norm=self.optional_norm(module, "q_norm"),
            key_norm=self.optional_norm(module, "k_norm"),
        )

    def feed_forward(self, layer: Any, before: NormSpec) -> FeedForwardSpec:
        return FeedForwardSpec(self.mlp(layer.mlp, before))

    def mlp(self, module: Any, before: NormSpec | None) -> MlpSpec:
        gate, up, down = linears(self.own(module, "MLP"), "gate_proj", "up_proj", "down_proj")
        return MlpSpec([gate, up], down, activation(module.act_fn), before)

    def experts(self, router: Any, module: Any, before: NormSpec) -> ExpertsSpec:
        has_gates = hasattr(module, "gate_up_proj")
        return ExpertsSpec(
            *self.router(self.own(router, "Router")),
            expert_stack(self.own(module, "Experts"), "gate_up_proj" if has_gates else "up_proj"),
            expert_stack(module, "down_proj"),
            self.experts_activation(module),
            before_router=before,
            before=before,
            renormalizes=getattr(router, "norm_topk_prob", True),
        )

    def sigmoid_experts(self, block: Any, biases: Tensor | None, before: NormSpec) -> ExpertsSpec:
        ones = torch.ones(block.gate.num_experts, device="cpu")
        return self.experts(block.gate, block.experts, before)._replace(
            scales=block.gate.routed_scaling_factor * ones,
            choice_biases=0 * ones if biases is None else biases,
        )

    def router(self, module: Any) -> tuple[Weights, int]:
        """The router's matrix, and how many experts it picks."""
        return bare_matrix(module), module.top_k

    def experts_activation(self, module: Any) -> ActivationSpec:
        return activation(module.act_fn)

    def norm(self, module: Any) -> NormSpec:
        return NormSpec(self.own(module, "RMSNorm").weight.detach(), module.variance_epsilon)

    def optional_norm(self, parent: Any, name: str) -> NormSpec | None:
        return self.norm(getattr(parent, name)) if hasattr(parent, name) else None

    def rope(self, kind: str | None) -> RopeSpec:
        rotary = self.own(self.tower.rotary_emb, "RotaryEmbedding")
        prefix, scaling = (f"{kind}_", rotary.rope_type[kind]) if kind else ("", rotary.rope_type)
        # These switch on long texts, which slots never run, and may not have switched back yet.
        original = "original_" if "dynamic" in scaling or scaling == "longrope" else ""
        frequencies = getattr(rotary, f"{prefix}{original}inv_freq")
        spec = RopeSpec(frequencies, float(getattr(rotary, f"{prefix}attention_scaling")))
        if not hasattr(rotary, "recomposition_frequencies"):
            return spec
        # The model picks one axis for each frequency. Given the axes' numbers, it shows which.
        numbers = torch.arange(ROPE_AXES, device=frequencies.device).view(-1, 1, 1, 1)
        picked = rotary.recomposition_frequencies(numbers.repeat(1, 1, 1, len(frequencies)))
        return spec._replace(axes=picked.flatten()[: len(frequencies)])

    def own(self, module: nn.Module, ending: str) -> Any:
        """A like-named class of another family may do other arithmetic."""
        kind = type(module)
        is_own = kind.__module__ == type(self.tower).__module__ and kind.__name__.endswith(ending)
        require(is_own, f"a {kind.__name__}")
        return module
