"""Weighs tokens against time: whether to draft at all, and what a token has to promise."""

from collections.abc import Iterable
from dataclasses import dataclass

from hf_ahsd.kernels.timings.curves import Costs

_USUAL_CHAIN = 12  # at the usual acceptance of 0.75, a 13th token is reached 2% of the time
_LONGEST_CHAIN = 32  # for a draft that is nearly always right
_WORTHWHILE_SPEEDUP = 1.08  # costs are estimates, so a narrow win may be a loss
_LONGEST_REST = 64  # rounds; one step in 64 costs about nothing, and still finds easier text
_MEMORY = 0.9  # about the last ten rounds count
_PRIOR_TOKENS = 16.0  # four good rounds, so that one bad round does not halve the pace


@dataclass(frozen=True)
class Pace:
    """The speed that a round can expect. Time spent on anything must earn tokens at this rate."""

    costs: Costs
    rows: int
    #: Tokens per millisecond.
    rate: float

    @classmethod
    def best(cls, costs: Costs, rows: int, acceptance: float) -> "Pace":
        """The pace of the best chain length, if each token is kept with chance `acceptance`."""
        rate = tokens = 0.0
        for length in range(min(_LONGEST_CHAIN, costs.reach) + 1):
            tokens += rows * acceptance**length
            time = costs.target(rows * (length + 1)) + costs.drafting(rows, length)
            if length > _USUAL_CHAIN and tokens / time < rate:
                break
            rate = max(rate, tokens / time)
        return cls(costs, rows, rate)

    def min_acceptance_prob(self, chances: Iterable[float] = ()) -> float:
        """The chance that one more token needs, in a pass that already holds these candidates."""
        size = self.rows
        for chance in sorted(chances, reverse=True):
            if chance < self.rate * self.costs.target.marginal(size):
                break
            size += 1
        return self.rate * self.costs.target.marginal(size)

    def price(self, block: int) -> float:
        """The chance that one more token needs, if every row has a block of this size already."""
        return self.rate * self.costs.target.marginal(self.rows * (1 + block))

    def saving(self) -> float:
        """The milliseconds that drafting safely saves on a token. It may be negative."""
        return self.costs.target(self.rows) / self.rows - _WORTHWHILE_SPEEDUP / self.rate


class ThroughputTracker:
    """How much of their pace the last rounds delivered, by modelled time and never by the clock.

    A pace that no block reaches would make every block look too slow to be worth verifying.
    """

    def __init__(self) -> None:
        self._promised = self._delivered = _PRIOR_TOKENS

    def record(self, promised: float, delivered: int) -> None:
        self._promised = _MEMORY * self._promised + promised
        self._delivered = _MEMORY * self._delivered + delivered

    def temper(self, pace: Pace) -> Pace:
        plain = pace.rows / pace.costs.target(pace.rows)
        rate = pace.rate * min(self._delivered / self._promised, 1)
        return Pace(pace.costs, pace.rows, max(rate, plain))


class Backoff:
    """Tries a failing draft again after ever longer rests, in case the text has got easier."""

    def __init__(self) -> None:
        self._rest = self._rested = 0
        self._acceptance = 0.0

    def due(self, acceptance: float) -> bool:
        if acceptance > self._acceptance:  # the last probe succeeded
            self._rest = 0
        self._acceptance = acceptance
        if self._rested < self._rest:
            self._rested += 1
            return False
        self._rest, self._rested = min(2 * self._rest + 2, _LONGEST_REST), 0
        return True
