"""The formats of quantized weights. csrc/product.h has the same table for the core."""

from torch import Tensor

from hf_ahsd.kernels.binding import Binder, Format, Weights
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
from hf_ahsd.kernels.structs import INT4_TYPE, INT8_TYPE


def _to_int8(weight: Tensor, panels: Tensor, tokens: Tensor | None) -> None:
    """Rounds to int8, whose errors are too small to be worth any sample tokens."""
    if core := load_core():
        binder = Binder()
        core.call("quantize", binder.matrix(Weights(weight, len(weight), weight.shape[1])), panels)
    else:
        quantize_int8(weight, panels)


FORMATS = {
    "int8": Format(INT8_TYPE, int8_shape, _to_int8, prepare_int8, multiply_int8, dequantize_int8),
    "int4": Format(
        INT4_TYPE, int4_shape, quantize_int4, prepare_int4, multiply_int4, dequantize_int4
    ),
}


def format_named(name: str) -> Format:
    if name not in FORMATS:
        raise ValueError(f"There is no weight format {name!r}. Choose from {', '.join(FORMATS)}.")
    return FORMATS[name]
