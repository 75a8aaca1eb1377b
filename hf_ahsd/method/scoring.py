"""Runs a row's logits processors over the nodes of its tree."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from hf_ahsd.method.proposal import Proposal


class Scores(NamedTuple):
    """Both are [positions, vocabulary]."""

    #: After penalties and constraints.
    constrained: Tensor
    #: After temperature and truncation as well.
    final: Tensor


def score(proposal: Proposal, nodes: Sequence[int], logits: Tensor) -> Scores:
    """The scores after each node, from its row of fp32 `logits`."""
    scorer, tree = proposal.row.scorer, proposal.tree
    if scorer is None:
        return Scores(logits, logits)
    constrained, final = logits.clone(), logits.clone()
    index = {node: at for at, node in enumerate(nodes)}
    forbidden: set[int] = set()
    for at, node in enumerate(nodes):
        # A constraint is never shown a prefix that it has ruled out, since it may not survive it.
        parent = tree.parents[node]
        if parent in index and (
            parent in forbidden or constrained[index[parent], tree.tokens[node]] == -math.inf
        ):
            forbidden.add(node)
        elif not proposal.ends_text(node):
            constrained[at], final[at] = scorer(proposal.text_through(node), logits[at])
    return Scores(constrained, final)
