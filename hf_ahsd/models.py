"""Opens the pickles of packed models that earlier releases wrote, which call for these names."""

import math
import sys
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from hf_ahsd.kernels.int8_format import rotate
from hf_ahsd.quantize.layers import QuantizedConv1D, QuantizedLinear
from hf_ahsd.quantize.packed_layers import PackedConv1D, PackedLinear, swap_class
from hf_ahsd.quantize.quantizing import upcast_embedding
from hf_ahsd.quantize.weight import QuantizedWeight
from hf_ahsd.support.aliases import Keywords

_Int8Linear, _Int8Conv1D, Int8Plan = QuantizedLinear, QuantizedConv1D, type("Int8Plan", (), {})
widen_embedding, pack = upcast_embedding, Tensor.contiguous


def _refuse_saving(*args: Any, **kwargs: Any) -> None:
    raise RuntimeError("This int8 model is from an old pickle. Quantize the original to save it.")


def Int8Matrix(weight: Tensor, scales: Tensor, plan: Any, rotated: bool) -> QuantizedWeight:
    """Converts the format that had one scale for each row, and rotated up to 32 inputs together."""
    size = math.gcd(weight.shape[1], 32) if rotated else 1
    groups = (weight * scales[:, None]).unflatten(1, (-1, size))
    return QuantizedWeight.of(rotate(groups).flatten(1) / math.sqrt(size))


class _PackedLinear(nn.Module):
    def __setstate__(self, state: Keywords) -> None:
        matrix, trainable = state.pop("matrix"), state.pop("_trainable")
        super().__setstate__(state)
        self.weight = nn.Parameter(matrix.T if isinstance(self, Conv1D) else matrix, trainable)
        swap_class(self, PackedLinear, PackedConv1D)


class _PackedConv1D(_PackedLinear, Conv1D):
    pass


for _name in "int8 int8_layers packed_layers packed_matrix packing quantizing".split():
    sys.modules[f"{__name__}.{_name}"] = sys.modules[__name__]
