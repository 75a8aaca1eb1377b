"""Paired 95% intervals."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import stats

from hf_ahsd.evaluation.results.verdict import Z_95

_RESAMPLES = 2000
_DRAWS_AT_ONCE = 2**18


def paired_interval(of_sums: Callable[..., Any], columns: Sequence[Any]) -> tuple[float, float]:
    """The bootstrap interval of a function of the columns' sums. A row is one sample."""
    if (rows := len(columns[0])) == 1:
        value = float(of_sums(*(column[0] for column in columns)))
        return value, value
    low, high = stats.bootstrap(
        columns,
        lambda *drawn, axis: of_sums(*(column.sum(axis) for column in drawn)),
        paired=True,
        n_resamples=_RESAMPLES,
        batch=max(_DRAWS_AT_ONCE // rows, 1),
        method="percentile",
        rng=0,
    ).confidence_interval
    return float(low), float(high)


def interval_of_rare_changes(changes: np.ndarray, size: float) -> tuple[float, float]:
    """A bootstrap draws only the changes that it has seen, and so takes none seen for none at all.

    This adds about two imagined changes of `size` in each direction, as Wilson's interval does.
    """
    count = len(changes) + Z_95**2
    mean = changes.sum() / count
    variance = (np.square(changes).sum() + (Z_95 * size) ** 2) / count - mean**2
    margin = Z_95 * math.sqrt(max(variance, 0) / count)
    return float(mean - margin), float(mean + margin)
