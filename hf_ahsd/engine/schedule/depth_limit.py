"""How far each row may guess in a round."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from hf_ahsd.engine.sequence.row import Row

_LONGEST_LEAD = 4  # tokens; in lockstep each of them is read again in every pass
_WORTHWHILE_CHANCE = 0.15  # that every row of a lockstep group keeps its guess at some depth
_TOKENS_BETWEEN_TRIES = (
    8  # a lockstep group that stopped guessing tries again, as the text may be easier
)


@dataclass(frozen=True)
class DepthLimit:
    max_block: int
    #: How many positions the target has.
    context: int
    #: Whether a model reads the prompts in a pass of its own, which brings the first token.
    prefills: bool = False
    #: If the rows share one length in a cache: the width of their padded prompts.
    lockstep_width: int | None = None
    #: Lengths of the text at which the target has to read each token on its own.
    stepwise: range = range(sys.maxsize, sys.maxsize)
    #: New tokens that a row had before these runners took it over, as a part of its prompt.
    written_before: int = 0

    def depths(self, rows: Sequence[Row]) -> dict[Row, int]:
        """The deepest node for each row. A row that is too far ahead in lockstep sits out."""
        rows = [row for row in rows if row.needs_pass]
        if self.lockstep_width is not None:
            last = min(map(self.columns, rows))
            rows = [row for row in rows if self.columns(row) <= last + _LONGEST_LEAD]
        reach = _reach_together(rows) if are_in_lockstep(rows) else self.max_block
        return {row: min(self._depth(row), reach) for row in rows}

    def columns(self, row: Row) -> int:
        """The length of the row's text in the cache."""
        if self.lockstep_width is None:
            return len(row.tokens)
        return self.lockstep_width + row.new_tokens - self.written_before + row.padding

    def is_prefill(self, row: Row) -> bool:
        """Whether the row's next pass is the model's own, which takes no guesses."""
        return self.prefills and row.new_tokens == self.written_before

    def _depth(self, row: Row) -> int:
        if row.finished or self.is_prefill(row):
            return 0
        depth = min(self.max_block, row.remaining - 1)  # the target adds one token of its own
        columns = self.columns(row)
        if columns <= self.context:
            depth = min(depth, self.context - columns)
        if len(row.tokens) < self.stepwise.stop:
            depth = min(depth, max(self.stepwise.start - 1 - columns, 0))
        return depth


def are_in_lockstep(rows: Sequence[Row]) -> bool:
    return bool(rows) and rows[0].lockstep is not None and len(rows[0].lockstep.rows) > 1


def _reach_together(rows: Sequence[Row]) -> int:
    """A lockstep group advances only as far as its least lucky row."""
    writing = [row for row in rows if not row.finished]
    chance = math.prod(row.record.acceptance for row in writing)
    reach = math.log(_WORTHWHILE_CHANCE) / math.log(min(max(chance, 1e-9), 0.99))
    is_trying = writing[0].record.verdicts < _TOKENS_BETWEEN_TRIES
    return max(int(reach), is_trying or writing[0].new_tokens % _TOKENS_BETWEEN_TRIES == 0)
