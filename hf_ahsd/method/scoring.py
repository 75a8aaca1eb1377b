"""Runs a row's logits processors over a tree of positions."""

import math
from collections.abc import Sequence

from torch import Tensor

from hf_ahsd.method.proposal import Proposal
from hf_ahsd.models.cache import Path


def score(proposal: Proposal, paths: Sequence[Path], logits: Tensor) -> tuple[Tensor, Tensor]:
    """The constrained and the final scores after each path, from its row of fp32 `logits`."""
    scorer = proposal.row.scorer
    if scorer is None:
        return logits, logits
    constrained, final = logits.clone(), logits.clone()
    index = {path: at for at, path in enumerate(paths)}
    forbidden: set[Path] = set()
    for at, path in enumerate(paths):
        # A constraint is never shown a prefix that it has ruled out, since it may not survive it.
        parent = path[:-1]
        if path and parent in index:
            if parent in forbidden or constrained[index[parent], path[-1]] == -math.inf:
                forbidden.add(path)
                continue
        if not path or path[-1] not in proposal.row.end_tokens:
            constrained[at], final[at] = scorer([*proposal.text, *path], logits[at])
    return constrained, final
