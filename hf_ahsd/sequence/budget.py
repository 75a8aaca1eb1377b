"""One row's budget: how far it may diverge from the target, and how far it has."""

import math
from typing import NamedTuple

from hf_ahsd.config import AHSDConfig

# Near-ties get wider with the root of the budget: 0.64 nats at 0.02, and 1.42 at 0.1. Mismatches
# are spread about evenly over that range, so there are always more than the budget can pay for.
_NEAR_TIE_AT_FULL_BUDGET = 4.5
# Within this regret the target's own choice has at most 90%. A surer target is never overruled.
_WIDEST_NEAR_TIE = math.log(9)
_PRICE_OF_A_TIE = 0.01  # it loses nothing, but the target's own token comes first


class Loss(NamedTuple):
    tokens: float = 0.0
    nats: float = 0.0

    def with_token(self, regret: float) -> "Loss":
        return Loss(self.tokens + (regret != 0), self.nats + regret)


class Budget:
    """Keeps `spent + unaudited <= max_divergence * n + allowance` after any n new tokens.

    Relaxing also keeps `regret <= max_regret * n`. Both are ceilings, never quotas.
    """

    def __init__(self, config: AHSDConfig) -> None:
        self.max_divergence = config.budget
        self.max_regret = config.regret_budget
        self.spent = 0.0
        self.regret = 0.0
        self.unaudited = 0
        #: The regret that its bypassed tokens were expected to bring, and have not brought.
        self._reserve = 0.0
        self._allowance = config.allowance
        self._relaxes = config.relax and config.budget > 0
        #: The most regret that still counts as a near-tie.
        self.near_tie = min(_NEAR_TIE_AT_FULL_BUDGET * math.sqrt(config.budget), _WIDEST_NEAR_TIE)

    def spend(self, divergence: float, regret: float) -> None:
        self.spent += divergence
        self.regret += regret

    def insure(self, regret: float) -> None:
        """Charge a bypass its expected regret.

        One confident mistake costs more than a short answer ever earns. So rows keep within the cap
        together only if the lucky ones leave unspent what the unlucky ones overdraw.
        """
        self._reserve += regret

    def audit(self, divergence: float, regret: float) -> None:
        self.spend(divergence, regret)
        self.unaudited -= 1
        self._reserve = max(self._reserve - regret, 0)

    def credit(self, n: int) -> Loss:
        """What n new tokens have earned, less what is lost or reserved."""
        nats = self.max_regret * n - self.regret - self._reserve
        return Loss(self.max_divergence * n - self.spent, nats)

    def covers_bypass(self, n: int, may_borrow: bool) -> bool:
        """Whether the bound would hold if the n-th token and all unaudited ones were wrong."""
        allowance = self._allowance if may_borrow else 0
        return self.spent + self.unaudited + 1 <= self.max_divergence * n + allowance

    def relaxing_price(self, regret: float, n: int, planned: Loss) -> float:
        """How many tokens a pass must gain for a near-tie to be worth keeping as the n-th.

        `planned` is what the same pass loses before it. The price is the share of the credit that
        the near-tie takes, of tokens and of nats, so a row that has little keeps only the best.
        """
        if not self._relaxes or not regret <= self.near_tie:
            return math.inf
        if regret == 0:
            return _PRICE_OF_A_TIE
        credit = self.credit(n)
        tokens, nats = credit.tokens - planned.tokens, credit.nats - planned.nats
        if tokens < 1 or nats < regret:
            return math.inf
        return 1 / tokens + regret / nats
