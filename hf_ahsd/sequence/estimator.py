"""Learns, from the target's verdicts, how likely one row's guesses are to be accepted."""

from dataclasses import dataclass, field

_MEMORY = 0.96  # about the last 25 verdicts count
_PRIOR_VERDICTS = 8.0  # so that one early verdict moves the belief, but does not decide it
_PRIOR_GUESSES = 3.0  # for each length of match
_FLOOR = 0.002  # keeps every explanation alive


@dataclass
class AcceptanceEstimator:
    """A mixture of three drafts: always wrong, as right as it claims, and always right.

    The shares of the first and the last are fitted by online expectation-maximization. One
    confident mistake says a lot, where a doubtful one says almost nothing.
    """

    # The priors describe a small draft of the target's own family.
    wrong: float = 0.005
    right: float = 0.05
    #: How often the draft's first choice has been the target's.
    acceptance: float = 0.75
    verdicts: int = 0
    _evidence: float = _PRIOR_VERDICTS

    @classmethod
    def for_sampling(cls) -> "AcceptanceEstimator":
        # Two flat distributions overlap, so doubt predicts rejection less than it does for argmax.
        return cls(right=0.35, acceptance=0.7)

    @classmethod
    def for_copy(cls, right: float) -> "AcceptanceEstimator":
        """For the target's own int8 copy, whose record counts as good from the start."""
        return cls(wrong=_FLOOR, right=right, acceptance=0.96, verdicts=1)

    @property
    def honest(self) -> float:
        return max(1 - self.wrong - self.right, _FLOOR)

    def acceptance_prob(self, probability: float, first_choice: bool = True) -> float:
        """The chance that the target keeps a token to which the draft gave `probability`."""
        return min(self.honest * probability + self.right * first_choice, 1.0)

    def confidence_for(self, risk: float) -> float:
        """The lowest confidence at which the first choice is wrong at most `risk` of the time."""
        return 1 - (risk - self.wrong) / self.honest

    def observe(self, confidence: float, agreement: float) -> None:
        """Take in a verdict: 1 or 0 under greedy decoding, an overlap under sampling."""
        wrong, right = max(self.wrong, _FLOOR), max(self.right, _FLOOR)
        blamed = (1 - agreement) * wrong / (wrong + self.honest * (1 - confidence))
        credited = agreement * right / (right + self.honest * confidence)
        self._evidence = _MEMORY * self._evidence + 1
        self.wrong += (blamed - self.wrong) / self._evidence
        self.right += (credited - self.right) / self._evidence
        self.acceptance += (agreement - self.acceptance) / self._evidence
        self.verdicts += 1


@dataclass
class LookupEstimator(AcceptanceEstimator):
    """Also keeps a record for each length of match, which a guess's probability stands for.

    Short matches are nearly worthless in some texts, and the mixture learns little from those.
    """

    #: Recent hits and guesses, by the probability that they claimed.
    _records: dict[float, tuple[float, float]] = field(default_factory=dict, init=False)

    def acceptance_prob(self, probability: float, first_choice: bool = True) -> float:
        hits, guesses = self._records.get(probability, (0, 0))
        expected = super().acceptance_prob(probability, first_choice)
        return (hits + _PRIOR_GUESSES * expected) / (guesses + _PRIOR_GUESSES)

    def observe(self, confidence: float, agreement: float) -> None:
        super().observe(confidence, agreement)
        hits, guesses = self._records.get(confidence, (0, 0))
        self._records[confidence] = (_MEMORY * hits + agreement, _MEMORY * guesses + 1)
