"""The formats of quantized weights. csrc/product.h has the same table for the core."""

import functools

from torch import Tensor

from hf_ahsd.kernels.binding import Binder, Format, Weights
from hf_ahsd.kernels.block4_format import (
    block4_shape,
    dequantize_block4,
    multiply_block4,
    prepare_block4,
    quantize_block4,
)
from hf_ahsd.kernels.int4_format import dequantize_int4, int4_shape, multiply_int4, prepare_int4
from hf_ahsd.kernels.int4_rounding import quantize_int4
from hf_ahsd.kernels.int8_format import (
    dequantize_int8,
    int8_shape,
    multiply_int8,
    prepare_int8,
    quantize_int8,
)
from hf_ahsd.kernels.library import load_core
from hf_ahsd.kernels.structs import BLOCK4_TYPE, INT4_TYPE, INT8_TYPE, REORDERED_BLOCK4_TYPE


def _to_int8(weight: Tensor, panels: Tensor, tokens: Tensor | None) -> None:
    """Rounds to int8, whose errors are too small to be worth any sample tokens."""
    if core := load_core():
        binder = Binder()
        core.call("quantize", binder.matrix(Weights(weight, len(weight), weight.shape[1])), panels)
    else:
        quantize_int8(weight, panels)


def _block4(tag: int, reorders: bool) -> Format:
    return Format(
        tag,
        functools.partial(block4_shape, reorders=reorders),
        functools.partial(quantize_block4, reorders=reorders),
        prepare_block4,
        functools.partial(multiply_block4, reorders=reorders),
        functools.partial(dequantize_block4, reorders=reorders),
    )


FORMATS = {
    "int8": Format(INT8_TYPE, int8_shape, _to_int8, prepare_int8, multiply_int8, dequantize_int8),
    "int4": Format(
        INT4_TYPE, int4_shape, quantize_int4, prepare_int4, multiply_int4, dequantize_int4
    ),
    "block4": _block4(BLOCK4_TYPE, reorders=False),
    "reordered block4": _block4(REORDERED_BLOCK4_TYPE, reorders=True),
}


def format_named(name: str) -> Format:
    if name not in FORMATS:
        raise ValueError(f"There is no weight format {name!r}. Choose from {', '.join(FORMATS)}.")
    return FORMATS[name]
