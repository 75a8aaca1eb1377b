"""What an accelerator can do in a millisecond, measured once for each kind of device."""

import re
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hf_ahsd.models.machine import cpu_name, measured

_WIDTH = 4096
_STREAMED_BYTES = 2**27  # more than any device's cache holds
_MANY_TOKENS = 1024  # enough for arithmetic, not memory, to set the time
_LAUNCHES = 200
_ROUNDS = 4  # the first warms up, and the fastest counts


class Speeds(NamedTuple):
    bytes: float
    #: Weights times tokens.
    products: float
    #: Small operations that Python can start.
    launches: float


def accelerator_speeds(device: torch.device, dtype: torch.dtype) -> Speeds:
    name = re.sub(r"\W+", "-", f"{device_name(device)} {dtype}")
    return Speeds(
        *measured(name, len(Speeds._fields), lambda: _measure(device, dtype), on_cpu=False)
    )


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
        times = []
        for _ in range(_ROUNDS):
            start = time.perf_counter()
            for _ in range(repeats):
                result = run()
            result[0, 0].item()  # waits for the device
            times.append(1e3 * (time.perf_counter() - start))
        return amount * repeats / min(times)

    many = weight[:_MANY_TOKENS]
    return [
        per_millisecond(weight.nbytes, 16, lambda: functional.linear(token, weight)),
        per_millisecond(square.numel() * len(many), 8, lambda: functional.linear(many, square)),
        per_millisecond(1, _LAUNCHES, lambda: token * token),
    ]
