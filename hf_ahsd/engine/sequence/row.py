"""The state of one sequence."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from torch import Tensor

from hf_ahsd.engine.sequence.budget import Budget
from hf_ahsd.engine.sequence.estimator import AcceptanceEstimator
from hf_ahsd.engine.sequence.grammar import Guide
from hf_ahsd.engine.sequence.ngrams import NgramIndex
from hf_ahsd.engine.sequence.noise import GumbelNoise
from hf_ahsd.engine.sequence.prediction import Prediction
from hf_ahsd.engine.sequence.recycling import Recycler
from hf_ahsd.executor.logprobs import Logprobs, listed
from hf_ahsd.executor.runners.base import NewRow
from hf_ahsd.stats import AHSDStats, BlockTrace, TokenTrace
from hf_ahsd.support.aliases import Keywords


class Positions(NamedTuple):
    """Places in a row at which logits are processed: after its text, and after guesses."""

    text: Sequence[int]
    paths: Sequence[list[int]]
    #: The place whose scores judge each path's last token, if it is among these.
    parents: Sequence[int | None]
    #: Places that no decoding can reach. Constraints are not asked about them, and add to them.
    unused: set[int]


#: One row's logits processors.
Scorer = Callable[[Positions, Tensor], Tensor]


class LockstepGroup(Protocol):
    """Rows whose logits processors keep state, and so see them together, a column at a time."""

    rows: Sequence["Row"]

    def process(self, logits: Tensor) -> Tensor:
        """The scores of the next column, from its [rows, vocabulary] logits."""

    def is_ready(self) -> bool:
        """Whether `process` would return at once. Until then the rows sit rounds out."""


@dataclass(eq=False)
class Row:
    #: The prompt without padding, then every committed token.
    tokens: list[int]
    max_new_tokens: int
    budget: Budget
    #: How well the draft's probabilities foretell what is kept, and its confidences what is right.
    estimator: AcceptanceEstimator
    gate_estimator: AcceptanceEstimator
    #: The same for lookup's guesses.
    lookup_estimator: AcceptanceEstimator = field(default_factory=AcceptanceEstimator)
    lookup: NgramIndex = field(default_factory=NgramIndex)
    recycler: Recycler | None = None
    prediction: Prediction | None = None
    #: It shares states and earlier answers only with rows of the same salt.
    cache_salt: str | None = None
    #: The name of its LoRA adapter, in place of the target's active ones.
    adapter: str | None = None
    end_tokens: frozenset[int] = frozenset()
    #: Any other reason to end after these tokens, such as a stop string.
    should_stop: Callable[[Sequence[int]], bool] | None = None
    #: In lockstep it has only the stateless processors, and like the guide serves only the draft.
    scorer: Scorer | None = None
    lockstep: LockstepGroup | None = None
    guide: Guide | None = None
    #: Whether layers with a window must keep all its states, since the caller will get them.
    keeps_all_states: bool = False
    #: None under greedy decoding.
    noise: GumbelNoise | None = None
    #: If a list, it collects the target's logits and scores for each new token.
    outputs: list[tuple[Tensor, Tensor]] | None = None
    #: If they are lists, they collect those of each new token, and of the prompt's after its first.
    logprobs: list[Logprobs] | None = None
    prompt_logprobs: list[Logprobs] | None = None
    #: How many of the likeliest tokens those have for each place.
    top_logprobs: int = 0

    trace: list[TokenTrace] = field(default_factory=list)
    blocks: list[BlockTrace] = field(default_factory=list)
    finished: bool = False
    #: Plain decoding reads on in padding after a row has ended. Where a caller can see that, the
    #: row is held in the engine until its batch ends, and is told how much padding is due.
    is_held: bool = False
    pad_token: int = 0
    padding: int = 0
    padding_due: int = 0
    target_passes: int = 0
    draft_passes: int = 0
    prompt_tokens: int = 0
    #: Time by phase: "prefill", "draft" and "verify".
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    #: Among other callers' rows, an exception in its callbacks ends only this row, and is kept.
    fails_alone: bool = False
    error: BaseException | None = None
    #: Whether the draft is to run, but first has more of the text to read than one pass takes.
    awaits_draft: bool = False
    _rest_reason: str | None = None

    def __post_init__(self) -> None:
        #: What is expected of a draft before any verdict.
        self.usual_acceptance = self.estimator.acceptance
        self.estimator.expect_near_ties(self.budget.widest_margin)
        self.finished = self.max_new_tokens == 0

    @property
    def new_tokens(self) -> int:
        return len(self.trace)

    @property
    def remaining(self) -> int:
        return self.max_new_tokens - len(self.trace)

    @property
    def done(self) -> bool:
        """Whether the target has nothing more to do for this row."""
        return not (self.needs_pass or self.is_held)

    @property
    def needs_pass(self) -> bool:
        is_padding = self.padding < self.padding_due or (self.is_held and self.lockstep is not None)
        return not self.finished or self.budget.unaudited > 0 or is_padding or self.is_unscored

    @property
    def is_unscored(self) -> bool:
        """Whether some of its prompt still lacks the log-probabilities that were asked for."""
        if self.prompt_logprobs is None or self.trace:
            return False
        return sum(len(each.values) for each in self.prompt_logprobs) < len(self.tokens) - 1

    @property
    def record(self) -> AcceptanceEstimator:
        """The draft's, or lookup's as long as no draft has had a verdict."""
        return self.estimator if self.estimator.verdicts else self.lookup_estimator

    @property
    def follows_prediction(self) -> bool:
        return self.prediction is not None and self.prediction.is_sure(self.tokens)

    def as_new(self) -> NewRow:
        return NewRow(self, self.tokens, self.cache_salt, self.keeps_all_states, self.is_unscored)

    def commit(self, entry: TokenTrace) -> None:
        self.tokens.append(entry.token)
        self.trace.append(entry)
        self.budget.spend(entry.divergence, entry.regret)
        self.budget.unaudited += not entry.audited
        self.check_for_end()

    def check_for_end(self) -> None:
        self.finished = self.remaining == 0 or self.tokens[-1] in self.end_tokens
        if self.should_stop is not None and not self.finished:
            with self.guarded():
                self.finished = self.should_stop(self.tokens)

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """A block for the user's code, and for whatever its results can break."""
        try:
            yield
        except BaseException as error:
            if not self.fails_alone:
                raise
            self.error, self.finished = self.error or error, True

    def pad(self) -> None:
        self.tokens.append(self.pad_token)
        self.padding += 1

    def audit(self, divergence: float, regret: float) -> TokenTrace:
        """Give the oldest unaudited token its verdict, and return it."""
        entry = self.trace[-self.budget.unaudited]
        entry.divergence, entry.regret, entry.audited = divergence, regret, True
        self.budget.spend(divergence, regret)
        self.budget.unaudited -= 1
        return entry

    def stop_after(self, new_tokens: int) -> None:
        """End the row here. It may have run ahead of a criterion that sees the whole batch."""
        del self.tokens[len(self.tokens) - self.padding - self.new_tokens + new_tokens :]
        del self.trace[new_tokens:]
        if self.outputs is not None:
            del self.outputs[new_tokens:]
        if self.logprobs is not None:
            del self.logprobs[new_tokens:]
        self.budget.unaudited = sum(not entry.audited for entry in self.trace)
        self.finished, self.padding = True, 0

    def note_rest(self, reason: str) -> None:
        """The draft sits a round out. The first reason is kept, in case it never runs."""
        self._rest_reason = self._rest_reason or reason

    def stats(self, keep_trace: bool) -> AHSDStats:
        counts: Keywords = {f"{phase}_seconds": time for phase, time in self.seconds.items()}
        counts |= Counter(token.origin for token in self.trace)
        return AHSDStats(
            new_tokens=self.new_tokens,
            target_passes=self.target_passes,
            draft_passes=self.draft_passes,
            diverged=sum(token.divergence for token in self.trace),
            regret=sum(token.regret for token in self.trace),
            trace=list(self.trace) if keep_trace else None,
            logprobs=[each.value for each in listed(self.logprobs or ())] or None,
            prompt_tokens=self.prompt_tokens,
            predicted=self.prediction.used(self.tokens) if self.prediction else 0,
            draft_unused=None if self.draft_passes else self._rest_reason,
            padding=sum(each.width - each.size for each in self.blocks),
            padding_saved=sum(each.widest - each.width for each in self.blocks),
            blocks=list(self.blocks) if keep_trace else None,
            **counts,
        )
