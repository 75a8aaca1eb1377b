"""The source of draft tokens, as the engine sees it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from hf_ahsd.engine.sequence.proposal import Proposal
from hf_ahsd.engine.sequence.row import Row


class DraftPass(NamedTuple):
    """One call on the proposer, as the scheduler has planned it."""

    #: For each row, the nodes after which it needs a prediction.
    frontiers: dict[Proposal, list[int]]
    #: How many tokens each row may read at little extra cost. For lookup, the cap on a block.
    width: int = 1
    #: Another than the engine's own, such as lookup beside a draft.
    proposer: "Proposer | None" = None
    #: For lookup: the chance that a guess needs in order to join a block of some size.
    price: Callable[[int], float] = lambda size: 0.0


class Proposer:
    """Adds guesses to trees. It commits nothing and spends nothing."""

    #: The forward passes of a draft model so far.
    passes = 0

    def admit(self, rows: Sequence[Row]) -> None:
        """Learn of new rows, which hold their prompts."""

    def propose(self, draft_pass: DraftPass) -> None:
        """Predict what follows each node of the frontiers, and further if that comes free."""
        raise NotImplementedError

    def observe(self, proposals: Sequence[Proposal]) -> None:
        """The rows have committed what the target made of these proposals."""

    def release(self, row: Row) -> None:
        """Free all that is held for the row."""
