"""The int8 format and its product, in torch. The core gives the same bytes and the same bits.

A row of weights, or a token, is cut into groups of up to 256 inputs. Each group is rotated by the
Walsh-Hadamard transform, which spreads its outliers and leaves products unchanged, and is rounded
with a scale of its own. The scale keeps every partial sum of the x86 kernels within 16 bits.

A matrix is stored as [panels, groups, bytes]. A panel has 32 outputs. For each group it holds their
weights plus 128, as [inputs / 4, 32, 4], and then their 32 scales in bf16.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

_STEP, _BLOCK, _WIDEST_GROUP, _PANEL, _ZERO_POINT = 4, 32, 256, 32, 128
_LONGEST_TOKEN_HALF, _LONGEST_WEIGHT_HALF = 166, 193  # csrc/int8_format.h says why
_PANELS_AT_ONCE = 8  # so that the steps of rounding stay in the cache


def group_size(inputs: int) -> int:
    return math.gcd(inputs + -inputs % _BLOCK, _WIDEST_GROUP)


def panels_shape(outputs: int, inputs: int) -> tuple[int, int, int]:
    size = group_size(inputs)
    return -(-outputs // _PANEL), -(-inputs // size), _PANEL * (size + torch.bfloat16.itemsize)


def quantize_in_torch(weight: Tensor, panels: Tensor) -> None:
    pieces = weight.split(_PANELS_AT_ONCE * _PANEL)
    for rows, own in zip(pieces, panels.split(_PANELS_AT_ONCE), strict=True):
        padded = functional.pad(rows, (0, 0, 0, -len(rows) % _PANEL))
        values, scales = _round_groups(padded, is_token=False)
        steps = (values + _ZERO_POINT).byte().view(len(own), _PANEL, own.shape[1], -1, _STEP)
        own[..., : -2 * _PANEL] = steps.permute(0, 2, 3, 1, 4).flatten(2)
        _scales(own).copy_(scales.view(len(own), _PANEL, -1).transpose(1, 2))


def multiply_in_torch(panels: Tensor, tokens: Tensor) -> Tensor:
    """fp32 [tokens, outputs], with the outputs padded to whole panels."""
    values, scales = _round_groups(tokens, is_token=True)
    scales /= values.shape[-1]  # each side's rotation lengthens it by the root of this
    totals = values.new_zeros(len(tokens), len(panels) * _PANEL)
    for at, group in enumerate(panels.unbind(1)):
        sums = values[:, at] @ _whole_numbers(group).T  # far below 2**24, and so exact
        totals += sums.mul_(scales[:, at] * _scales(group).flatten())
    return totals


def dequantize(panels: Tensor, outputs: int, inputs: int) -> Tensor:
    groups = (_whole_numbers(each) * _scales(each).reshape(-1, 1) for each in panels.unbind(1))
    rotated_back = [rotate(group) / group.shape[1] for group in groups]
    return torch.cat(rotated_back, 1)[:outputs, :inputs]


def rotate(groups: Tensor) -> Tensor:
    """The Walsh-Hadamard transform of the last dimension. Twice over, it multiplies by the size."""
    for _ in range(groups.shape[-1].bit_length() - 1):
        even, odd = groups[..., 0::2], groups[..., 1::2]
        groups = torch.cat([even + odd, even - odd], -1)
    return groups


def _round_groups(rows: Tensor, is_token: bool) -> tuple[Tensor, Tensor]:
    """Whole numbers [rows, groups, size] and their scales [rows, groups, 1], both in fp32."""
    padded = functional.pad(rows.float(), (0, -rows.shape[1] % _BLOCK))
    values = rotate(padded.unflatten(1, (-1, group_size(rows.shape[1]))))
    peaks = values.abs().amax(-1, keepdim=True).clamp_(min=1e-30)
    if is_token:
        pairs = values[..., 0::2] + values[..., 1::2]
        peaks = peaks.maximum(pairs.abs_().amax(-1, keepdim=True))
    squares = (values * peaks.reciprocal()).square_().unflatten(-1, (-1, _BLOCK))
    while squares.shape[-1] > _STEP:
        squares = torch.add(*squares.chunk(2, -1))
    lengths = (squares[..., 0::2] + squares[..., 1::2]).flatten(2).amax(-1, keepdim=True)
    # In fp64, since torch's fp32 root may be off by a bit.
    lengths = lengths.double().sqrt_().float()
    longest = _LONGEST_TOKEN_HALF if is_token else _LONGEST_WEIGHT_HALF
    least = peaks * (lengths * (1 / longest)).clamp_(min=1 / 127)
    scales = ((least.view(torch.int32) + 0xFFFF) & ~0xFFFF).view(torch.float32)  # up, to bf16
    is_usable = peaks < 1e38
    whole = (values * scales.reciprocal()).round_()
    return whole.where(is_usable, 0), scales.where(is_usable, math.nan)


def _whole_numbers(group: Tensor) -> Tensor:
    """One group of every panel, as fp32 [outputs, size]. A step's four bytes move as one word."""
    steps = group[:, : -2 * _PANEL].view(torch.int32).unflatten(1, (-1, _PANEL))
    rows = steps.transpose(1, 2).contiguous().flatten(0, 1).view(torch.uint8)
    return rows.float().sub_(_ZERO_POINT)


def _scales(groups: Tensor) -> Tensor:
    return groups[..., -2 * _PANEL :].view(torch.bfloat16)
