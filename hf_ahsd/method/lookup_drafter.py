"""Drafting with no draft model, from n-gram matches in the context."""

import dataclasses
from collections.abc import Callable, Sequence

from hf_ahsd.config import AHSDConfig
from hf_ahsd.method.pacing import Pace
from hf_ahsd.method.proposal import Proposal, Reading, cached_tokens
from hf_ahsd.method.row import Row
from hf_ahsd.models.costs import Costs, PassCost

_FREE = PassCost((1, 2), (0.0, 0.0))
_TYPICAL_ACCEPTANCE = 0.3  # over all positions, most of which have no match


class LookupDrafter:
    """Its guesses have no confidence, so they are only ever kept by the exact rule."""

    passes = 0

    def __init__(self, costs: Costs, config: AHSDConfig) -> None:
        self._costs = dataclasses.replace(costs, draft=_FREE)
        self._config = config

    def propose(self, proposals: Sequence[Proposal], on_bypass: Callable[[], None]) -> Pace:
        costs = self._costs.over(cached_tokens(proposals))
        pace = Pace.best(costs, len(proposals), _TYPICAL_ACCEPTANCE)
        if self._config.lookup:
            floor = pace.price() if self._config.adaptive_blocks else 0.0
            for proposal in proposals:
                _fill(proposal, floor)
        return pace

    def release(self, row: Row) -> None:
        """Nothing is kept here: the index belongs to the row."""


def _fill(proposal: Proposal, floor: float) -> None:
    row, path, reach = proposal.row, proposal.stem, 1.0
    for token, chance in row.lookup.guess(proposal.text, path, proposal.max_depth):
        proposal.readings[path] = Reading([(token, chance)])
        path += (token,)
        reach *= row.controller.calibration.chance(chance)
        if reach < floor:
            return
        proposal.pending[path] = reach
        if token in row.end_tokens:
            return
