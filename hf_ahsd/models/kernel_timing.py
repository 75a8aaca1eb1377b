"""Times a kind of matrix product on this CPU, on made-up weights."""

import functools
import itertools
import time
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from hf_ahsd.kernels.products import linear
from hf_ahsd.models.costs import PassCost
from hf_ahsd.models.int8_layers import Int8Weight
from hf_ahsd.models.machine import measured

Linear = Callable[[Tensor], Tensor]
#: The fixed cost of a call weighs more on a small matrix, so there is a curve for each size. A
#: "huge" one hides that cost, as a whole pass in the core does.
Size = Literal["small", "large", "huge"]

WIDTHS = (1, 2, 4, 6, 8, 12, 16, 32, 128)
_SHAPES: dict[Size, tuple[int, int]] = {
    "small": (1536, 768),
    "large": (4096, 2048),
    "huge": (16384, 2048),
}
_DISTINCT_ROWS = 512
_LARGE_FROM = 3_000_000  # weights; halfway between the two shapes on a log scale
_WEIGHTS = 24_000_000  # for each timing, which then takes a millisecond or more
_COMPUTE_BOUND = 32  # from this width on it does not matter where the weights come from
_EVICTION_BYTES = 2**27  # a pass finds its weights in memory, so the caches are swept first
_ROUNDS = 5  # one to warm up, and four chances of a quiet moment
_LONG_MS = 30  # such a timing evens out its own noise, and is taken once
_HOPELESS_MS = 2000  # a billion weights at one token; torch has fallen back on reference code
_SMALL_OPS = 200


def size_of(weights_per_matrix: float) -> Size:
    return "large" if weights_per_matrix >= _LARGE_FROM else "small"


def kernel_cost(
    name: str, size: Size, dtype: torch.dtype, build: Callable[[Tensor], Linear]
) -> PassCost:
    """Milliseconds for a billion weights. `build` turns a weight of `dtype` into its product."""
    times = measured(f"{name}-{size}", len(WIDTHS), lambda: _time_kernel(size, dtype, build))
    return PassCost(WIDTHS, tuple(times))


def stock_cost(size: Size, dtype: torch.dtype) -> PassCost:
    """What torch's own product costs."""
    name = str(dtype).removeprefix("torch.")
    return kernel_cost(name, size, dtype, lambda w: functools.partial(functional.linear, weight=w))


def int8_cost(size: Size) -> PassCost:
    def build(weight: Tensor) -> Linear:
        return functools.partial(linear, weights=Int8Weight(weight).weights())

    return kernel_cost("int8", size, torch.bfloat16, build)


def dispatch_cost() -> float:
    """Milliseconds for one torch operation on a small tensor."""

    def measure() -> list[float]:
        values = torch.ones(1, 512, dtype=torch.float32, device="cpu")
        runs = (
            _milliseconds(lambda: [values * values for _ in range(_SMALL_OPS)]) for _ in range(20)
        )
        return [min(runs) / _SMALL_OPS]

    return measured("dispatch", 1, measure)[0]


def made_up(rows: int, columns: int) -> Tensor:
    """Spread over -1 to 1, without touching torch's random stream."""
    down, across = (torch.arange(n, dtype=torch.float32, device="cpu") for n in (rows, columns))
    return (down[:, None] * 1.7 + across * 0.9).sin_()


def _time_kernel(size: Size, dtype: torch.dtype, build: Callable[[Tensor], Linear]) -> list[float]:
    rows, columns = _SHAPES[size]
    weight = made_up(_DISTINCT_ROWS, columns).to(dtype).repeat(rows // _DISTINCT_ROWS, 1)
    inputs = made_up(WIDTHS[-1], weight.shape[1]).to(dtype)
    products = [build(weight)]

    def time_products(width: int, count: int) -> float:
        spent = _milliseconds(lambda: [each(inputs[:width]) for each in products[:count]])
        return spent * 1e9 / (count * weight.numel())

    if (narrowest := min(time_products(1, 1) for _ in range(_ROUNDS))) > _HOPELESS_MS:
        return [narrowest * width for width in WIDTHS]
    products += [build(weight.clone()) for _ in range(round(_WEIGHTS / weight.numel()) - 1)]
    sweep = torch.ones(_EVICTION_BYTES // 4, dtype=torch.float32, device="cpu")
    times = dict.fromkeys(WIDTHS, float("inf"))
    # The fastest round counts: the first sets kernels up, and other work only ever adds time.
    for _, width in itertools.product(range(_ROUNDS), WIDTHS):
        count = len(products) if width <= _COMPUTE_BOUND else -(-len(products) // 3)
        if _LONG_MS < times[width] * count * weight.numel() / 1e9 < float("inf"):
            continue
        if width < _COMPUTE_BOUND:
            sweep.sum()
        times[width] = min(times[width], time_products(width, count))
    return list(times.values())


def _milliseconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return max(1e3 * (time.perf_counter() - start), 1e-6)
