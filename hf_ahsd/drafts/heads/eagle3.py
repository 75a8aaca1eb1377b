"""An EAGLE-3 head, in the original format, that of `speculators`, or DeepSpec's."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from hf_ahsd.drafts.heads.checkpoint import EAGLE3, Parts, layer_config
from hf_ahsd.drafts.heads.common import Attend
from hf_ahsd.drafts.heads.layer import Angles, HeadLayer
from hf_ahsd.drafts.heads.published import PublishedHead
from hf_ahsd.support.aliases import Json

_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


class Eagle3Draft(PublishedHead):
    """An EAGLE-3 head. Pass it as `assistant_model`, with the target that it was trained for.

    It reads the target's hidden states with the *next* token, and predicts the token after that.
    Further ahead, its own output takes the place of the target's states.
    """

    kind = EAGLE3

    def fuse(self, features: Tensor) -> Tensor:
        """The target's hidden states, side by side, to one state of the head's own width."""
        by_layer = self.input_norm(features).chunk(len(self.fc_norm), -1)
        normed = [norm(part) for norm, part in zip(self.fc_norm, by_layer, strict=True)]
        return self.fc(torch.cat(normed, -1))

    def forward(
        self, embeddings: Tensor, hidden: Tensor, positions: Tensor, attend: Attend
    ) -> Tensor:
        """The states from which the logits follow, and which the next step reads."""
        angles = self.angles(hidden, positions)
        for layer in self.layers:
            hidden = layer(embeddings, hidden, angles, attend)
        return self.norm(hidden) if self.config.norm_output else hidden

    def normed(self, hidden: Tensor) -> Tensor:
        """The hidden states as `lm_head` reads them."""
        return hidden if self.config.norm_output else self.norm(hidden)

    @classmethod
    def _read_config(cls, given: Json) -> PreTrainedConfig:
        config = layer_config(given)
        config.norm_before_residual = bool(given.get("norm_before_residual"))
        config.norm_output = bool(given.get("norm_output"))
        config.feature_layers = _feature_layers(given)
        config.target_depth = given.get("num_target_layers")
        return config

    @classmethod
    def _converted(cls, weights: dict[str, Tensor], config: PreTrainedConfig) -> dict[str, Tensor]:
        return {key.replace("midlayer.", "layers.0."): value for key, value in weights.items()}

    def _build(self, parts: Parts) -> None:
        self.input_norm = parts.optional_norm("input_norm")
        count = len(self.config.feature_layers or range(3))
        self.fc_norm = nn.ModuleList(parts.optional_norm(f"fc_norm.{at}") for at in range(count))
        layers = range(self.config.num_hidden_layers)
        self.layers = nn.ModuleList(_Layer(self.config, parts, index) for index in layers)


class _Layer(HeadLayer):
    """The first attends over a token's embedding and a hidden state side by side."""

    def __init__(self, config: PreTrainedConfig, parts: Parts, index: int) -> None:
        super().__init__(config, parts, index)
        self._norms_residual = config.norm_before_residual
        self.hidden_norm = None if index else parts.norm(f"{self.prefix}.hidden_norm")

    def forward(self, embeddings: Tensor, hidden: Tensor, angles: Angles, attend: Attend) -> Tensor:
        if self.hidden_norm is None:
            inputs = self.before_attention(hidden)
        else:
            normed = self.hidden_norm(hidden)
            inputs = torch.cat([self.before_attention(embeddings), normed], -1)
            hidden = normed if self._norms_residual else hidden
        hidden = hidden + self.attention(inputs, inputs, angles, attend)
        return self.scaled(hidden + self.feed_forward(self.before_mlp(hidden)))


def _feature_layers(config: Json) -> list[int] | None:
    """The layers whose inputs it reads. DeepSpec names their outputs, as does a list from 1 on."""
    if outputs := config.get("target_layer_ids"):
        return [layer + 1 for layer in outputs]
    layers = config.get(_LAYER_IDS) or (config.get("eagle_config") or {}).get(_LAYER_IDS)
    if layers and layers[0] == 1 and "speculators_model_type" not in config:
        return [layer + 1 for layer in layers]
    return layers
