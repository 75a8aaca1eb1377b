"""Learns, from the target's verdicts, how likely one row's guesses are to be accepted."""

from dataclasses import dataclass, field

_MEMORY = 0.96  # about the last 25 verdicts count
_PRIOR_VERDICTS = 8.0  # so that one early verdict moves the belief, but does not decide it
_PRIOR_GUESSES = 3.0  # for each length of match
_SAVED_BY_A_NAT = 0.15  # of margin
_FLOOR = 0.002  # keeps every explanation alive


@dataclass
class AcceptanceEstimator:
    """A mixture of three drafts: always wrong, as right as it claims, and always right.

    The shares of the first and the last are fitted by online expectation-maximization. One
    confident mistake says a lot, where a doubtful one says almost nothing. Lookup's guesses
    also have a record for each length of match, since short ones are worthless in some texts.
    """

    # The priors describe a small draft of the target's own family.
    wrong: float = 0.005
    right: float = 0.05
    #: How often the draft's first choice has been the target's.
    acceptance: float = 0.75
    verdicts: int = 0
    _evidence: float = _PRIOR_VERDICTS
    #: Recent hits and guesses, by the probability that they claimed.
    _records: dict[float, tuple[float, float]] = field(default_factory=dict, init=False)

    @classmethod
    def for_copy(cls) -> "AcceptanceEstimator":
        """An estimator for the target's int8 copy, whose record counts as good from the start."""
        return cls(wrong=_FLOOR, right=0.3, acceptance=0.96, verdicts=1)

    def expect_near_ties(self, margin: float) -> None:
        """Before any verdict: they will save a share of the first choices that are wrong."""
        saved = _SAVED_BY_A_NAT * margin
        self.right += saved * self.honest
        self.acceptance += saved * (1 - self.acceptance)

    @property
    def honest(self) -> float:
        return max(1 - self.wrong - self.right, _FLOOR)

    def acceptance_prob(self, probability: float, first_choice: bool = True) -> float:
        """The chance that the target keeps a token to which the draft gave `probability`."""
        if not first_choice:
            return self.honest * probability
        expected = min(self.honest * probability + self.right, 1.0)
        hits, guesses = self._records.get(probability, (0, 0))
        return (hits + _PRIOR_GUESSES * expected) / (guesses + _PRIOR_GUESSES)

    def confidence_for(self, risk: float) -> float:
        """The lowest confidence at which the first choice is wrong at most `risk` of the time."""
        return 1 - (risk - self.wrong) / self.honest

    def observe(self, confidence: float, agreement: bool, is_guess: bool = False) -> None:
        """Take in the verdict on a first choice, which no model has rated if it `is_guess`."""
        wrong, right = max(self.wrong, _FLOOR), max(self.right, _FLOOR)
        blamed = (1 - agreement) * wrong / (wrong + self.honest * (1 - confidence))
        credited = agreement * right / (right + self.honest * confidence)
        self._evidence = _MEMORY * self._evidence + 1
        self.wrong += (blamed - self.wrong) / self._evidence
        self.right += (credited - self.right) / self._evidence
        self.acceptance += (agreement - self.acceptance) / self._evidence
        self.verdicts += 1
        if is_guess:
            hits, guesses = self._records.get(confidence, (0, 0))
            self._records[confidence] = _MEMORY * hits + agreement, _MEMORY * guesses + 1
