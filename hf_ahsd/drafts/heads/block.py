"""A block head: DFlash, DFlash 2 or DSpark. One backbone serves them all."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedConfig, PreTrainedModel

from hf_ahsd.drafts.heads.block_formats import read_block_config, with_halves_paired
from hf_ahsd.drafts.heads.checkpoint import BLOCK, Parts
from hf_ahsd.drafts.heads.common import Attend
from hf_ahsd.drafts.heads.layer import Angles, HeadLayer
from hf_ahsd.drafts.heads.published import PublishedHead
from hf_ahsd.drafts.heads.transitions import CandidateSelector, MarkovHead
from hf_ahsd.support.aliases import Json

#: A layer's attention, or its MLP.
_Half = Callable[[Tensor], Tensor]


class BlockDraft(PublishedHead):
    """A DFlash or DSpark head. Pass it as `assistant_model`, with the target that it was made for.

    The target's hidden states become the keys and values of its layers. One pass over the text's
    last token, the *anchor*, and some mask tokens then gives a state for each slot of a block.
    """

    kind = BLOCK

    @property
    def reach(self) -> int:
        """How many tokens deep a block guesses."""
        return int(self.config.block_size - self.config.first_slot)

    def embedding_scale(self, target: PreTrainedModel) -> float:
        scale = super().embedding_scale(target) * self.config.embedding_scale
        if self.embed_tokens is None and self.config.takes_targets_scale:
            scale *= getattr(target.get_input_embeddings(), "scalar_embed_scale", 1.0)
        return float(scale)

    def fuse(self, features: Tensor) -> Tensor:
        """The target's hidden states, side by side, to one state of the head's own width."""
        return self.hidden_norm(self.fc(features))

    def read(self, context: Tensor, positions: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each layer's keys and values for fused states. That is all that a prompt costs."""
        angles = self.angles(context, positions)
        return (layer.keys_and_values(context, angles) for layer in self.layers)

    def forward(self, block: Tensor, context: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Each slot's state, from its embedding. `positions` cover the context, then the block."""
        angles = self.angles(block, positions)
        for layer in self.layers:
            block = layer(block, context, angles, attend)
        return self.norm(block)

    def confidence(self, states: Tensor, previous: Tensor) -> Tensor | None:
        """DSpark's estimate that the target keeps its guess after each of the `previous` tokens."""
        if self.confidence_head is None:
            return None
        if self.markov_head is not None and self.confidence_head.in_features > states.shape[-1]:
            states = torch.cat([states, self.markov_head.markov_w1(previous)], -1)
        return self.confidence_head(states)[..., 0].float().sigmoid()

    @classmethod
    def _read_config(cls, given: Json) -> PreTrainedConfig:
        return read_block_config(given)

    @classmethod
    def _converted(cls, weights: dict[str, Tensor], config: PreTrainedConfig) -> dict[str, Tensor]:
        return with_halves_paired(weights, config.head_dim) if config.interleaves_rope else weights

    def _build(self, parts: Parts) -> None:
        self.hidden_norm = parts.norm("hidden_norm")
        layers = range(self.config.num_hidden_layers)
        self.layers = nn.ModuleList(_Layer(self.config, parts, index) for index in layers)
        self.markov_head = MarkovHead(parts) if parts.has("markov_head.markov_w1") else None
        self.confidence_head = parts.optional_linear("confidence_head.proj")
        self.candidate_selector = None
        if parts.has("candidate_selector.hidden_projection"):
            self.candidate_selector = CandidateSelector(parts, self.config.selector_top_k)


class _Layer(HeadLayer):
    """Its queries are the block's. Its keys and values come from the context too."""

    def __init__(self, config: PreTrainedConfig, parts: Parts, index: int) -> None:
        super().__init__(config, parts, index)
        self.attention_conv = _around(parts, f"{self.prefix}.attention_conv")
        self.mlp_conv = _around(parts, f"{self.prefix}.mlp_conv")

    def forward(self, block: Tensor, context: Tensor, angles: Angles, attend: Attend) -> Tensor:
        def attention(inputs: Tensor) -> Tensor:
            return self.attention(inputs, torch.cat([context, inputs], 1), angles, attend)

        block = block + self.attention_conv(self.before_attention(block), attention)
        return self.scaled(block + self.mlp_conv(self.before_mlp(block), self.feed_forward))


class _Unwrapped(nn.Module):
    def forward(self, inputs: Tensor, half: _Half) -> Tensor:
        return half(inputs)


class _Convolutions(nn.Module):
    """DFlash 2's two causal convolutions along a block, one on either side of a layer's half.

    The inputs add to both kernels, with one number for each group of channels.
    """

    def __init__(self, parts: Parts, prefix: str) -> None:
        super().__init__()
        #: [2, taps, channels]
        self.base_kernel = nn.Parameter(parts.take(f"{prefix}.base_kernel"))
        self.kernel_projection = parts.linear(f"{prefix}.kernel_projection")

    def forward(self, inputs: Tensor, half: _Half) -> Tensor:
        _, taps, channels = self.base_kernel.shape
        added = self.kernel_projection(inputs).unflatten(-1, (2, taps, -1))
        kernels = self.base_kernel + added.repeat_interleave(channels // added.shape[-1], -1)
        return _convolve(half(_convolve(inputs, kernels[:, :, 0])), kernels[:, :, 1])


def _around(parts: Parts, prefix: str) -> nn.Module:
    return _Convolutions(parts, prefix) if parts.has(f"{prefix}.base_kernel") else _Unwrapped()


def _convolve(states: Tensor, kernels: Tensor) -> Tensor:
    """[rows, slots, channels], with [rows, slots, taps, channels]. Tap t reaches t slots back."""
    taps = range(kernels.shape[2])
    shifted = [functional.pad(states, (0, 0, tap, -tap)) for tap in taps]
    return (torch.stack(shifted, 2) * kernels).sum(2)
