"""The decoder layer of the published heads. Each kind decides what its attention reads."""

import math
from typing import Any

from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedConfig
from transformers.activations import ACT2FN

from hf_ahsd.drafts.heads.checkpoint import Parts
from hf_ahsd.drafts.heads.common import Attend, turned

Angles = tuple[Tensor, Tensor]


class HeadLayer(nn.Module):
    """A layer of Llama, of Qwen3, or of Gemma 4, which also norms what each half adds."""

    def __init__(self, config: PreTrainedConfig, parts: Parts, index: int) -> None:
        super().__init__()
        self.index, self.prefix = index, f"layers.{index}"
        self._head_size, self._epsilon = config.head_dim, config.rms_norm_eps
        self._is_gemma4 = config.has_gemma4_layers
        self.activation = ACT2FN[config.hidden_act]

        def norm(name: str) -> nn.Module:
            return parts.norm(f"{self.prefix}.{name}_layernorm")

        self.before_attention = norm("input")
        if self._is_gemma4:
            self.after_attention, self.before_mlp = norm("post_attention"), norm("pre_feedforward")
            self.after_mlp = norm("post_feedforward")
            self._output_scale = float(parts.take(f"{self.prefix}.layer_scalar"))
        else:
            self.after_attention, self.before_mlp = nn.Identity(), norm("post_attention")
            self.after_mlp, self._output_scale = nn.Identity(), 1.0

        attention = f"{self.prefix}.self_attn"
        self.q_proj, self.k_proj, self.o_proj = (
            parts.linear(f"{attention}.{x}_proj") for x in "qko"
        )
        self.q_norm, self.k_norm = (parts.optional_norm(f"{attention}.{x}_norm") for x in "qk")
        # Gemma 4's keys, before their norm, may be its values too.
        take_values = parts.optional_linear if self._is_gemma4 else parts.linear
        self.v_proj = take_values(f"{attention}.v_proj")
        names = ("gate_proj", "up_proj", "down_proj")
        self.mlp: Any = nn.ModuleDict({x: parts.linear(f"{self.prefix}.mlp.{x}") for x in names})

    def keys_and_values(self, sources: Tensor, angles: Angles) -> tuple[Tensor, Tensor]:
        """Each is [rows, heads, tokens, size]."""
        keys = self._by_head(self.k_proj(sources))
        values = keys if self.v_proj is None else self._by_head(self.v_proj(sources))
        if self._is_gemma4:
            values = functional.rms_norm(values, [self._head_size], eps=self._epsilon)
        return turned(self.k_norm(keys), *angles), values

    def attention(self, inputs: Tensor, sources: Tensor, angles: Angles, attend: Attend) -> Tensor:
        """`sources` give the keys and values. Their last tokens are those of the `inputs`."""
        cos, sin = (each[:, -inputs.shape[1] :] for each in angles)
        queries = turned(self.q_norm(self._by_head(self.q_proj(inputs))), cos, sin)
        if self._is_gemma4:  # whose scores are not divided by this
            queries = queries * math.sqrt(self._head_size)
        attended = attend(self.index, queries, *self.keys_and_values(sources, angles))
        return self.after_attention(self.o_proj(attended.flatten(2)))

    def feed_forward(self, inputs: Tensor) -> Tensor:
        gated = self.activation(self.mlp.gate_proj(inputs)) * self.mlp.up_proj(inputs)
        return self.after_mlp(self.mlp.down_proj(gated))

    def scaled(self, hidden: Tensor) -> Tensor:
        return hidden if self._output_scale == 1 else hidden * self._output_scale

    def _by_head(self, projected: Tensor) -> Tensor:
        return projected.unflatten(-1, (-1, self._head_size)).transpose(1, 2)
