"""Top-p truncation for CPUs, where sorting a whole vocabulary takes as long as a draft's pass."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

_FEW_ENOUGH = 256  # to sort


def keep_top_p(scores: Tensor, warper: Any) -> Tensor:
    """What transformers' `warper` gives: the least likely tokens go, up to a mass of 1 - top_p."""
    if warper.min_tokens_to_keep > 1:
        return warper(None, scores)
    # On rows of this size, NumPy's operations take a fraction of torch's time.
    table, kept = scores.numpy(), torch.full_like(scores, warper.filter_value)
    for row, probabilities, own in zip(
        table, scores.softmax(-1).numpy(), kept.numpy(), strict=True
    ):
        tokens = _nucleus(probabilities, 1 - warper.top_p)
        own[tokens] = row[tokens]
    return kept


def _nucleus(probabilities: np.ndarray, spare: float) -> np.ndarray:
    """A token below an even share of the `spare` mass goes for sure, so few have to be sorted."""
    tokens = np.arange(len(probabilities), dtype=np.int32)
    while len(tokens) > _FEW_ENOUGH:
        likely = np.flatnonzero(probabilities >= spare / len(tokens))
        if not 0 < len(likely) <= len(tokens) // 2:
            break
        spare -= float(probabilities.sum() - probabilities[likely].sum())
        tokens, probabilities = tokens[likely], probabilities[likely]
    order = probabilities.argsort(kind="stable")
    dropped = np.count_nonzero(probabilities[order].cumsum(dtype=np.float64) <= spare)
    return tokens[order[min(dropped, len(order) - 1) :]]
