"""Int8 matrix products for a draft on the CPU, and the rotation that keeps them accurate."""

import functools
import math
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

Linear = Callable[[Tensor], Tensor]

_LARGEST_ROTATION = 32


def has_int8_kernels() -> bool:
    return torch.backends.quantized.engine in ("x86", "fbgemm") and hasattr(
        torch.ops.quantized, "linear_dynamic"
    )


def int8_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    """A product with int8 weights, which quantizes its fp32 input on the fly."""
    scales = torch.linalg.vector_norm(weight, math.inf, dim=1).clamp(min=1e-12).double() / 127
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch announces that quantized tensors will move
        zeros = torch.zeros(len(scales), dtype=torch.long)
        quantized = torch.quantize_per_channel(weight, scales, zeros, 0, torch.qint8)
        packed = torch.ops.quantized.linear_prepack(quantized, bias)
    product = torch.ops.quantized.linear_dynamic.default
    # Without VNNI, sums of 8-bit products overflow their 16-bit accumulator.
    seven_bits = not torch.cpu._is_vnni_supported()
    return lambda inputs: product(inputs, packed, seven_bits)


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
    matrix = torch.ones(1, 1, dtype=torch.float32, device="cpu")
    while len(matrix) < size:
        matrix = torch.kron(matrix.new_tensor([[1, 1], [1, -1]]) / math.sqrt(2), matrix)
    return matrix
