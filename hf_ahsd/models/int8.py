"""Opens pickles of models in the first int8 format, which call these names.

That format had one scale for each row, and rotated up to 32 inputs together.
"""

import math

from torch import Tensor

from hf_ahsd.kernels.int8_format import rotate
from hf_ahsd.models.int8_layers import Int8Weight


class Int8Plan:
    """Its choice among torch's kernels, which no longer matters."""


def Int8Matrix(weight: Tensor, scales: Tensor, plan: Int8Plan, rotated: bool) -> Int8Weight:
    size = math.gcd(weight.shape[1], 32) if rotated else 1
    groups = (weight * scales[:, None]).unflatten(1, (-1, size))
    return Int8Weight(rotate(groups).flatten(1) / math.sqrt(size))
