"""The few shapes to which compiled passes are padded, and what a padded pass costs."""

from dataclasses import dataclass

from hf_ahsd.kernels.timings.curves import PassCost

_ROW_FACTOR = 8
_WIDTHS_OF_ONE_ROW, _WIDTHS_OF_A_BATCH = (4, 16, 64), (1, 4, 16)
_SHORTEST_SPAN, _SECOND_SPAN = 512, 2048  # from there on they double, to waste less memory
_UNCOMPILED_PASSES = 3  # what it adds to leave the graphs, in compiled passes


def padded_rows(rows: int, slots: int) -> int:
    padded = 1
    while padded < rows:
        padded *= _ROW_FACTOR
    return min(padded, max(slots, rows))


def widths_for(rows: int) -> tuple[int, ...]:
    """Anything wider is a prompt, which is read uncompiled."""
    return _WIDTHS_OF_ONE_ROW if rows == 1 else _WIDTHS_OF_A_BATCH


def padded_span(cells: int) -> int:
    if cells <= _SHORTEST_SPAN:
        return _SHORTEST_SPAN
    return max(1 << (cells - 1).bit_length(), _SECOND_SPAN)


@dataclass(frozen=True)
class PaddedCost(PassCost):
    """The curve of a compiled pass. In a round, it is flat from each width to the next."""

    slots: int = 1

    @classmethod
    def of(cls, cost: PassCost, slots: int) -> "PaddedCost":
        return cls(
            cost.tokens, cost.milliseconds, cost.per_cached_token, cost.per_query_and_key, slots
        )

    def in_round(self, rows: int, longest: int) -> PassCost:
        padded, span = padded_rows(rows, self.slots), padded_span(longest)
        cost, points, first = self.over(padded * span, span), {}, 1
        for width in widths_for(padded):
            points[first] = points[rows * width] = cost(padded * width)
            first = rows * width + 1
        for tokens in (first, max(2 * first, self.tokens[-1])):
            points[tokens] = cost(max(tokens, padded * width)) + _UNCOMPILED_PASSES * cost(1)
        return PassCost(tuple(points), tuple(points.values()))
