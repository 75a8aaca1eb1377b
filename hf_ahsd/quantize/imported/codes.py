"""Turns packed whole numbers and their scales into rows, as four-bit blocks where they fit."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hf_ahsd.kernels.block4_format import EVEN_LEVELS, Blocks, paired
from hf_ahsd.kernels.int8_format import BLOCK
from hf_ahsd.quantize.imported.stored import Rows

BITS = (2, 4, 8)


def unpacked(words: Tensor, bits: int) -> Tensor:
    """A byte for each number along the last dimension, the lowest bits first."""
    packed = words.contiguous().view(torch.uint8)
    if bits == 4:  # the usual case, for which this is several times as fast
        wide = packed.short()
        return ((wide | wide << 4) & 0x0F0F).view(torch.uint8)
    return torch.stack([packed >> at & 2**bits - 1 for at in range(0, 8, bits)], -1).flatten(-2)


def even_rows(codes: Tensor, bits: int, scales: Tensor, zeros: Tensor, groups: Tensor) -> Rows:
    """Weights that are `scale * (code - zero)`. `groups` has each input's column of those two."""
    scales = scales.float()
    if bits > 4:
        return (codes.float() - zeros[:, groups]).mul_(scales[:, groups])
    offsets = (-EVEN_LEVELS[0] - zeros.float()) * scales
    return rows_of_levels(codes, EVEN_LEVELS, scales, offsets, groups)


def rows_of_levels(
    codes: Tensor, levels: Sequence[float], scales: Tensor, offsets: Tensor, groups: Tensor
) -> Rows:
    """Weights that are `scale * levels[code] + offset`."""
    in_order, order = groups.long().sort(stable=True)
    firsts = in_order[::BLOCK]
    if not firsts.repeat_interleave(BLOCK).equal(in_order):  # some block has several scales
        values = scales.new_tensor(levels)[codes.int()]
        return values.mul_(scales[:, groups]).add_(offsets[:, groups])
    numbers = scales[:, firsts], offsets[:, firsts], tuple(levels)
    if in_order.equal(groups.long()):
        return Blocks(paired(codes), *numbers)
    return Blocks(paired(codes[:, order]), *numbers, order)


def even_groups(inputs: int, count: int, size: int | None = None) -> Tensor:
    """Each input's group. The last of groups of a known `size` may be short."""
    if size is None or -(-inputs // size) != count:
        size = -(-inputs // count)
    return torch.arange(inputs) // size


def powers_of_two(exponents: Tensor) -> Tensor:
    """The scales of the MX formats."""
    return (exponents.view(torch.uint8).float() - 127).exp2()
