"""Times passes on this machine, for a profile."""

import itertools
import statistics
import time
from collections.abc import Iterable

import torch

from hf_ahsd.config import AHSDConfig
from hf_ahsd.executor.abilities import unsupported_runner
from hf_ahsd.executor.costs import PassMethod, estimate_cost
from hf_ahsd.executor.forward.selection import best_forward, core_forward
from hf_ahsd.executor.model.info import model_info
from hf_ahsd.executor.runners.base import ForwardRequest
from hf_ahsd.executor.runners.slots import Forward, SlotRunner
from hf_ahsd.executor.tree import DraftTree
from hf_ahsd.io.loading.pair import Pair
from hf_ahsd.kernels.timings.curves import Costs, PassCost
from hf_ahsd.support.model_kinds import has_cross_attention, unwrap

_SIZES = (1, 4, 8, 16, 32, 64)
_SHORT_TEXT, _LONG_TEXT = 16, 768
_REPEATS = 7


def measure_costs(pair: Pair) -> Costs:
    """Timed in KV slots. A model that needs another runner gets the estimate."""
    model = unwrap(pair.model)
    own = PassMethod("core" if core_forward(model) else "stock")
    source, config, info = pair.source, AHSDConfig(), model_info(model)
    estimate, drafts_estimate = estimate_cost(model, own), source.cost(model, config)
    draft = source.forward(model, config)
    if (
        has_cross_attention(model)
        or unsupported_runner(model, "slots")
        or (drafts_estimate and not draft)
    ):
        return Costs(estimate, drafts_estimate or estimate)
    drafts_info = model_info(source.module or model)
    long = min(_LONG_TEXT, info.context - 2, drafts_info.context - 2)
    forwards = [best_forward(model), *filter(None, [draft])]
    curves = _measure(forwards, long, min(info.vocabulary, drafts_info.vocabulary))
    return Costs(curves[0], curves[-1])


@torch.no_grad()
def time_passes(
    runners: Iterable[SlotRunner], cases: Iterable[tuple[int, int]], vocabulary: int, rounds: int
) -> dict[tuple[SlotRunner, int, int], list[float]]:
    """Milliseconds in each round, by runner and case. A case is a text's length and a pass's size.

    Each runner needs a slot for each length. The first round reads the texts too.
    """
    times: dict[tuple[SlotRunner, int, int], list[float]] = {}
    # Every case takes a turn in every round, so that noise spreads evenly.
    for _, runner, (length, size) in itertools.product(range(rounds), runners, cases):
        text = [token % vocabulary for token in range(length)]
        tree = DraftTree()
        # Siblings, as far as the vocabulary goes, so that the pass fits any context.
        nodes = [tree.add(at // vocabulary, at % vocabulary) for at in range(size - 1)]
        start = time.perf_counter()
        [logits] = runner.forward([ForwardRequest(length, text, tree, nodes)])
        logits[0, 0].item()  # waits for the device
        times.setdefault((runner, length, size), []).append(1e3 * (time.perf_counter() - start))
        runner.commit_accepted([(length, text)])
    return times


def _measure(forwards: list[Forward], long: int, vocabulary: int) -> list[PassCost]:
    cases = [(_SHORT_TEXT, size) for size in _SIZES] + [(long, 1), (long, _SIZES[-1])]
    runners = [SlotRunner(forward, slots=2) for forward in forwards]
    times = time_passes(runners, cases, vocabulary, _REPEATS + 1)  # the first warms up

    curves = []
    for runner in runners:
        *by_size, narrow, wide = (statistics.median(times[(runner, *case)][1:]) for case in cases)
        further_keys = max(long - _SHORT_TEXT, 1)
        streaming = max(narrow - by_size[0], 0) / further_keys
        arithmetic = max(wide - by_size[-1], 0) / further_keys / _SIZES[-1]
        curves.append(PassCost(_SIZES, tuple(by_size), streaming, arithmetic).rising())
    return curves
