"""How much memory the keys and values of some rows take."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Kept(NamedTuple):
    """What some layers keep of a text."""

    bytes_per_token: int
    #: None unless they have a window.
    most_tokens: int | None = None
    #: Whether all rows take as much as the longest.
    is_padded: bool = False


class Demand(NamedTuple):
    """A row's claim on the cache."""

    tokens: int
    keeps_all_states: bool = False


@dataclass(frozen=True)
class Footprint:
    """Of a target and its draft."""

    layers: Sequence[Kept]
    #: Cells that a round may fill beyond a row's text.
    lookahead: int
    #: Up to this length, layers with a window keep the whole text.
    keeps_all_up_to: int = 0
    #: For recurrent layers, however long the text is.
    bytes_per_row: int = 0

    def bytes(self, demands: Iterable[Demand]) -> int:
        demands = list(demands)
        total = len(demands) * self.bytes_per_row
        for layer in self.layers:
            cells = [self._cells(layer, demand) for demand in demands]
            used = len(cells) * max(cells, default=0) if layer.is_padded else sum(cells)
            total += used * layer.bytes_per_token
        return total

    def _cells(self, layer: Kept, demand: Demand) -> int:
        if layer.most_tokens is None or demand.keeps_all_states:
            return demand.tokens + self.lookahead
        return min(demand.tokens, layer.most_tokens + self.keeps_all_up_to) + self.lookahead
