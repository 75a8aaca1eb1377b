"""What one row puts before the target in one round."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from hf_ahsd.method.row import Row
from hf_ahsd.models.cache import Path


@dataclass
class Reading:
    """The proposer's view of one position."""

    #: Candidates with their probabilities, best first. Under sampling, the one drawn token with
    #: the confidence, so that nothing decided about a draw depends on what was drawn.
    choices: list[tuple[int, float]]
    #: The draft's top probability. None for a lookup guess.
    confidence: float | None = None
    #: Under sampling, the distribution of the draw.
    distribution: Tensor | None = None
    #: Whether the gate let this position through.
    gated: bool = False


@dataclass
class Proposal:
    """A stem of bypassed tokens, with a tree of pending tokens at its tip.

    Paths start after `text`, the row's tokens at the start of the round.
    """

    row: Row
    text: list[int]
    #: The longest path that the round has room for.
    max_depth: int
    stem: Path = ()
    #: Each pending path with the chance that the target follows it. Parents come first.
    pending: dict[Path, float] = field(default_factory=dict)
    readings: dict[Path, Reading] = field(default_factory=dict)

    @property
    def paths(self) -> list[Path]:
        """Everything for the target to read."""
        return [*(self.stem[: depth + 1] for depth in range(len(self.stem))), *self.pending]

    @property
    def is_drawn(self) -> bool:
        """Drawn tokens must all be verified: dropping some by their worth would bias the rest."""
        return any(reading.distribution is not None for reading in self.readings.values())

    def reach(self, path: Path) -> float:
        return 1.0 if path == self.stem else self.pending[path]

    def children(self, path: Path) -> list[Path]:
        reading = self.readings.get(path)
        paths = [(*path, token) for token, _ in reading.choices] if reading else []
        return [child for child in paths if child in self.pending]

    def keep_best(self, count: int) -> None:
        # The sort is stable and no child outranks its parent, so what is kept is still a tree.
        self.pending = dict(sorted(self.pending.items(), key=lambda item: -item[1])[:count])


def cached_tokens(proposals: Sequence[Proposal]) -> int:
    """How many tokens a pass over these rows attends to, padding included."""
    return len(proposals) * max(len(proposal.text) for proposal in proposals)
