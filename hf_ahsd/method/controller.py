"""One row's divergence budget, and the feedback that decides how it is spent."""

import math

from hf_ahsd.config import AHSDConfig
from hf_ahsd.method.calibration import Calibration
from hf_ahsd.method.gate import CLOSED, clears

_RISK_PER_IDLE_TOKEN = 0.05
_MOST_RISK_FROM_CREDIT = 0.5
_NEAR_TIE_NATS_AT_FULL_BUDGET = 4.5


class Controller:
    """Keeps `spent + unaudited <= budget * n + allowance` after any n new tokens.

    The `may_` methods enforce that bound. The threshold and the price of relaxing steer towards
    `spent <= budget * n`, so that over many rows the allowance is not used up.
    """

    def __init__(self, config: AHSDConfig, calibration: Calibration) -> None:
        self.calibration = calibration
        self.spent = 0.0
        self.unaudited = 0
        self._config = config
        self._budget = config.budget
        #: The most regret that still counts as a near-tie.
        self.near_tie = _NEAR_TIE_NATS_AT_FULL_BUDGET * math.sqrt(self._budget)

    @property
    def relaxes(self) -> bool:
        return self._config.relax and self._budget > 0

    def credit(self, n: int) -> float:
        """The budget that n new tokens have earned, less what is spent."""
        return self._budget * n - self.spent

    def threshold(self, n: int) -> float:
        """The confidence that the n-th new token needs in order to bypass."""
        if not self._config.bypass or self._budget == 0:
            return CLOSED
        if self._config.fixed_threshold is not None:
            return self._config.fixed_threshold
        credit = self.credit(n)
        # Debt closes the gate. Credit that relaxing has left idle opens it further.
        risk = self._budget * min(1 + credit, 1)
        risk += min(_RISK_PER_IDLE_TOKEN * max(credit - 1, 0), _MOST_RISK_FROM_CREDIT)
        return min(max(self.calibration.confidence_for(risk), 0.0), CLOSED)

    def may_bypass(self, confidence: float, n: int) -> bool:
        # A draft borrows only once it has a record, or every short row could lose its allowance.
        trusted = self.calibration.verdicts > 0 or self._config.fixed_threshold is not None
        allowance = self._config.allowance if trusted else 0
        affordable = self.spent + self.unaudited + 1 <= self._budget * n + allowance
        return affordable and clears(confidence, self.threshold(n))

    def relaxing_price(self, regret: float, n: int, planned: int) -> float:
        """How many tokens a pass must gain for a near-tie to be worth keeping as the n-th.

        `planned` counts the near-ties that the same pass would keep before it.
        """
        if regret == 0:
            return 0.01  # free, but the target's own token comes first
        if regret > self.near_tie or self.spent + planned + 1 > self._budget * n:
            return math.inf
        return (0.5 + 2 * regret / self.near_tie) / (self.credit(n) - planned)
