"""Chooses each row's block size, and which rows share a target pass."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from hf_ahsd.kernels.timings.curves import PassCost


class TokenDemand(NamedTuple):
    """A row's claim on a pass."""

    #: Tokens that the target has to read.
    required: int
    #: The chance that each optional token is kept, highest first.
    acceptance_probs: Sequence[float] = ()


class Bucket(NamedTuple):
    #: Indices of the demands.
    rows: list[int]
    #: Tokens per row. A row with fewer is padded, and one with more drops its least likely.
    width: int


def plan_buckets(
    demands: Sequence[TokenDemand], cost: PassCost, rate: float, split: bool = True
) -> list[Bucket]:
    """The buckets that gain the most expected tokens, when a millisecond is worth `rate` tokens.

    Rows are ordered by their own best block size, and that order is cut by dynamic programming.
    """
    gains = [list(itertools.accumulate(demand.acceptance_probs, initial=0.0)) for demand in demands]
    by_size: dict[int, list[int]] = {}
    for row, demand in enumerate(demands):
        # The size that the row would pick if the whole batch were like it.
        surplus = [
            gain - rate * cost(len(demands) * size) / len(demands)
            for size, gain in enumerate(gains[row], demand.required)
        ]
        by_size.setdefault(demand.required + surplus.index(max(surplus)), []).append(row)
    sizes = sorted(by_size)

    def gain_at(row: int, width: int) -> float:
        spare = width - demands[row].required
        return gains[row][min(spare, len(gains[row]) - 1)] if spare >= 0 else -math.inf

    # best[end] is the value of the best plan for the first `end` sizes, and that plan.
    best: list[tuple[float, list[Bucket]]] = [(0.0, [])]
    for end in range(1, len(sizes) + 1):
        rows: list[int] = []
        gain_by_width = dict.fromkeys(sizes[:end], 0.0)
        options = []
        for start in reversed(range(end)):
            joining = by_size[sizes[start]]
            rows = joining + rows
            totals = (
                (width, gain + sum(gain_at(row, width) for row in joining))
                for width, gain in gain_by_width.items()
            )
            gain_by_width = {width: gain for width, gain in totals if gain > -math.inf}
            if split or start == 0:
                value, width = max(
                    (gain - rate * cost(len(rows) * width), width)
                    for width, gain in gain_by_width.items()
                )
                options.append((best[start][0] + value, start, Bucket(rows, width)))
        value, start, bucket = max(options, key=lambda option: option[0])
        best.append((value, [*best[start][1], bucket]))
    return best[-1][1]
