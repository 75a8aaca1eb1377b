"""How far each row may guess in a round."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

from hf_ahsd.method.row import Row

_LONGEST_LEAD = 4  # tokens; in lockstep each of them is read again in every pass


@dataclass(frozen=True)
class Horizon:
    max_block: int
    #: How many positions the target has.
    context: int
    #: Whether a model reads the prompts in a pass of its own, which brings the first token.
    prefills: bool = False
    #: If the rows share one length in a cache: the width of their padded prompts.
    lockstep_width: int | None = None
    #: Lengths of the text at which the target has to read each token on its own.
    stepwise: range = range(sys.maxsize, sys.maxsize)

    def depths(self, rows: Sequence[Row]) -> dict[Row, int]:
        """The deepest node for each row. A row that is too far ahead in lockstep sits out."""
        if self.lockstep_width is not None:
            last = min(row.new_tokens for row in rows)
            rows = [row for row in rows if row.new_tokens <= last + _LONGEST_LEAD]
        return {row: self._depth(row) for row in rows}

    def columns(self, row: Row) -> int:
        """The length of the row's text in the cache."""
        if self.lockstep_width is None:
            return len(row.tokens)
        return self.lockstep_width + row.new_tokens

    def _depth(self, row: Row) -> int:
        if self.prefills and not row.new_tokens:
            return 0
        depth = min(self.max_block, row.remaining - 1)  # the target adds one token of its own
        columns = self.columns(row)
        if columns <= self.context:
            depth = min(depth, self.context - columns)
        if len(row.tokens) < self.stepwise.stop:
            depth = min(depth, max(self.stepwise.start - 1 - columns, 0))
        return depth
