"""Runs a row's logits processors over the nodes of its tree."""

from collections.abc import Sequence

from torch import Tensor

from hf_ahsd.method.proposal import Proposal
from hf_ahsd.method.row import Positions, Scores


def score(proposal: Proposal, nodes: Sequence[int], logits: Tensor) -> Scores:
    """The scores after each node, from its row of fp32 `logits`."""
    scorer, tree = proposal.row.scorer, proposal.tree
    if (guide := proposal.row.guide) is not None:
        logits = guide.masked(proposal.text, [tree.path(node) for node in nodes], logits)
    if scorer is None:
        return Scores(logits, logits)
    index = {node: at for at, node in enumerate(nodes)}
    positions = Positions(
        proposal.text,
        paths=[tree.path(node) for node in nodes],
        parents=[index.get(tree.parents[node]) for node in nodes],
        unused={at for at, node in enumerate(nodes) if proposal.ends_text(node)},
    )
    return scorer(positions, logits)
