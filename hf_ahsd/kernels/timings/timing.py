"""Times matrix products on made-up weights: each kind on this CPU, and an accelerator's speeds."""

import functools
import itertools
import re
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hf_ahsd.kernels.binding import Weights
from hf_ahsd.kernels.formats import format_named
from hf_ahsd.kernels.library import load_core
from hf_ahsd.kernels.products import linear, quantize_weight
from hf_ahsd.kernels.timings.curves import PassCost
from hf_ahsd.kernels.timings.machine import cpu_name, measured
from hf_ahsd.support.workload import Size

Linear = Callable[[Tensor], Tensor]
Build = Callable[[Tensor], Linear]

WIDTHS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 32, 128)
_SHAPES: dict[Size, tuple[int, int]] = {
    "small": (1536, 768),
    "large": (4096, 2048),
    "huge": (16384, 2048),
}
_DISTINCT_ROWS = 512
_WEIGHTS = 24_000_000  # for each timing, which then takes a millisecond or more
_COMPUTE_BOUND = 32  # from this width on it does not matter where the weights come from
_EVICTION_BYTES = 2**27  # a pass finds its weights in memory, so the caches are swept first
_BEYOND_ALL_CACHES = 2**29  # bytes
_ROUNDS = 5  # one to warm up, and four chances of a quiet moment
_ENOUGH_MS = 150  # for all rounds of one width; several times what a first round's page faults take
_HOPELESS_MS = 2000  # a billion weights at one token; torch has fallen back on reference code
_SMALL_OPS = 200
_PEAK_MILLIONS = 2000  # products for each thread, which take about 20 ms
_WIDTH = 4096
_STREAMED_BYTES = 2**27  # more than any device's cache holds
_MANY_TOKENS = 1024  # enough for arithmetic, not memory, to set the time
_LAUNCHES = 200


def kernel_cost(name: str, size: Size, dtype: torch.dtype, build: Build) -> PassCost:
    """Milliseconds for a billion weights. `build` turns a weight of `dtype` into its product."""
    times = measured(f"{name}-{size}", len(WIDTHS), lambda: _time_kernel(size, dtype, build))
    return PassCost(WIDTHS, tuple(times))


def stock_cost(size: Size, dtype: torch.dtype) -> PassCost:
    """What torch's own product costs."""
    name = str(dtype).removeprefix("torch.")
    return kernel_cost(name, size, dtype, lambda w: functools.partial(functional.linear, weight=w))


def quantized_cost(name: str, size: Size) -> PassCost:
    def build(weight: Tensor) -> Linear:
        stored = quantize_weight(weight, format := format_named(name))
        weights = Weights(stored, len(weight), weight.shape[1], format=format)
        return functools.partial(linear, weights=weights)

    return kernel_cost(name, size, torch.bfloat16, build)


def dispatch_cost() -> float:
    """Milliseconds for one torch operation on a small tensor."""

    def measure() -> list[float]:
        ones = torch.ones(1, 512, dtype=torch.float32, device="cpu")
        runs = (milliseconds(lambda: [ones * ones for _ in range(_SMALL_OPS)]) for _ in range(20))
        return [min(runs) / _SMALL_OPS]

    return measured("dispatch", 1, measure)[0]


def memory_bandwidth() -> float:
    """The bytes a second that the CPU's threads read, from more memory than its caches hold."""
    values = torch.ones(_BEYOND_ALL_CACHES // 4, dtype=torch.float32, device="cpu")
    return 1e3 * values.nbytes / min(milliseconds(values.sum) for _ in range(_ROUNDS))


def peak_products(millions: int = _PEAK_MILLIONS) -> float | None:
    """The int8 products a second that the CPU's threads do on registers alone, given a core."""
    if (core := load_core()) is None:
        return None
    sums = torch.empty(torch.get_num_threads(), dtype=torch.int32, device="cpu")
    run = functools.partial(core.call, "multiply_in_registers", millions, sums)
    return 1e9 * millions * len(sums) / min(milliseconds(run) for _ in range(_ROUNDS))


def made_up(rows: int, columns: int) -> Tensor:
    """Spread over -1 to 1, without touching torch's random stream."""
    down, across = (torch.arange(n, dtype=torch.float32, device="cpu") for n in (rows, columns))
    return (down[:, None] * 1.7 + across * 0.9).sin_()


def _time_kernel(size: Size, dtype: torch.dtype, build: Build) -> list[float]:
    rows, columns = _SHAPES[size]
    weight = made_up(_DISTINCT_ROWS, columns).to(dtype).repeat(rows // _DISTINCT_ROWS, 1)
    inputs = made_up(WIDTHS[-1], weight.shape[1]).to(dtype)
    products = [build(weight)]

    def time_products(width: int, count: int) -> float:
        spent = milliseconds(lambda: [each(inputs[:width]) for each in products[:count]])
        return spent * 1e9 / (count * weight.numel())

    if (narrowest := min(time_products(1, 1) for _ in range(_ROUNDS))) > _HOPELESS_MS:
        return [narrowest * width for width in WIDTHS]
    products += [build(weight.clone()) for _ in range(round(_WEIGHTS / weight.numel()) - 1)]
    sweep = torch.ones(_EVICTION_BYTES // 4, dtype=torch.float32, device="cpu")
    times: dict[int, list[float]] = {width: [] for width in WIDTHS}
    # The fastest round counts: the first sets kernels up, and other work only ever adds time.
    for _, width in itertools.product(range(_ROUNDS), WIDTHS):
        count = len(products) if width <= _COMPUTE_BOUND else -(-len(products) // 3)
        if sum(times[width]) * count * weight.numel() / 1e9 > _ENOUGH_MS:
            continue
        if width < _COMPUTE_BOUND:
            sweep.sum()
        times[width].append(time_products(width, count))
    return [min(each) for each in times.values()]


def milliseconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return max(1e3 * (time.perf_counter() - start), 1e-6)


class Speeds(NamedTuple):
    bytes: float
    #: Weights times tokens.
    products: float
    #: Small operations that Python can start.
    launches: float
    #: Bytes that reach it from the host's memory.
    uploads: float


def accelerator_speeds(device: torch.device, dtype: torch.dtype) -> Speeds:
    name = re.sub(r"\W+", "-", f"{device_name(device)} {dtype}")
    return Speeds(*measured(name, 4, lambda: _measure(device, dtype), on_cpu=False))


def device_name(device: torch.device) -> str:
    if device.type == "cpu":
        return cpu_name()
    named = getattr(torch.get_device_module(device), "get_device_name", None)
    return str(named(device)) if named else device.type


def _measure(device: torch.device, dtype: torch.dtype) -> list[float]:
    rows = _STREAMED_BYTES // (_WIDTH * dtype.itemsize)
    # Not random, which would move torch's stream, nor zeros, on which chips run faster.
    weight = torch.linspace(-1, 1, _WIDTH, device=device).to(dtype).repeat(rows, 1)
    square, token = weight[:_WIDTH], weight[:1]

    def per_millisecond(amount: int, repeats: int, run: Callable[[], Tensor]) -> float:
        def all_and_wait() -> None:
            for _ in range(repeats):
                result = run()
            result[0, 0].item()

        return amount * repeats / min(milliseconds(all_and_wait) for _ in range(_ROUNDS))

    many, on_host = weight[:_MANY_TOKENS], square.cpu()
    return [
        per_millisecond(weight.nbytes, 16, lambda: functional.linear(token, weight)),
        per_millisecond(square.numel() * len(many), 8, lambda: functional.linear(many, square)),
        per_millisecond(1, _LAUNCHES, lambda: token * token),
        per_millisecond(on_host.nbytes, 1, lambda: on_host.to(device, copy=True)),
    ]
