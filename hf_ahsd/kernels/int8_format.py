"""The int8 format and its product, in torch. The core gives the same bytes and the same bits.

A row of weights, or a token, is cut into groups of up to 256 inputs. Each group is rotated by the
Walsh-Hadamard transform, which spreads its outliers and leaves products unchanged, and is rounded
with a scale of its own. The scale keeps every partial sum of the x86 kernels within 16 bits.

A matrix is stored as bytes of the shape [panels, groups, 32 * (G + 2)]:

- The inputs are padded with zeros to a multiple of 32. The group size G is the largest power of
  two, up to 256, that divides their number.
- A panel has 32 outputs, and the last one is padded with zeros. For each group it holds their
  whole numbers plus 128, as [G / 4, 32, 4], and then their 32 scales in bf16.
- To get a group's weights back, multiply the whole numbers by their scale, apply the transform
  with entries of 1 and -1, and divide by G.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

STEP, BLOCK, _WIDEST_GROUP, PANEL, ZERO_POINT = 4, 32, 256, 32, 128
_LONGEST_TOKEN_HALF, _LONGEST_WEIGHT_HALF = 166, 193  # csrc/int8_format.h says why
_PANELS_AT_ONCE = 8  # so that the steps of rounding stay in the cache

#: Whole numbers [rows, groups, size] and their scales [rows, groups, 1], both in fp32.
Rounded = tuple[Tensor, Tensor]


def group_size(inputs: int) -> int:
    return math.gcd(inputs + -inputs % BLOCK, _WIDEST_GROUP)


def int8_shape(outputs: int, inputs: int) -> tuple[int, int, int]:
    size = group_size(inputs)
    return -(-outputs // PANEL), -(-inputs // size), PANEL * (size + torch.bfloat16.itemsize)


def quantize_int8(weight: Tensor, panels: Tensor) -> None:
    pieces = weight.split(_PANELS_AT_ONCE * PANEL)
    for rows, own in zip(pieces, panels.split(_PANELS_AT_ONCE), strict=True):
        padded = functional.pad(rows, (0, 0, 0, -len(rows) % PANEL))
        values, scales = _round_groups(padded, is_token=False)
        steps = (values + ZERO_POINT).byte().view(len(own), PANEL, own.shape[1], -1, STEP)
        own[..., : -2 * PANEL] = steps.permute(0, 2, 3, 1, 4).flatten(2)
        _scales(own).copy_(scales.view(len(own), PANEL, -1).transpose(1, 2))


def prepare_int8(panels: Tensor, tokens: Tensor) -> Rounded:
    values, scales = _round_groups(tokens, is_token=True)
    size = values.shape[-1]  # each side's rotation lengthens it by the root of this
    return values, scales / size


def multiply_int8(panels: Tensor, tokens: Rounded) -> Tensor:
    """fp32 [tokens, outputs], with the outputs padded to whole panels."""
    values, scales = tokens
    totals = values.new_zeros(len(values), len(panels) * PANEL)
    for at, group in enumerate(panels.unbind(1)):
        sums = values[:, at] @ _whole_numbers(group).T  # far below 2**24, and so exact
        totals += sums.mul_(scales[:, at] * _scales(group).flatten())
    return totals


@torch.autocast("cpu", enabled=False)
def dequantize_int8(panels: Tensor, outputs: int, inputs: int) -> Tensor:
    size = group_size(inputs)
    rotation = hadamard(size)
    floats = rotation.new_empty(len(panels) * PANEL, panels.shape[1], size)
    for at, group in enumerate(panels.unbind(1)):
        scales = _scales(group).reshape(-1, 1).float() / size
        torch.mul(_whole_numbers(group) @ rotation, scales, out=floats[:, at])
    return floats.flatten(1)[:outputs, :inputs]


def read_rows(panels: Tensor, rows: Tensor, inputs: int) -> Tensor:
    """The weights of some outputs, as `dequantize_int8` gives them."""
    panel, channel = rows // PANEL, rows % PANEL
    steps = panels[..., : -2 * PANEL].unflatten(-1, (-1, PANEL, STEP))[panel, :, :, channel]
    values = rotate(steps.flatten(-2).float() - ZERO_POINT)
    scales = _scales(panels)[panel, :, channel].float() / values.shape[-1]
    return (values * scales[..., None]).flatten(-2)[..., :inputs]


def hadamard(size: int) -> Tensor:
    """Multiplying by this matrix is `rotate`, and is faster for many rows."""
    return rotate(torch.eye(size, dtype=torch.float32, device="cpu"))


def rotate(groups: Tensor) -> Tensor:
    """The Walsh-Hadamard transform of the last dimension. Twice over, it multiplies by the size."""
    for _ in range(groups.shape[-1].bit_length() - 1):
        even, odd = groups[..., 0::2], groups[..., 1::2]
        groups = torch.cat([even + odd, even - odd], -1)
    return groups


def _round_groups(rows: Tensor, is_token: bool) -> Rounded:
    padded = functional.pad(rows.float(), (0, -rows.shape[1] % BLOCK))
    values = rotate(padded.unflatten(1, (-1, group_size(rows.shape[1]))))
    peaks = values.abs().amax(-1, keepdim=True).clamp_(min=1e-30)
    if is_token:
        pairs = values[..., 0::2] + values[..., 1::2]
        peaks = peaks.maximum(pairs.abs_().amax(-1, keepdim=True))
    squares = (values * peaks.reciprocal()).square_().unflatten(-1, (-1, BLOCK))
    while squares.shape[-1] > STEP:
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
    steps = group[:, : -2 * PANEL].view(torch.int32).unflatten(1, (-1, PANEL))
    rows = steps.transpose(1, 2).contiguous().flatten(0, 1).view(torch.uint8)
    return rows.float().sub_(ZERO_POINT)


def _scales(groups: Tensor) -> Tensor:
    return groups[..., -2 * PANEL :].view(torch.bfloat16)
