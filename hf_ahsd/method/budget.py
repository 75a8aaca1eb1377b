"""One row's books: what it may lose, and what it has lost."""

import math

from hf_ahsd.config import AHSDConfig

_NEAR_TIE_NATS_AT_FULL_BUDGET = 4.5


class Budget:
    """Keeps `spent + unaudited <= max_divergence * n + allowance` after any n new tokens."""

    def __init__(self, config: AHSDConfig) -> None:
        self.max_divergence = config.budget
        self.spent = 0.0
        self.unaudited = 0
        self._allowance = config.allowance
        self._relaxes = config.relax and config.budget > 0
        #: The most regret that still counts as a near-tie.
        self.near_tie = _NEAR_TIE_NATS_AT_FULL_BUDGET * math.sqrt(config.budget)

    def credit(self, n: int) -> float:
        """The budget that n new tokens have earned, less what is spent."""
        return self.max_divergence * n - self.spent

    def covers_bypass(self, n: int, may_borrow: bool) -> bool:
        """Whether the bound would hold if the n-th token and all unaudited ones were wrong."""
        allowance = self._allowance if may_borrow else 0
        return self.spent + self.unaudited + 1 <= self.max_divergence * n + allowance

    def relaxing_price(self, regret: float, n: int, planned: int) -> float:
        """How many tokens a pass must gain for a near-tie to be worth keeping as the n-th.

        `planned` counts the tokens that diverge before it in the same pass.
        """
        if not self._relaxes or not regret <= self.near_tie:
            return math.inf
        if regret == 0:
            return 0.01  # free, but the target's own token comes first
        if self.spent + planned + 1 > self.max_divergence * n:
            return math.inf
        return (0.5 + 2 * regret / self.near_tie) / (self.credit(n) - planned)
