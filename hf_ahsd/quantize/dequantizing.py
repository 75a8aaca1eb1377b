"""Turns a quantized model into one of floats, which any device can run."""

import functools

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from hf_ahsd.quantize.counting import stop_counting
from hf_ahsd.quantize.layers import (
    QuantizedEmbedding,
    QuantizedExperts,
    QuantizedGuard,
    TiedHead,
    is_quantized,
)
from hf_ahsd.quantize.packed_layers import swap_class
from hf_ahsd.quantize.quantizing import stop_upcasting
from hf_ahsd.quantize.weight import QuantizedWeight
from hf_ahsd.support.compat import own_buffers, own_parameters


@torch.inference_mode(False)
def dequantize(model: nn.Module, dtype: torch.dtype) -> None:
    @functools.cache  # so that tied layers stay tied
    def floats(weight: QuantizedWeight, is_transposed: bool) -> nn.Parameter:
        values = weight.dequantize().to(dtype)
        return _frozen(values.mT if is_transposed else values)

    for parent in list(model.modules()):
        stop_counting(parent)
        stop_upcasting(parent)
        for name, layer in list(parent.named_children()):
            if isinstance(layer, QuantizedGuard):
                delattr(parent, name)
            elif isinstance(layer, QuantizedExperts):
                setattr(parent, name, floats(layer.quantized, layer.is_transposed))
            elif isinstance(layer, QuantizedEmbedding):
                layer.become_floats(floats(layer.quantized, False))
            elif is_quantized(layer):
                if (exact_rows := own_buffers(layer).pop("exact_rows", None)) is not None:
                    own_parameters(layer)["weight"] = _frozen(exact_rows)
                elif isinstance(layer, TiedHead):
                    layer.forget_table()
                else:
                    own_parameters(layer)["weight"] = floats(layer.quantized, layer.is_transposed)
                del layer.quantized
                swap_class(layer, nn.Linear, Conv1D)
    for weight in model.parameters():
        weight.__class__ = nn.Parameter  # a tied table was being watched for edits
        weight.data = weight.data.to(dtype)


def _frozen(values: Tensor) -> nn.Parameter:
    return nn.Parameter(values.contiguous(), requires_grad=False)
