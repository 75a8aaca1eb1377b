"""The base of the heads that are published on their own, apart from their targets."""

import copy
import math
import os
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from hf_ahsd.drafts.heads.checkpoint import Parts, head_kind, read_weights
from hf_ahsd.drafts.heads.common import Head
from hf_ahsd.support.aliases import Json
from hf_ahsd.support.pretrained import check_hub_options

_VOCABULARY_PADDING = 1024

Published = TypeVar("Published", bound="PublishedHead")


class PublishedHead(Head):
    """Its modules are named as the published weights are."""

    kind: ClassVar[str]

    def __init__(self, config: PreTrainedConfig, weights: dict[str, Tensor]) -> None:
        super().__init__()
        self.config, parts = config, Parts(self.kind, weights, config.rms_norm_eps)
        self.fc, self.norm = parts.linear("fc"), parts.norm("norm")
        self.embed_tokens = parts.table("embed_tokens") if parts.has("embed_tokens") else None
        self.lm_head = parts.optional_linear("lm_head")
        self._read_vocabulary(parts)
        self._build(parts)
        parts.check_all_taken()
        self.keep_rotary(_rotary_embedding(config))

    @classmethod
    def from_pretrained(
        cls: type[Published],
        name: str | os.PathLike[str],
        *,
        dtype: torch.dtype | str = "auto",
        device_map: torch.device | str | int | None = None,
        **hub_options: Any,
    ) -> Published:
        """Loads a head from a folder or the Hub. `hub_options` are `revision` and the like."""
        check_hub_options(f"{cls.__name__}.from_pretrained", hub_options)
        given = PreTrainedConfig.get_config_dict(name, **hub_options)[0]
        if (kind := head_kind(given)) != cls.kind:
            found = f"a head of the kind {kind}" if kind else "no head"
            raise ValueError(f"{name} is no {cls.kind} head: its config describes {found}.")
        if given.get("quantization_config"):
            raise ValueError(f"{name} is a quantized head. Load the one that it was made from.")
        config = cls._read_config(given)
        config.name_or_path = os.fspath(name)
        head = cls(config, cls._converted(read_weights(name, hub_options), config))
        head.ready(head.fc.weight.dtype if dtype == "auto" else dtype, device_map)
        return head

    def feature_layers(self, target: PreTrainedModel) -> list[int]:
        theirs = target.config.get_text_config(decoder=True)
        count, width, size = theirs.num_hidden_layers, theirs.hidden_size, theirs.vocab_size
        layers = list(self.config.feature_layers or (2, count // 2, count - 3))
        own = self.fc.in_features // len(layers)
        borrows = self.embed_tokens is None or self.lm_head is None
        if own != width or (borrows and width != self.config.hidden_size):
            mismatch = f"it reads hidden states of {own} channels, and the model's have {width}"
        elif not 0 <= min(layers) <= max(layers) <= count:
            mismatch = f"it reads the layers {layers}, and the model has {count}"
        elif (depth := self.config.target_depth) not in (None, count):
            mismatch = f"its target had {depth} layers, and the model has {count}"
        elif self._last_token >= size or abs(self.config.vocab_size - size) > _VOCABULARY_PADDING:
            tokens = max(self.config.vocab_size, self._last_token + 1)
            mismatch = f"its vocabulary has {tokens} tokens, and the model's {size}"
        else:
            return layers
        raise ValueError(f"This {self.kind} head was trained for another model: {mismatch}.")

    def embedding_scale(self, target: PreTrainedModel) -> float:
        return math.sqrt(self.config.hidden_size) if self.config.has_gemma4_layers else 1.0

    def finish_logits(self, logits: Tensor) -> Tensor:
        scale, cap = self.config.logit_scale, self.config.logit_cap
        scaled = logits if scale == 1 else logits * scale
        if not cap:
            return scaled
        return (cap * torch.tanh(scaled / cap)).masked_fill_(logits.isneginf(), -math.inf)

    @classmethod
    def _read_config(cls, given: Json) -> PreTrainedConfig:
        """`layer_config`, with `feature_layers`, `target_depth` and the kind's own settings."""
        raise NotImplementedError

    @classmethod
    def _converted(cls, weights: dict[str, Tensor], config: PreTrainedConfig) -> dict[str, Tensor]:
        """The weights of any of the kind's formats, as its modules take them."""
        raise NotImplementedError

    def _build(self, parts: Parts) -> None:
        raise NotImplementedError

    def _read_vocabulary(self, parts: Parts) -> None:
        """Token i of its own output layer is the target's i + d2t[i]."""
        offsets = parts.take("d2t").long() if parts.has("d2t") else None
        ids, self._last_token = None, 0
        if self.lm_head is not None:
            size = self.lm_head.out_features
            self._last_token = size - 1
            if offsets is None and size + _VOCABULARY_PADDING < self.config.vocab_size:
                raise ValueError(
                    f"This head scores only {size} tokens, and lacks their ids, 'd2t'."
                )
            if offsets is not None and offsets.shape != (size,):
                raise ValueError(f"This head scores {size} tokens, and its 'd2t' has other ones.")
            if offsets is not None and offsets.any():
                ids = offsets + torch.arange(size)
                self._last_token = int(ids.max())
        self.register_buffer("token_ids", ids)


def _rotary_embedding(config: PreTrainedConfig) -> LlamaRotaryEmbedding:
    rope = config.rope_parameters
    if rope["rope_type"] == "proportional":  # which gives the other channels a frequency of 0
        return LlamaRotaryEmbedding(config)
    partial = copy.copy(config)
    partial.head_dim = int(config.head_dim * rope.get("partial_rotary_factor", 1))
    partial.rope_parameters = rope | {"partial_rotary_factor": 1.0}
    return LlamaRotaryEmbedding(partial)
