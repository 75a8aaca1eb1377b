"""Times passes on this machine, for a profile."""

import itertools
import statistics
import time
from collections.abc import Iterable

import torch

from hf_ahsd.data.pair import Pair
from hf_ahsd.integration.abilities import adapter_obstacle, unwrap
from hf_ahsd.models.adapter import ForwardRequest
from hf_ahsd.models.costs import Costs, PassCost
from hf_ahsd.models.draft import DraftForward, draft_precision
from hf_ahsd.models.estimate import estimate_cost, estimate_draft_cost
from hf_ahsd.models.forwards import best_forward
from hf_ahsd.models.lanes import Forward, LaneAdapter
from hf_ahsd.models.traits import hears_encoder, read_traits
from hf_ahsd.tree import DraftTree

_SIZES = (1, 4, 8, 16, 32, 64)
_SHORT_TEXT, _LONG_TEXT = 16, 768
_REPEATS = 7


def measure_costs(pair: Pair) -> Costs:
    """Timed in lanes. A model that needs another adapter gets the estimate."""
    model = unwrap(pair.model)
    source, precision = unwrap(pair.second_model) or model, "copy" if pair.draft else "stock"
    if pair.second_model:
        precision = draft_precision(source, "auto", True)
    if any(hears_encoder(each) or adapter_obstacle(each, "lanes") for each in (model, source)):
        return Costs(estimate_cost(model), estimate_draft_cost(source, precision))
    target, draft = read_traits(model), read_traits(source)
    forwards: list[Forward] = [best_forward(model)]
    forwards += [DraftForward(source, precision, target.vocabulary)] if pair.draft else []
    long = min(_LONG_TEXT, target.context - 2, draft.context - 2)
    curves = _measure(forwards, long, target.vocabulary)
    return Costs(curves[0], curves[-1])


@torch.no_grad()
def time_passes(
    adapters: Iterable[LaneAdapter], cases: Iterable[tuple[int, int]], vocabulary: int, rounds: int
) -> dict[tuple[LaneAdapter, int, int], list[float]]:
    """Milliseconds in each round, by adapter and case. A case is a text's length and a pass's size.

    Each adapter needs a slot for each length. The first round reads the texts too.
    """
    times: dict[tuple[LaneAdapter, int, int], list[float]] = {}
    # Every case takes a turn in every round, so that noise spreads evenly.
    for _, adapter, (length, size) in itertools.product(range(rounds), adapters, cases):
        text = [token % vocabulary for token in range(length)]
        tree = DraftTree()
        # Siblings, as far as the vocabulary goes, so that the pass fits any context.
        nodes = [tree.add(at // vocabulary, at % vocabulary) for at in range(size)]
        start = time.perf_counter()
        [logits] = adapter.forward([ForwardRequest(length, text, tree, nodes)])
        logits[0, 0].item()  # waits for the device
        times.setdefault((adapter, length, size), []).append(1e3 * (time.perf_counter() - start))
        adapter.commit_accepted([(length, text)])
    return times


def _measure(forwards: list[Forward], long: int, vocabulary: int) -> list[PassCost]:
    cases = [(_SHORT_TEXT, size) for size in _SIZES] + [(long, 1)]
    adapters = [LaneAdapter(forward, slots=2) for forward in forwards]
    times = time_passes(adapters, cases, vocabulary, _REPEATS + 1)  # the first warms up

    curves = []
    for adapter in adapters:
        *by_size, on_long_text = (statistics.median(times[(adapter, *case)][1:]) for case in cases)
        attention = max(on_long_text - by_size[0], 0) / max(long - _SHORT_TEXT, 1)
        curves.append(PassCost(_SIZES, tuple(by_size), attention).rising())
    return curves
