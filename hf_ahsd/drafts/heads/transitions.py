"""The small parts of a block head by which a slot's guess depends on the token before it."""

import math

import torch
from torch import Tensor, nn

from hf_ahsd.drafts.heads.checkpoint import Parts


class MarkovHead(nn.Module):
    """DSpark's bias of low rank on a slot's logits. It is plain, gated, or recurrent."""

    def __init__(self, parts: Parts) -> None:
        super().__init__()
        self.markov_w1 = parts.table("markov_head.markov_w1")
        self.markov_w2 = parts.linear("markov_head.markov_w2")
        self.gate_proj = parts.optional_linear("markov_head.gate_proj")
        self.joint_proj = parts.optional_linear("markov_head.joint_proj")

    def forward(self, states: Tensor, previous: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """What `markov_w2` turns into the bias, and the memory that the next slot starts from."""
        embedded = self.markov_w1(previous)
        if self.gate_proj is not None:
            return self.gate_proj(torch.cat([states, embedded], -1)).sigmoid() * embedded, memory
        if self.joint_proj is None:
            return embedded, memory
        gate, new, output = self.joint_proj(torch.cat([memory, embedded, states], -1)).chunk(3, -1)
        return output.tanh(), torch.lerp(new.tanh(), memory, gate.sigmoid())


class CandidateSelector(nn.Module):
    """DFlash 2's second look at a slot's best tokens, for how well each follows the one before."""

    def __init__(self, parts: Parts, count: int | None) -> None:
        super().__init__()
        if not count:
            raise ValueError("This DFlash 2 head's config lacks `selector_top_k`.")
        self._count = count
        self.predecessor_codebook = parts.table("candidate_selector.predecessor_codebook")
        self.successor_codebook = parts.table("candidate_selector.successor_codebook")
        self.hidden_projection = parts.linear("candidate_selector.hidden_projection")

    def forward(self, logits: Tensor, states: Tensor, previous: Tensor) -> Tensor:
        best, tokens = logits.topk(self._count)
        wanted = self.predecessor_codebook(previous) * self.hidden_projection(states)
        fits = (self.successor_codebook(tokens) * wanted[:, None]).sum(-1)
        return torch.full_like(logits, -math.inf).scatter_(1, tokens, best + fits.to(best.dtype))
