"""The weights of a layer that `pack_weights` has taken over, with their values unchanged."""

import functools
from typing import Any

import torch
from torch import Tensor

from hf_ahsd.kernels.products import empty_weights
from hf_ahsd.kernels.weights import Weights
from hf_ahsd.models.float_products import FloatProducts
from hf_ahsd.models.kernel_timing import size_of


class PackedMatrix:
    def __init__(self, weight: Tensor) -> None:
        #: The weight's shape and dtype, without its data.
        self.outline = torch.empty_like(weight, device="meta")
        self._weight = empty_weights(weight.shape, weight.dtype).copy_(weight)

    def weights(self, bias: Tensor | None) -> Weights:
        return Weights(self._weight, len(self._weight), self._weight.shape[1], bias)

    def multiply(self, inputs: Tensor, bias: Tensor | None) -> Tensor:
        return self._products.linear(inputs, self._weight, bias)

    def unpack(self) -> Tensor:
        return self._weight.clone()

    @functools.cached_property
    def _products(self) -> FloatProducts:
        return FloatProducts(size_of(self._weight.numel()), self._weight.dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return pack, (self._weight,)  # without the timings, which are this machine's


def pack(weight: Tensor) -> PackedMatrix:
    """Pickles call this by name."""
    return PackedMatrix(weight)
