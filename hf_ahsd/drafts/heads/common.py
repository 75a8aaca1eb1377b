"""What the kinds of head share."""

from collections.abc import Callable, Collection

import torch
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

#: From a layer's index and its new queries, keys and values, to [rows, width, heads, size].
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]

_HUB_OPTIONS = {"cache_dir", "force_download", "local_files_only", "revision", "token"}


class Head(nn.Module):
    """A draft that reads the target's hidden states with the *next* token, and predicts the token
    after that. Further ahead, its own output takes the place of the target's states.
    """

    norm: nn.Module
    #: Without these, it borrows the target's.
    embed_tokens: nn.Embedding | None
    lm_head: nn.Linear | None

    @property
    def device(self) -> torch.device:
        return next(self.norm.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.norm.parameters()).dtype

    def get_output_embeddings(self) -> nn.Module | None:
        return self.lm_head

    def ready(self, dtype: torch.dtype | str, device: torch.device | str | int | None) -> None:
        """Sets the head up for inference, where and as `from_pretrained` was asked."""
        self.eval().requires_grad_(False)
        if device == "auto":
            device = torch.accelerator.current_accelerator(check_available=True)
        if isinstance(dtype, str):
            dtype = self.dtype if dtype == "auto" else getattr(torch, dtype)
        self.to(device, dtype)

    @classmethod
    def check_hub_options(cls, names: Collection[str]) -> None:
        if unknown := set(names) - _HUB_OPTIONS:
            raise TypeError(f"{cls.__name__}.from_pretrained does not take {sorted(unknown)}.")


def turned(queries: Tensor, keys: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """RoPE, which may cover only the first channels of each head."""
    if (size := cos.shape[-1]) == queries.shape[-1]:
        return tuple(apply_rotary_pos_emb(queries, keys, cos, sin))
    pair = apply_rotary_pos_emb(queries[..., :size], keys[..., :size], cos, sin)
    return tuple(
        torch.cat([new, old[..., size:]], -1)
        for new, old in zip(pair, (queries, keys), strict=True)
    )
