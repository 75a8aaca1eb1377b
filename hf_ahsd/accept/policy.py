"""All that differs between greedy decoding and sampling."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from hf_ahsd.sequence.proposal import Proposal
from hf_ahsd.sequence.row import Scores
from hf_ahsd.stats import Origin

#: Where a token can follow: after a node of a row's tree.
Place = tuple[Proposal, int]


class Candidates(NamedTuple):
    """The tokens to propose at several positions. A probability of NaN or 0 means none."""

    tokens: Tensor  # [positions, choices]
    probabilities: Tensor  # [positions, choices]
    distributions: Tensor | None = None  # [positions, vocabulary], if the tokens were drawn
    #: For the gate, [positions], if it is not the first probability; and where the gate has a say.
    confidences: Tensor | None = None
    gated: Sequence[bool] | None = None


class Verdict(NamedTuple):
    """One position. A row's verdicts follow one path: bypassed, kept, then the target's own."""

    #: The node that the token follows.
    parent: int
    token: int
    origin: Origin
    #: How well the proposer's first choice matched the target, from 0 to 1.
    agreement: float
    divergence: float = 0.0
    regret: float = 0.0


@dataclass(frozen=True)
class AcceptancePolicy(ABC):
    #: How many of the draft's tokens are candidates at each position.
    choices: int = 1

    @abstractmethod
    def pick(self, places: Sequence[Place], scores: Scores) -> Candidates:
        """Turn the draft's scores into candidates."""

    def choose(self, places: Sequence[Place], scores: Tensor) -> list[int]:
        """The target's own token at each place, for cohorts. Drawn chains never have those."""
        return scores.argmax(-1).tolist()

    @abstractmethod
    def accept(self, proposals: Sequence[Proposal]) -> list[list[Verdict]]:
        """Judge each block by the scores that the target gave it."""


def exact_verdict(proposal: Proposal, node: int, token: int) -> Verdict:
    """The verdict when the target's own token follows the node."""
    prediction = proposal.predictions.get(node)
    agrees = prediction is not None and proposal.tree.tokens[prediction.candidates[0]] == token
    origin: Origin = "corrected" if proposal.pending_children(node) else "decoded"
    if proposal.pending_child(node, token) is not None:
        origin = "accepted"
    return Verdict(node, token, origin, float(agrees))
