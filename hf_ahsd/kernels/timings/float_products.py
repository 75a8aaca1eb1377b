"""Chooses between torch's product and ours for float weights, by timings taken on this CPU.

torch's is slow for a few tokens, and most CPUs emulate its 16-bit arithmetic. It wins where it has
a matrix unit to itself, as with AMX. Ours neither changes nor copies the model.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from hf_ahsd.kernels.binding import Weights, is_readable
from hf_ahsd.kernels.library import load_core
from hf_ahsd.kernels.products import linear
from hf_ahsd.kernels.structs import FLOATS
from hf_ahsd.kernels.timings.curves import PassCost
from hf_ahsd.kernels.timings.timing import WIDTHS, kernel_cost, stock_cost
from hf_ahsd.support.workload import Size, Workload

_WORTHWHILE_GAIN = 1.15  # more than one step of the timings' rounding
_FEWEST_WEIGHTS = 2**17  # in a matrix; below that, calling ours takes longer than torch's product


class FloatProducts:
    def __init__(self, size: Size, dtype: torch.dtype) -> None:
        self.torchs = stock_cost(size, dtype)
        self.ours: PassCost | None = None
        if load_core() or dtype != torch.float32:  # else they are the same
            with contextlib.suppress(RuntimeError):  # torch's product then serves
                self.ours = own_cost(size, dtype)
        self._wins = [
            self.ours is not None and _WORTHWHILE_GAIN * self.ours(n) < self.torchs(n)
            for n in range(WIDTHS[-1] + 1)
        ]

    def wins(self, tokens: int) -> bool:
        return self._wins[min(tokens, WIDTHS[-1])]

    def cost(self) -> PassCost:
        curves = [self.ours if self.ours and self.wins(n) else self.torchs for n in WIDTHS]
        return PassCost(WIDTHS, tuple(curve(n) for curve, n in zip(curves, WIDTHS, strict=True)))

    def linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        # The head, or one expert, may see fewer tokens than the pass has.
        if _is_plain(inputs, weight, bias) and self.wins(inputs.numel() // weight.shape[1]):
            with contextlib.suppress(RuntimeError):
                return _own_linear(inputs, weight, bias)
        return functional.linear(inputs, weight, bias)

    def applied(self, tokens: int) -> contextlib.AbstractContextManager[Any]:
        """A context for one pass over this many tokens. It affects only the calling thread."""
        return _LinearMode(self.linear) if self.wins(tokens) else contextlib.nullcontext()


def takes_our_products(model: PreTrainedModel) -> bool:
    is_plain_python = "forward" not in vars(model)  # neither compiled nor offloaded
    return is_plain_python and model.device.type == "cpu" and model.dtype in FLOATS


def float_products(model: PreTrainedModel) -> FloatProducts | None:
    """The products for a model's own forward, if it has float matrices that are worth it."""
    if not takes_our_products(model):
        return None
    workload = Workload.of(model)
    floats = (each.weights // each.number for each in workload.matrices if each.storage == "float")
    is_worthwhile = max(floats, default=0) >= _FEWEST_WEIGHTS
    return FloatProducts(workload.size, model.dtype) if is_worthwhile else None


def faster_products(
    model: PreTrainedModel,
) -> Callable[[int], contextlib.AbstractContextManager[Any]]:
    """Gives the context for one of the model's passes, from the number of tokens in it."""
    return products.applied if (products := float_products(model)) else contextlib.nullcontext


def own_cost(size: Size, dtype: torch.dtype) -> PassCost:
    name = f"{str(dtype).removeprefix('torch.')}-own"
    return kernel_cost(name, size, dtype, lambda w: functools.partial(_own_linear, weight=w))


class _LinearMode(TorchFunctionMode):
    def __init__(self, product: Callable[..., Tensor]) -> None:
        super().__init__()
        self._product = product

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is functional.linear and not kwargs:
            return self._product(*args)
        return function(*args, **(kwargs or {}))


def _own_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return linear(inputs, Weights(weight, len(weight), weight.shape[1], bias))


def _is_plain(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Anything else is torch's to compute, or to refuse."""
    return (
        is_readable(weight, FLOATS)  # a quantized weight has its own product
        and type(inputs) is Tensor
        and (inputs.dtype, inputs.device) == (weight.dtype, weight.device)
        and inputs.shape[-1:] == weight.shape[1:]
        and (bias is None or bias.shape == weight.shape[:1])
        and inputs.numel() > 0
        and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
    )
