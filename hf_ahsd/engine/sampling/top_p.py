"""Top-p truncation for CPUs, where sorting a whole vocabulary takes as long as a draft's pass."""

from torch import Tensor
from transformers import TopPLogitsWarper

from hf_ahsd.kernels.products import keep_nucleus


def keep_top_p(scores: Tensor, warper: TopPLogitsWarper) -> Tensor:
    """What transformers' `warper` gives: the least likely tokens go, up to a mass of 1 - top_p."""
    if warper.min_tokens_to_keep == 1:
        kept = keep_nucleus(scores.contiguous(), warper.top_p, warper.filter_value)
        if kept is not None:
            return kept
    return warper(None, scores)
