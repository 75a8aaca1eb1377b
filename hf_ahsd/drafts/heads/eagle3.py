"""An EAGLE-3 head. Its modules are named as the published weights are."""

import copy
import os
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.activations import ACT2FN
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from hf_ahsd.drafts.heads.common import Attend, Head, turned
from hf_ahsd.drafts.heads.eagle3_checkpoint import read_checkpoint

_VOCABULARY_PADDING = 1024


class Eagle3Draft(Head):
    """An EAGLE-3 head. Pass it as `assistant_model`, with the target that it was trained for."""

    #: Token i of its own vocabulary is the target's i + d2t[i].
    d2t: Tensor

    def __init__(self, config: PreTrainedConfig, weights: dict[str, Tensor]) -> None:
        super().__init__()
        self.config, parts = config, _Parts(weights, config.rms_norm_eps)
        self.input_norm = parts.optional_norm("input_norm")
        self.fc = parts.linear("fc")
        count = len(config.feature_layers or range(3))
        self.fc_norm = nn.ModuleList(parts.optional_norm(f"fc_norm.{at}") for at in range(count))
        layers = range(config.num_hidden_layers)
        self.layers = nn.ModuleList(_Layer(config, parts, index) for index in layers)
        self.norm = parts.norm("norm")
        self.lm_head = parts.linear("lm_head") if "lm_head.weight" in weights else None
        table = weights.pop("embed_tokens.weight", None)
        self.embed_tokens = None if table is None else nn.Embedding.from_pretrained(table)
        size = config.vocab_size if self.lm_head is None else self.lm_head.out_features
        if self.lm_head is None:
            weights.pop("d2t", None)  # the target's head scores all its tokens
        self.register_buffer("d2t", weights.pop("d2t", torch.zeros(size)).long())
        if weights or self.d2t.shape != (size,):
            raise ValueError(
                f"This head has weights that EAGLE-3 has no place for: {[*weights] or 'd2t'}."
            )
        partial = copy.copy(config)
        partial.head_dim = int(
            config.head_dim * config.rope_parameters.get("partial_rotary_factor", 1)
        )
        partial.rope_parameters = config.rope_parameters | {"partial_rotary_factor": 1.0}
        # No submodule, so that a cast to 16 bits does not round its frequencies.
        vars(self)["_rotary"] = LlamaRotaryEmbedding(partial)
        self._last_token = 0 if self.lm_head is None else int((self.d2t + torch.arange(size)).max())

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        *,
        dtype: torch.dtype | str = "auto",
        device_map: torch.device | str | int | None = None,
        **hub_options: Any,
    ) -> "Eagle3Draft":
        """Loads a head from a folder or the Hub.

        `hub_options` are `revision`, `token` and the like.
        """
        cls.check_hub_options(hub_options)
        head = cls(*read_checkpoint(name, **hub_options))
        head.ready(head.fc.weight.dtype if dtype == "auto" else dtype, device_map)
        return head

    def feature_layers(self, target: PreTrainedModel) -> list[int]:
        """The target's layers whose inputs it reads. Raises ValueError if the two do not fit."""
        theirs = target.config.get_text_config(decoder=True)
        count, width, size = theirs.num_hidden_layers, theirs.hidden_size, theirs.vocab_size
        layers = list(self.config.feature_layers or (2, count // 2, count - 3))
        own = self.fc.in_features // len(layers)
        borrows = self.embed_tokens is None or self.lm_head is None
        if own != width or (borrows and width != self.config.hidden_size):
            mismatch = f"it reads hidden states of {own} channels, and the model's have {width}"
        elif not 0 <= min(layers) <= max(layers) <= count:
            mismatch = f"it reads the layers {layers}, and the model has {count}"
        elif self._last_token >= size or abs(self.config.vocab_size - size) > _VOCABULARY_PADDING:
            tokens = max(self.config.vocab_size, self._last_token + 1)
            mismatch = f"its vocabulary has {tokens} tokens, and the model's {size}"
        else:
            return layers
        raise ValueError(f"This EAGLE-3 head was trained for another model: {mismatch}.")

    def fuse(self, features: Tensor) -> Tensor:
        """The target's hidden states, side by side, to one state of the head's own width."""
        parts = zip(
            self.fc_norm, self.input_norm(features).chunk(len(self.fc_norm), -1), strict=True
        )
        return self.fc(torch.cat([norm(part) for norm, part in parts], -1))

    def forward(
        self, embeddings: Tensor, hidden: Tensor, positions: Tensor, attend: Attend
    ) -> Tensor:
        """The states from which the logits follow, and which the next step reads."""
        angles = vars(self)["_rotary"].to(hidden.device)(hidden, positions)
        for layer in self.layers:
            hidden = layer(embeddings, hidden, angles, attend)
        return self.norm(hidden) if self.config.norm_output else hidden

    def normed(self, hidden: Tensor) -> Tensor:
        """The hidden states as `lm_head` reads them."""
        return hidden if self.config.norm_output else self.norm(hidden)


class _Layer(nn.Module):
    """A Llama layer. The first attends over a token's embedding and a hidden state side by side."""

    def __init__(self, config: PreTrainedConfig, parts: "_Parts", index: int) -> None:
        super().__init__()
        self._index, self._head_size, prefix = index, config.head_dim, f"layers.{index}"
        self._norms_residual = config.norm_before_residual
        self.input_layernorm = parts.norm(f"{prefix}.input_layernorm")
        self.hidden_norm = None if index else parts.norm(f"{prefix}.hidden_norm")
        self.post_attention_layernorm = parts.norm(f"{prefix}.post_attention_layernorm")
        attention = {f"{x}_proj": parts.linear(f"{prefix}.self_attn.{x}_proj") for x in "qkvo"}
        norms = {f"{x}_norm": parts.optional_norm(f"{prefix}.self_attn.{x}_norm") for x in "qk"}
        self.self_attn: Any = nn.ModuleDict(attention | norms)
        names = ("gate_proj", "up_proj", "down_proj")
        self.mlp: Any = nn.ModuleDict(
            {name: parts.linear(f"{prefix}.mlp.{name}") for name in names}
        )
        self.activation = ACT2FN[config.hidden_act]

    def forward(
        self, embeddings: Tensor, hidden: Tensor, angles: tuple[Tensor, Tensor], attend: Attend
    ) -> Tensor:
        if self.hidden_norm is None:
            inputs = self.input_layernorm(hidden)
        else:
            inputs = torch.cat(
                [self.input_layernorm(embeddings), normed := self.hidden_norm(hidden)], -1
            )
            hidden = normed if self._norms_residual else hidden
        attention, mlp = self.self_attn, self.mlp
        q, k, v = (
            attention[f"{x}_proj"](inputs).unflatten(-1, (-1, self._head_size)).transpose(1, 2)
            for x in "qkv"
        )
        q, k = turned(attention.q_norm(q), attention.k_norm(k), *angles)
        hidden = hidden + attention.o_proj(attend(self._index, q, k, v).flatten(2))
        inputs = self.post_attention_layernorm(hidden)
        return hidden + mlp.down_proj(self.activation(mlp.gate_proj(inputs)) * mlp.up_proj(inputs))


class _Parts:
    """Makes modules around a checkpoint's tensors, and takes those out of it."""

    def __init__(self, weights: dict[str, Tensor], epsilon: float) -> None:
        self._weights, self._epsilon = weights, epsilon

    def linear(self, name: str) -> nn.Linear:
        weight = self._take(f"{name}.weight")
        layer = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
        layer.weight = weight
        if f"{name}.bias" in self._weights:
            layer.bias = self._take(f"{name}.bias")
        return layer

    def norm(self, name: str) -> nn.RMSNorm:
        gain = self._take(f"{name}.weight")
        norm = nn.RMSNorm(len(gain), self._epsilon, device="meta")
        norm.weight = gain
        return norm

    def optional_norm(self, name: str) -> nn.Module:
        return self.norm(name) if f"{name}.weight" in self._weights else nn.Identity()

    def _take(self, key: str) -> nn.Parameter:
        if key not in self._weights:
            raise ValueError(f"This EAGLE-3 head lacks the weight {key!r}.")
        return nn.Parameter(self._weights.pop(key))
