"""A model's own log-probabilities, before any bias, penalty, grammar or temperature."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class TokenLogprob(NamedTuple):
    """The log-probability of one token of a text."""

    value: float
    #: The likeliest tokens in its place, each with its own.
    best: Sequence[tuple[int, float]] = ()


class Logprobs(NamedTuple):
    """The log-probabilities of a run of tokens. They stay on the device until they are listed."""

    values: Tensor  # [tokens]
    best_tokens: Tensor  # [tokens, top]
    best_values: Tensor  # [tokens, top]

    @classmethod
    def of(cls, logits: Tensor, tokens: Sequence[int], top: int = 0) -> "Logprobs":
        """`logits` has a row for each token: those from which it was predicted."""
        logits = logits.float()
        totals = logits.logsumexp(-1)
        # Picked out as views, which takes no upload.
        own = torch.stack([row[token] for row, token in zip(logits, tokens, strict=True)])
        best, best_tokens = logits.topk(min(top, logits.shape[1]))
        return cls(own - totals, best_tokens, best - totals[:, None])


def listed(runs: Sequence[Logprobs]) -> list[TokenLogprob]:
    if not runs:
        return []
    values, tokens, best = map(torch.cat, zip(*runs, strict=True))
    # Ids are exact in fp32 up to 16 million, so one transfer carries all.
    lines, top = torch.cat([values[:, None], tokens, best], 1).tolist(), tokens.shape[1]
    return [
        TokenLogprob(value, list(zip(map(int, others[:top]), others[top:], strict=True)))
        for value, *others in lines
    ]
