"""Int8 matrices with rotated inputs and a scale for each token, on this CPU's fastest kernels."""

import bisect
import functools
import math
import warnings
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hf_ahsd.models.costs import PassCost
from hf_ahsd.models.int8_kernels import LARGEST_PAIR, LAYOUTS, ZERO_POINT, PanelWeights, works
from hf_ahsd.models.kernel_timing import WIDTHS, Size, kernel_cost

_LARGEST_ROTATION = 32  # larger blocks cost more, and were no more accurate
_WEIGHTS_PER_TILE = 2**18  # quantized at a time, so that the steps stay in the cache
# The passes of a usual call, by width: lone tokens, blocks, and a prompt.
_USUAL_CALL = {1: 8, 8: 24, 128: 2}
# FBGEMM's layout needs deprecated tensors, so it has to win by more than a noisy timing could.
_DEPRECATED_HANDICAP = 1.5


@dataclass(frozen=True)
class Int8Plan:
    """The product for each of the `WIDTHS`. All read one layout, so weights are held once."""

    products: tuple[str, ...]
    #: How far neighbouring weights may add up before a product's sums saturate.
    largest_pair: int = LARGEST_PAIR

    @property
    def layout(self) -> type:
        return LAYOUTS[self.products[0]]

    def product(self, width: int) -> str:
        return self.products[bisect.bisect_right(WIDTHS, width) - 1]

    def cost(self, size: Size) -> PassCost:
        times = (
            _cost_of(product, size)(n) for product, n in zip(self.products, WIDTHS, strict=True)
        )
        return PassCost(WIDTHS, tuple(times))


def choose_int8_plan(size: Size) -> Int8Plan | None:
    """The fastest plan for matrices of this size, or None if no int8 kernel works."""
    working = [product for product in LAYOUTS if works(product)]
    if set(working) <= {"widened"}:  # that one only fills in for the others on long passes
        return None
    plans = []
    for layout in dict.fromkeys(LAYOUTS[product] for product in working):
        own = [product for product in working if LAYOUTS[product] is layout]
        costs = {product: _cost_of(product, size) for product in own}
        best = tuple(min(own, key=lambda product: costs[product](n)) for n in WIDTHS)
        has_full_range = all(works(product, 2 * 127) for product in set(best))
        plans.append(Int8Plan(best, 2 * 127 if has_full_range else LARGEST_PAIR))

    def usual_time(plan: Int8Plan) -> float:
        handicap = _DEPRECATED_HANDICAP if plan.layout is PanelWeights else 1
        return handicap * plan.cost(size).total(_USUAL_CALL)

    return min(plans, key=usual_time)


def _cost_of(product: str, size: Size) -> PassCost:
    plan = Int8Plan((product,) * len(WIDTHS))
    return kernel_cost(f"int8-{product}", size, torch.float32, lambda w: Int8Matrix.of(w, plan))


class Int8Matrix:
    """Each token is scaled on its own, so its result does not depend on its neighbours."""

    def __init__(self, weight: Tensor, scales: Tensor, plan: Int8Plan, rotated: bool) -> None:
        self.shape = weight.shape
        self.plan = plan
        self._scales = scales
        self._rotated = rotated
        self._weights = plan.layout(weight, scales / 127)

    @classmethod
    def of(cls, weight: Tensor, plan: Int8Plan, rotated: bool = True) -> "Int8Matrix":
        """Without `rotated`, the caller has seen to it that the inputs have no outliers."""
        return cls(*_quantize_rows(weight, plan, rotated), plan, rotated)

    @classmethod
    def of_each(cls, weights: Iterable[Tensor], plan: Int8Plan) -> list["Int8Matrix"]:
        """Rounding uses every core, and so comes first. A layout that uses one gets workers."""
        quantized = [_quantize_rows(weight, plan, rotated=True) for weight in weights]
        count = torch.get_num_threads() if plan.layout is PanelWeights else 1
        # Workers that silence a warning at the same time could leave it silenced.
        with warnings.catch_warnings(), ThreadPoolExecutor(count) as workers:
            jobs = [workers.submit(cls, rows, scales, plan, True) for rows, scales in quantized]
        return [job.result() for job in jobs]

    def __call__(self, inputs: Tensor) -> Tensor:
        return self.multiply(*quantize_tokens(rotate(inputs) if self._rotated else inputs))

    def multiply(self, tokens: Tensor, sizes: Tensor) -> Tensor:
        """The product with what `quantize_tokens` returned, which several matrices can share."""
        sums: Tensor = getattr(self._weights, self.plan.product(len(tokens)))(tokens)
        return sums.mul_(sizes)

    def dequantize(self) -> Tensor:
        weight = self._weights.unpack() * self._scales[:, None]
        return rotate(weight) if self._rotated else weight

    def __reduce__(self) -> tuple[Any, ...]:
        # A kernel's own layout cannot be copied or pickled.
        weight = self._weights.unpack().contiguous()
        return Int8Matrix, (weight, self._scales, self.plan, self._rotated)


def quantize_tokens(inputs: Tensor) -> tuple[Tensor, Tensor]:
    """fp32 [n, in] as unsigned bytes, and each token's largest size, for which 127 stands."""
    sizes = inputs.abs().amax(-1, keepdim=True)
    # The cast rounds down, hence the half. A token of zeros gives any bytes, times a size of 0.
    shifted = (inputs * (_LARGEST_BYTE / sizes)).add_(_ROUNDING_OFFSET)
    return shifted.to(torch.int16).to(torch.uint8), sizes  # a direct cast is three times as slow


_LARGEST_BYTE, _ROUNDING_OFFSET = torch.tensor(
    [127, ZERO_POINT + 0.5], dtype=torch.float32, device="cpu"
)


def _quantize_rows(weight: Tensor, plan: Int8Plan, rotated: bool) -> tuple[Tensor, Tensor]:
    quantized = torch.empty(weight.shape, dtype=torch.int8, device="cpu")
    scales = torch.empty(len(weight), dtype=torch.float32, device="cpu")
    rows = max(_WEIGHTS_PER_TILE // weight.shape[1], 1)
    for start in range(0, len(weight), rows):
        tile = weight[start : start + rows].detach().to(torch.float32, copy=True)
        tile = rotate(tile) if rotated else tile
        scales[start : start + rows] = scale = _weight_scales(tile, plan.largest_pair)
        quantized[start : start + rows] = tile.mul_(1 / scale[:, None]).round_()
    return quantized, scales


def _weight_scales(weight: Tensor, largest_pair: int) -> Tensor:
    scales = weight.amax(1).maximum(-weight.amin(1)) / 127
    if largest_pair < 2 * 127 and weight.shape[1] > 1:
        # This costs half a bit, where 7-bit tokens would cost a whole one. Rounding may add 1.
        pairs = weight[:, :-1:2] + weight[:, 1::2]
        scales = scales.maximum(pairs.abs_().amax(1) / (largest_pair - 1))
    return scales.clamp_(min=1e-30)


def rotate(values: Tensor, dim: int = -1) -> Tensor:
    """Spread outliers along a dimension, with an orthogonal map that is its own inverse.

    Rotating both a layer's inputs and its weight leaves the product unchanged, while no channel
    is left so large that it takes the whole 8-bit range.
    """
    if dim != -1:
        return rotate(values.transpose(dim, -1)).transpose(dim, -1)
    size = math.gcd(values.shape[-1], _LARGEST_ROTATION)
    return torch.mm(values.reshape(-1, size), _hadamard(size)).view(values.shape)


@functools.cache
def _hadamard(size: int) -> Tensor:
    with torch.inference_mode(False):
        matrix = torch.ones(1, 1, dtype=torch.float32, device="cpu")
        while len(matrix) < size:
            matrix = torch.kron(matrix.new_tensor([[1, 1], [1, -1]]) / math.sqrt(2), matrix)
    return matrix
