"""Stops a multimodal model's first pass at its text tower, so that the core can take over there."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_ahsd.kernels.structs import ROPE_AXES
from hf_ahsd.support.model_copies import shallow_copy

#: The core looks Gemma 4's inputs for each layer up by itself.
_KNOWN_TENSORS = {"inputs_embeds", "position_ids", "attention_mask", "per_layer_inputs"}


class Embedded(Exception):
    """What the tower was about to read."""

    def __init__(self, embeddings: Tensor, positions: Tensor) -> None:
        #: [rows, columns, hidden]
        self.embeddings = embeddings.float()
        by_axis = positions.view(-1, *positions.shape[-2:])[-ROPE_AXES:]
        #: [rows, columns, RoPE's axes]
        self.positions = by_axis.expand(ROPE_AXES, *embeddings.shape[:2]).permute(1, 2, 0)


def stopping_at_tower(model: PreTrainedModel, columns: int) -> PreTrainedModel:
    """A shallow copy whose tower raises `Embedded`, unless asked for more than the core can do."""
    tower = model.get_decoder()

    def forward(**inputs: Any) -> Any:
        embeddings, positions = inputs.get("inputs_embeds"), inputs.get("position_ids")
        if embeddings is None or positions is None or embeddings.shape[1] != columns:
            return tower(**inputs)
        # Qwen3-VL adds to the states between layers, Granite scales what it is given, and Gemma's
        # images attend both ways.
        adds = any(_has_tensors(inputs[name]) for name in inputs.keys() - _KNOWN_TENSORS)
        scales = hasattr(tower, "embedding_multiplier")
        if adds or scales or _looks_ahead(inputs.get("attention_mask")):
            return tower(**inputs)
        raise Embedded(embeddings, positions)

    copied = shallow_copy(model, lambda part: part is tower)
    copied.get_decoder().forward = forward
    return copied


def _has_tensors(value: object) -> bool:
    return torch.is_tensor(value) or (isinstance(value, list) and any(map(torch.is_tensor, value)))


def _looks_ahead(mask: Any) -> bool:
    if isinstance(mask, dict):
        return any(map(_looks_ahead, mask.values()))
    if mask is None or mask.dim() < 4:
        return False
    visible = mask if mask.dtype == torch.bool else mask == 0
    return bool(visible.triu(1).any())
