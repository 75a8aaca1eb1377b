"""A weight matrix in the layout that a CPU kernel reads fastest. Each gives it back bit for bit."""

import math
from typing import Any

import torch
from torch import Tensor

_TYPICAL_TOKENS = 8  # the usual block, for which oneDNN picks its layout
# Between these, fp16 has room for all eight of bf16's significant bits.
_LEAST_EXACT, _PAST_LARGEST = 2.0**-17, 2.0**16


class PackedMatrix:
    def __init__(self, weight: Tensor) -> None:
        #: The weight's shape and dtype, without its data.
        self.outline = torch.empty_like(weight, device="meta")

    def multiply(self, inputs: Tensor, bias: Tensor | None) -> Tensor:
        raise NotImplementedError

    def unpack(self) -> Tensor:
        raise NotImplementedError

    def __reduce__(self) -> tuple[Any, ...]:
        return pack, (self.unpack(),)  # a kernel's own layout cannot be copied or pickled


class BlockedMatrix(PackedMatrix):
    """oneDNN's blocked layout, for dtypes that the CPU multiplies natively."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__(weight)
        self._blocked = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_TOKENS)

    def multiply(self, inputs: Tensor, bias: Tensor | None) -> Tensor:
        product = torch.ops.mkldnn._linear_pointwise.default
        return product(inputs, self._blocked, bias, "none", [], "")

    def unpack(self) -> Tensor:
        return self._blocked.to_dense()


class HalfMatrix(PackedMatrix):
    """FBGEMM's layout: fp16 in memory, fp32 in arithmetic.

    Scaled by a power of two, a bf16 weight is an exact fp16 number unless it is about four billion
    times smaller than the largest. Those few are rounded for the product, and remembered.
    """

    def __init__(self, weight: Tensor) -> None:
        super().__init__(weight)
        sizes = weight.abs()
        exponent = math.frexp(sizes.max().item())[1]
        self._unit = 2.0 ** max(exponent - 15, -100) if weight.dtype == torch.bfloat16 else 1.0
        fits = (sizes >= _LEAST_EXACT * self._unit) & (sizes < _PAST_LARGEST * self._unit)
        self._rounded_at = (~fits & (sizes != 0)).nonzero(as_tuple=True)
        self._rounded = weight[self._rounded_at]
        scaled = weight.float().div_(self._unit)
        self._halves = torch.ops.quantized.linear_prepack_fp16(scaled, None)

    def multiply(self, inputs: Tensor, bias: Tensor | None) -> Tensor:
        product = torch.ops.quantized.linear_dynamic_fp16.default(inputs.float(), self._halves)
        product *= self._unit
        return (product if bias is None else product.add_(bias)).to(inputs.dtype)

    def unpack(self) -> Tensor:
        halves, _ = torch.ops.quantized.linear_unpack_fp16(self._halves)
        weight: Tensor = halves.mul_(self._unit).to(self.outline.dtype)
        return weight.index_put_(self._rounded_at, self._rounded)


def can_pack(dtype: torch.dtype) -> bool:
    has_kernels = torch.cpu._is_avx2_supported() and torch.backends.mkldnn.is_available()
    has_kernels &= torch.backends.quantized.engine in ("x86", "fbgemm")
    return has_kernels and dtype in (torch.float32, torch.bfloat16, torch.float16)


def pack(weight: Tensor) -> PackedMatrix:
    """In the layout that is fastest for the weight's dtype on this CPU."""
    emulates_bf16 = not torch.cpu._is_avx512_bf16_supported()
    if weight.dtype == torch.float16 or (weight.dtype == torch.bfloat16 and emulates_bf16):
        return HalfMatrix(weight)
    return BlockedMatrix(weight)
