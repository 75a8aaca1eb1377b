"""The one kind of request that the engine takes, and what it answers."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from hf_ahsd.engine.memory import Footprint
from hf_ahsd.engine.params import RowInput, SamplingParams, SpeculationParams
from hf_ahsd.engine.rows import build_rows
from hf_ahsd.engine.sequence.row import Row
from hf_ahsd.engine.speculator import Speculator
from hf_ahsd.executor.forward.selection import runs_in_core


class Spec(Protocol):
    """What a speculator is built from. Requests whose specs are equal share one."""

    @property
    def slots(self) -> int:
        """How many rows it takes at a time."""

    @property
    def device(self) -> torch.device:
        """Where scores are processed."""

    @property
    def vocabulary(self) -> int: ...

    @property
    def footprint(self) -> Footprint | None:
        """The memory of its rows. It is needed only under a limit."""

    @property
    def outlasts_call(self) -> bool:
        """Whether a later call could use the same speculator."""

    def build(self) -> Speculator: ...


class Observer:
    """A client's hooks, for one that needs more than outputs. They run in the engine's thread."""

    #: Whether layers with a window have to keep all states, since the client will take them.
    needs_all_states = False
    #: Whether a column is final only once the target has scored its bypassed tokens too.
    needs_audits = False

    def on_start(self, speculator: Speculator) -> None:
        """The rows are about to be admitted, for the first time or again."""

    def on_column(self, at: int) -> None:
        """Every row that is still writing has its token at this place."""

    def after_columns(self) -> None:
        """All the columns that were ready have been seen."""

    def on_retire(self, row: Row) -> None:
        """The row is done, and its states are still in the target's cache."""

    def on_abandon(self) -> None:
        """A round has failed or was broken off."""


class Request:
    """Rows that are admitted together. One with no spec asks to have the model to itself.

    Rows advance unevenly, but their tokens come out in whole columns.
    """

    #: Takes each output, if another thread runs the engine.
    deliver: Callable[["RequestOutput"], object]

    def __init__(
        self,
        spec: Spec | None = None,
        inputs: Sequence[RowInput] = (),
        sampling: SamplingParams | None = None,
        speculation: SpeculationParams | None = None,
        observer: Observer | None = None,
        padded: Tensor | None = None,
    ) -> None:
        """`padded` is the batch as logits processors see it. One row needs none."""
        self.spec, self.observer = spec, observer or Observer()
        self.sampling = sampling or SamplingParams()
        self._speculation = speculation or SpeculationParams()
        self.rows = []
        if spec is not None:
            if padded is None:
                padded = torch.tensor([each.tokens for each in inputs], device=spec.device)
            self.rows = build_rows(
                inputs,
                self.sampling,
                self._speculation,
                padded,
                spec.vocabulary,
                self.observer.needs_all_states,
            )
        #: How many columns have come out.
        self.columns = 0
        #: Those of the target and of the draft while it ran, and whether the core ran the target.
        self.passes = self._passes_before = 0, 0
        self.runs_in_core = False
        self.is_aborted = False
        self._speculator: Speculator | None = None

    @property
    def sure_growth(self) -> int:
        """How many more tokens each row is sure to put into the cache."""
        return max(self.sampling.min_new_tokens - 1 - self.columns, 0)

    def isolate_errors(self) -> None:
        """Makes an exception that a row causes end this request, and no other."""
        for row in self.rows:
            row.fails_alone = True

    def start(self, speculator: Speculator) -> None:
        self._speculator, self.runs_in_core = speculator, runs_in_core(speculator.target)
        self._passes_before = _minus(speculator.passes, self.passes)
        self.observer.on_start(speculator)

    def advance(self) -> list[list[int]]:
        """The tokens that have become final, in columns with one for each row."""
        columns = []
        while self._is_ready(at := self.columns):
            self.columns += 1
            self.observer.on_column(at)
            columns.append(self.column(at))
        self.observer.after_columns()
        if self._speculator is not None:
            self.passes = _minus(self._speculator.passes, self._passes_before)
        return columns

    def column(self, at: int) -> list[int]:
        return [row.trace[at].token if at < row.new_tokens else row.pad_token for row in self.rows]

    def retire(self, row: Row) -> None:
        if (archive := self._speculation.archive) is not None and row.new_tokens:
            archive.add(row.tokens, row.new_tokens, row.cache_salt)
        self.observer.on_retire(row)

    def _is_ready(self, at: int) -> bool:
        reached = [row for row in self.rows if row.new_tokens > at]
        if not reached or any(row.new_tokens <= at and not row.finished for row in self.rows):
            return False
        needs_audits = self.observer.needs_audits or self.sampling.logprobs
        return not needs_audits or all(row.trace[at].audited for row in reached)


class RequestOutput(NamedTuple):
    request: Request
    columns: Sequence[list[int]] = ()
    #: Whether the request has left the engine.
    is_last: bool = False
    error: BaseException | None = None


def _minus(first: tuple[int, int], second: tuple[int, int]) -> tuple[int, int]:
    return first[0] - second[0], first[1] - second[1]
