"""Faster bf16 products over several tokens, on CPUs where fp32 arithmetic is the faster.

Without bf16 instructions, torch emulates them at a quarter or less of the speed of fp32, and some
CPUs that have them still read a prompt faster in fp32. Widening a tile of the weights at a time
gives the same fp32 sums at nearly full speed, and neither changes nor copies the model.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from hf_ahsd.models.costs import PassCost
from hf_ahsd.models.kernel_timing import WIDTHS, Size, kernel_cost
from hf_ahsd.models.workload import Workload, is_toy

_MANY_TOKENS = 16  # from here on BLAS repacks each tile, and larger tiles pay
_LANES = 8  # fp32 numbers in an AVX2 register
_MOST_PADDED_TOKENS = 32
_TILE_PER_THREAD = 2**17  # half a megabyte of fp32, which stays in the core's own cache
_WORTHWHILE_GAIN = 1.15  # more than one step of the timings' rounding

#: A weight and fp32 tokens [n, in], to fp32 [n, out].
_Product = Callable[[Tensor, Tensor], Tensor]


def can_widen(model: Any) -> bool:
    is_plain_python = "forward" not in vars(model)  # neither compiled nor offloaded
    return is_plain_python and model.device.type == "cpu" and model.dtype == torch.bfloat16


class Widening:
    """Knows, for each width of a pass, which product was the fastest on this CPU."""

    def __init__(self, size: Size) -> None:
        self._own = stock_cost(size, torch.bfloat16)
        self._widened: dict[_Product, PassCost] = {
            product: kernel_cost(
                f"bfloat16-{product.__name__}",
                size,
                torch.bfloat16,
                lambda weight, product=product: functools.partial(  # type: ignore[misc]
                    widened_linear, product, weight=weight
                ),
            )
            for product in (tokens_by_weights, weights_by_tokens)
        }

    def product(self, tokens: int) -> _Product | None:
        tokens = min(tokens, WIDTHS[-1])
        best = min(self._widened, key=lambda product: self._widened[product](tokens))
        return best if _WORTHWHILE_GAIN * self._widened[best](tokens) < self._own(tokens) else None

    def cost(self) -> PassCost:
        products = [self.product(width) for width in WIDTHS]
        curves = [self._own if each is None else self._widened[each] for each in products]
        return PassCost(WIDTHS, tuple(curve(n) for curve, n in zip(curves, WIDTHS, strict=True)))

    def applied(self, tokens: int) -> contextlib.AbstractContextManager[Any]:
        """A context for one pass over this many tokens. It affects only the calling thread."""
        if self.product(tokens) is None or torch.is_autocast_enabled("cpu"):
            return contextlib.nullcontext()
        return _WideningMode(functools.cache(self.product))


def widener(model: Any) -> Callable[[int], contextlib.AbstractContextManager[Any]]:
    """Gives the context for one of the model's passes, from the number of tokens in it."""
    if can_widen(model) and not is_toy(model):
        return Widening(Workload.of(model).size).applied
    return contextlib.nullcontext


def stock_cost(size: Size, dtype: torch.dtype) -> PassCost:
    """What torch's own product costs."""
    name = str(dtype).removeprefix("torch.")
    return kernel_cost(name, size, dtype, lambda w: functools.partial(functional.linear, weight=w))


class _WideningMode(TorchFunctionMode):
    def __init__(self, choose: Callable[[int], _Product | None]) -> None:
        super().__init__()
        self._choose = choose

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is functional.linear and not kwargs and _is_plain_bf16(*args[:2]):
            # The head, or one expert, may see fewer tokens than the pass has.
            if product := self._choose(args[0].numel() // args[1].shape[1]):
                return widened_linear(product, *args)
        return function(*args, **(kwargs or {}))


def _is_plain_bf16(inputs: Tensor, weight: Tensor) -> bool:
    return (
        type(weight) in (nn.Parameter, Tensor)  # a quantized weight has its own product
        and inputs.dtype == weight.dtype == torch.bfloat16
        and weight.is_cpu
        and weight.dim() == 2
        and inputs.numel() > 0
        and not torch.is_grad_enabled()
    )


def widened_linear(
    product: _Product, inputs: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    sums = product(weight, inputs.reshape(-1, weight.shape[1]).float())
    if bias is not None:
        sums += bias
    narrow = sums.to(inputs.dtype, memory_format=torch.contiguous_format)
    return narrow.view(*inputs.shape[:-1], -1)


def tokens_by_weights(weight: Tensor, tokens: Tensor) -> Tensor:
    """With AVX-512, BLAS multiplies a few tokens by a tile as it lies."""
    tiles = fp32_tiles(weight, 1 if len(tokens) < _MANY_TOKENS else 8)
    return torch.cat([functional.linear(tokens, tile) for tile in tiles], -1)


def weights_by_tokens(weight: Tensor, tokens: Tensor) -> Tensor:
    """In this order the kernels repack the tokens, and not the weights."""
    tiles, count = fp32_tiles(weight, 4), len(tokens)
    if count > _MOST_PADDED_TOKENS or not torch.backends.mkldnn.is_available():
        return torch.cat([functional.linear(tile, tokens) for tile in tiles]).T
    # A part-filled register takes a slow path: 14 tokens would cost more than 16.
    padded = functional.pad(tokens, (0, 0, 0, -count % _LANES))
    linear = torch.ops.mkldnn._linear_pointwise
    return torch.cat([linear(tile, padded, None, "none", [], "") for tile in tiles])[:, :count].T


def fp32_tiles(weight: Tensor, scale: int) -> Iterator[Tensor]:
    """The weight's rows in fp32, a few at a time. Each tile overwrites the one before."""
    size = scale * _TILE_PER_THREAD * torch.get_num_threads()
    rows = min(max(size // weight.shape[1] // 16 * 16, 16), len(weight))
    tile = weight.new_empty(rows, weight.shape[1], dtype=torch.float32)
    for piece in weight.split(rows):
        yield (tile if len(piece) == rows else tile[: len(piece)]).copy_(piece)
