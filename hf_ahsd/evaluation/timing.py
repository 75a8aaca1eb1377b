"""Times passes on this machine, for a profile."""

import itertools
import statistics
import time
from collections.abc import Iterable

import torch

from hf_ahsd.data.pair import Pair
from hf_ahsd.models.costs import Costs, PassCost
from hf_ahsd.models.draft import DraftForward, draft_precision
from hf_ahsd.models.runner import Feed, Forward, Runner
from hf_ahsd.models.stock import StockForward
from hf_ahsd.models.traits import read_traits

_SIZES = (1, 4, 8, 16, 32, 64)
_SHORT_TEXT, _LONG_TEXT = 16, 768
_REPEATS = 7


def measure_costs(pair: Pair) -> Costs:
    target, draft = read_traits(pair.model), read_traits(pair.draft)
    precision = draft_precision(pair.draft, "auto", worth_quantizing=True)
    forwards = (StockForward(pair.model), DraftForward(pair.draft, precision, target.vocabulary))
    long = min(_LONG_TEXT, target.context - 2, draft.context - 2)
    return Costs(*_measure(forwards, long, target.vocabulary))


@torch.no_grad()
def time_passes(
    runners: Iterable[Runner], cases: Iterable[tuple[int, int]], vocabulary: int, rounds: int
) -> dict[tuple[Runner, int, int], list[float]]:
    """Milliseconds in each round, by runner and case. A case is a text's length and a pass's size.

    Each runner needs a slot for each length. The first round reads the texts too.
    """
    times: dict[tuple[Runner, int, int], list[float]] = {}
    # Every case takes a turn in every round, so that noise spreads evenly.
    for _, runner, (length, size) in itertools.product(range(rounds), runners, cases):
        text = [token % vocabulary for token in range(length)]
        tree = [(at % vocabulary,) * (1 + at // vocabulary) for at in range(size)]
        start = time.perf_counter()
        runner.read([Feed(length, text, tree)])[0][0, 0].item()  # waits for the device
        times.setdefault((runner, length, size), []).append(1e3 * (time.perf_counter() - start))
        runner.cache.settle([(length, text)])
    return times


def _measure(forwards: tuple[Forward, ...], long: int, vocabulary: int) -> list[PassCost]:
    cases = [(_SHORT_TEXT, size) for size in _SIZES] + [(long, 1)]
    runners = [Runner(forward, slots=2) for forward in forwards]
    times = time_passes(runners, cases, vocabulary, _REPEATS + 1)  # the first warms up

    curves = []
    for runner in runners:
        *by_size, on_long_text = (statistics.median(times[(runner, *case)][1:]) for case in cases)
        attention = max(on_long_text - by_size[0], 0) / max(long - _SHORT_TEXT, 1)
        # Noise can make a wider pass look cheaper, and the planner would believe it.
        rising = itertools.accumulate(by_size, lambda narrower, this: max(this, 1.005 * narrower))
        curves.append(PassCost(_SIZES, tuple(rising), attention))
    return curves
