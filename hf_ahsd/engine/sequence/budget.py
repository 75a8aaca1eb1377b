"""One row's ledger: how far it may diverge from the target, how far it has, and at what price."""

import math
from typing import NamedTuple

from hf_ahsd.config import AHSDConfig

# Within this regret the target's own choice has at most 90%. A surer target is never overruled.
_WIDEST_NEAR_TIE = math.log(9)
# The regret that near-ties bring grows with the square of their margin. At this factor it comes to
# about two thirds of `max_regret`, so that the cap seldom turns a cheap one away.
_MARGIN_BY_ROOT_OF_CAP = 4.5
# A 1.7B model's mean doubt is above this in prose, where there are many ways to say a thing. It is
# half as much in maths, where a near-tie is more often a decision.
_DOUBT_OF_PROSE = 0.35
_DOUBT_MEMORY = 0.985  # about the last 70 tokens count
_PRIOR_TOKENS = 12.0  # of half that doubt, so that a row starts out careful


class Loss(NamedTuple):
    tokens: float = 0.0
    nats: float = 0.0

    def with_token(self, regret: float) -> "Loss":
        return Loss(self.tokens + (regret != 0), self.nats + regret)


class Budget:
    """Keeps `spent + unaudited <= max_divergence * n + allowance` after any n new tokens.

    Near-ties also keep `regret <= max_regret * n`. Both are ceilings, never quotas.
    """

    def __init__(self, config: AHSDConfig) -> None:
        self.max_divergence = config.budget
        self.max_regret = config.regret_budget
        self._relaxes = config.relax and config.budget > 0
        widest = min(_MARGIN_BY_ROOT_OF_CAP * math.sqrt(self.max_regret), _WIDEST_NEAR_TIE)
        #: The most regret that counts as a near-tie, in prose.
        self.widest_margin = widest * self._relaxes
        self.spent = 0.0
        self.regret = 0.0
        self.unaudited = 0
        self._allowance, self._most_risk = config.allowance, config.bypass_risk
        #: A running mean of the target's doubt, and how many tokens it stands for.
        self._doubt, self._evidence = _DOUBT_OF_PROSE / 2, _PRIOR_TOKENS

    def spend(self, divergence: float, regret: float) -> None:
        self.spent += divergence
        self.regret += regret

    def observe(self, doubt: float) -> None:
        if math.isfinite(doubt):
            self._evidence = _DOUBT_MEMORY * self._evidence + 1
            self._doubt += (doubt - self._doubt) / self._evidence

    def credit(self, n: int) -> Loss:
        """What n new tokens have earned, less what is lost."""
        return Loss(self.max_divergence * n - self.spent, self.max_regret * n - self.regret)

    def covers_bypass(self, n: int, may_borrow: bool) -> bool:
        """Whether the bound would hold if the n-th token and all unaudited ones were wrong."""
        allowance = self._allowance if may_borrow else 0
        return self.spent + self.unaudited + 1 <= self.max_divergence * n + allowance

    def risk(self, n: int) -> float:
        """The chance of a mistake at which the n-th token may bypass."""
        # Debt closes the gate, and idle credit opens nothing.
        return self._most_risk * self._leeway * min(1 + self.credit(n).tokens, 1)

    def keeps(self, regret: float, n: int, planned: Loss) -> bool:
        """Whether a guess may be the n-th token. `planned` is what its pass loses before it."""
        if not self._relaxes:
            return False
        credit = self.credit(n)
        is_paid_for = credit.tokens - planned.tokens >= 1 and credit.nats - planned.nats >= regret
        return regret == 0 or (is_paid_for and regret <= self.widest_margin * self._leeway)

    @property
    def _leeway(self) -> float:
        """How freely the latest text could have been worded, from 0 to 1."""
        return min(self._doubt / _DOUBT_OF_PROSE, 1) ** 2
