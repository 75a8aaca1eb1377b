"""What the kinds of head share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.llama.modeling_llama import rotate_half

#: From a layer's index and its new queries, keys and values, to [rows, width, heads, size].
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


class Head(nn.Module):
    """A draft that reads the target's hidden states, and so cannot write without the target."""

    config: PreTrainedConfig
    layers: Any
    norm: nn.Module
    rotary: nn.Module
    #: Without these, it borrows the target's.
    embed_tokens: nn.Embedding | None
    lm_head: nn.Linear | None
    #: The target's ids of the tokens that `lm_head` scores, unless it scores all in their order.
    token_ids: Tensor | None

    def feature_layers(self, target: PreTrainedModel) -> list[int]:
        """The target's layers whose inputs it reads. Raises ValueError if the two do not fit."""
        raise NotImplementedError

    def embedding_scale(self, target: PreTrainedModel) -> float:
        return 1.0

    def finish_logits(self, logits: Tensor) -> Tensor:
        return logits

    @property
    def device(self) -> torch.device:
        return next(self.norm.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.norm.parameters()).dtype

    @property
    def windows(self) -> list[int | None]:
        """Each layer's window."""
        kinds = getattr(self.config, "layer_types", None) or [None] * len(self.layers)
        return [self.config.sliding_window if k == "sliding_attention" else None for k in kinds]

    def keep_rotary(self, rotary: nn.Module) -> None:
        """It is no submodule, so that a cast to 16 bits does not round its frequencies."""
        vars(self)["rotary"] = rotary

    def angles(self, like: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """RoPE's cosines and sines."""
        return self.rotary(like, positions)

    def ready(self, dtype: torch.dtype | str, device: torch.device | str | int | None) -> None:
        """Sets the head up for inference, where and as `from_pretrained` was asked."""
        self.eval().requires_grad_(False)
        if device == "auto":
            device = torch.accelerator.current_accelerator(check_available=True)
        if isinstance(dtype, str):
            dtype = self.dtype if dtype == "auto" else getattr(torch, dtype)
        self.to(device, dtype)


def turned(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE on [rows, heads, tokens, size]. It may cover only the first channels of each head."""
    size = cos.shape[-1]
    first = states[..., :size]
    first = first * cos[:, None] + rotate_half(first) * sin[:, None]
    return first if size == states.shape[-1] else torch.cat([first, states[..., size:]], -1)
