"""The state of one sequence."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from hf_ahsd.method.budget import Budget
from hf_ahsd.method.grammar import Guide
from hf_ahsd.method.lookup import NgramIndex
from hf_ahsd.method.noise import GumbelNoise
from hf_ahsd.method.trust import DraftTrust, LookupTrust
from hf_ahsd.stats import AHSDStats, TokenTrace, summarize


class Positions(NamedTuple):
    """Places in a row at which logits are processed: after its text, and after guesses."""

    text: Sequence[int]
    paths: Sequence[list[int]]
    #: The place whose scores judge each path's last token, if it is among these.
    parents: Sequence[int | None]
    #: Places that no decoding can reach. Constraints are not asked about them, and add to them.
    unused: set[int]


class Scores(NamedTuple):
    """Both are [positions, vocabulary]."""

    #: After penalties and constraints.
    constrained: Tensor
    #: After temperature and truncation as well.
    final: Tensor


#: One row's logits processors.
Scorer = Callable[[Positions, Tensor], Scores]


class Cohort(Protocol):
    """Rows whose logits processors keep state, and so see them together, a column at a time."""

    rows: Sequence["Row"]
    pad_token: int

    def process(self, logits: Tensor) -> Tensor:
        """The scores of the next column, from its [rows, vocabulary] logits."""


@dataclass(eq=False)
class Row:
    #: The prompt without padding, then every committed token.
    tokens: list[int]
    max_new_tokens: int
    budget: Budget
    #: How well the draft's probabilities have foretold the verdicts, and the gate's confidences.
    trust: DraftTrust
    gate_trust: DraftTrust
    #: The same for lookup, in the rounds in which it stands in for a resting draft.
    lookup_trust: DraftTrust = field(default_factory=LookupTrust)
    lookup: NgramIndex = field(default_factory=NgramIndex)
    end_tokens: frozenset[int] = frozenset()
    #: Any other reason to end after these tokens, such as a stop string.
    should_stop: Callable[[Sequence[int]], bool] | None = None
    #: In a cohort it has only the stateless processors, and like the guide serves only the draft.
    scorer: Scorer | None = None
    cohort: Cohort | None = None
    guide: Guide | None = None
    #: The row's own random stream. None under greedy decoding.
    generator: torch.Generator | None = None
    noise: GumbelNoise = field(default_factory=GumbelNoise)
    #: If a list, it collects the target's logits and scores for each new token.
    outputs: list[tuple[Tensor, Tensor]] | None = None

    trace: list[TokenTrace] = field(default_factory=list)
    finished: bool = False
    #: The tokens after its end, with which it keeps its cohort company.
    padding: int = 0
    target_passes: int = 0
    draft_passes: int = 0
    prompt_tokens: int = 0
    #: Time by phase: "prefill", "draft" and "verify".
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    _rest_reason: str | None = None

    @property
    def new_tokens(self) -> int:
        return len(self.trace)

    @property
    def remaining(self) -> int:
        return self.max_new_tokens - len(self.trace)

    @property
    def done(self) -> bool:
        """Whether the target has nothing more to do for this row."""
        return self.finished and not self.budget.unaudited and self.cohort is None

    def commit(self, entry: TokenTrace) -> None:
        self.tokens.append(entry.token)
        self.trace.append(entry)
        self.budget.spend(entry.divergence, entry.regret)
        self.budget.unaudited += not entry.audited
        self.finished = (
            self.remaining == 0
            or entry.token in self.end_tokens
            or (self.should_stop is not None and self.should_stop(self.tokens))
        )

    def pad(self, token: int, logits: Tensor, scores: Tensor) -> None:
        self.tokens.append(token)
        self.padding += 1
        if self.outputs is not None:
            self.outputs.append((logits, scores))

    def audit(self, divergence: float, regret: float) -> None:
        """Give the oldest unaudited token its verdict."""
        entry = self.trace[-self.budget.unaudited]
        entry.divergence, entry.regret, entry.audited = divergence, regret, True
        self.budget.spend(divergence, regret)
        self.budget.unaudited -= 1

    def stop_after(self, new_tokens: int) -> None:
        """End the row here. It may have run ahead of a criterion that sees the whole batch."""
        del self.tokens[len(self.tokens) - self.new_tokens + new_tokens :]
        del self.trace[new_tokens:]
        if self.outputs is not None:
            del self.outputs[new_tokens:]
        self.budget.unaudited = sum(not entry.audited for entry in self.trace)
        self.finished = True

    def note_rest(self, reason: str) -> None:
        """The draft sits a round out. The first reason is kept, in case it never runs."""
        self._rest_reason = self._rest_reason or reason

    def stats(self, keep_trace: bool) -> AHSDStats:
        stats = summarize(self.trace, self.target_passes, self.draft_passes, keep_trace)
        stats.prompt_tokens = self.prompt_tokens
        stats.prefill_seconds = self.seconds["prefill"]
        stats.draft_seconds = self.seconds["draft"]
        stats.verify_seconds = self.seconds["verify"]
        stats.draft_unused = None if self.draft_passes else self._rest_reason
        return stats
