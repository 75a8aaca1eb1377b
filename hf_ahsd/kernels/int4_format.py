"""The int4 format and its product, in torch. The core gives the same bits.

It is the int8 format with two changes. Each input has a gain, by which tokens are multiplied and
weights have been divided. And a weight is a nibble that names one of 16 int8 levels.

A matrix is stored as lines of 64 bytes, with int8's padding, groups of G inputs, and panels:

- First comes a gain in bf16 for each padded input.
- For each group, a panel then holds bytes of the shape [G / 8, 32, 4], and 32 scales in bf16. Byte
  [i, output, j] has input 8 * i + j in its low nibble, and input 8 * i + 4 + j in its high one.
- To get the weights back, treat `LEVELS[nibble]` as int8's whole numbers, and then multiply
  each input's weights by its gain.
"""

import torch
from torch import Tensor
from torch.nn import functional

from hf_ahsd.kernels.int8_format import (
    BLOCK,
    PANEL,
    STEP,
    ZERO_POINT,
    Rounded,
    dequantize_int8,
    group_size,
    int8_shape,
    multiply_int8,
    prepare_int8,
)
from hf_ahsd.support.arithmetic import ceil_div

#: The Lloyd-Max levels of a normal distribution. csrc/int4_format.h says why they end at 48.
LEVELS = (-48, -36, -28, -22, -17, -12, -7, -2, 2, 7, 12, 17, 22, 28, 36, 48)
_LINE, _SCALE_BYTES = 64, 2 * PANEL


def int4_shape(outputs: int, inputs: int) -> tuple[int, int]:
    panels, groups, _ = int8_shape(outputs, inputs)
    size = group_size(inputs)
    return (2 * groups * size + panels * groups * _group_bytes(size)) // _LINE, _LINE


def store(gains: Tensor, nibbles: Tensor, scales: Tensor, stored: Tensor) -> None:
    """`nibbles` are [inputs, outputs] and `scales` [groups, outputs], all padded."""
    own_gains, panels = _parts(stored, len(gains))
    own_gains.copy_(gains)
    low, high = nibbles.view(len(scales), -1, 2, STEP, len(panels), PANEL).unbind(2)
    panels[..., :-_SCALE_BYTES] = (low | high << 4).permute(3, 0, 1, 4, 2).flatten(2)
    by_panel = scales.view(len(scales), len(panels), PANEL).transpose(0, 1)
    panels[..., -_SCALE_BYTES:].view(torch.bfloat16).copy_(by_panel)


def prepare_int4(stored: Tensor, tokens: Tensor) -> Rounded:
    gains, panels = _parts(stored, tokens.shape[1])
    return prepare_int8(panels, functional.pad(tokens, (0, -tokens.shape[1] % BLOCK)) * gains)


def multiply_int4(stored: Tensor, tokens: Rounded) -> Tensor:
    _, panels = _parts(stored, tokens[0][0].numel())
    return multiply_int8(_expanded(panels), tokens)


def dequantize_int4(stored: Tensor, outputs: int, inputs: int) -> Tensor:
    gains, panels = _parts(stored, inputs)
    return dequantize_int8(_expanded(panels), outputs, inputs).mul_(gains[:inputs])


def _group_bytes(size: int) -> int:
    return PANEL * size // 2 + _SCALE_BYTES


def _parts(stored: Tensor, inputs: int) -> tuple[Tensor, Tensor]:
    """Views of the gains, and of the panels as [panels, groups, bytes]."""
    size = group_size(inputs)
    groups, flat = ceil_div(inputs, size), stored.flatten()
    gains, panels = flat[: 2 * groups * size], flat[2 * groups * size :]
    return gains.view(torch.bfloat16), panels.view(-1, groups, _group_bytes(size))


def _expanded(panels: Tensor) -> Tensor:
    """The same weights as int8 panels."""
    pairs = panels[..., :-_SCALE_BYTES].unflatten(-1, (-1, PANEL * STEP))
    nibbles = torch.stack([pairs & 15, pairs >> 4], -2).flatten(2)
    table = panels.new_tensor([level + ZERO_POINT for level in LEVELS])
    levels = table.index_select(0, nibbles.flatten().int()).view_as(nibbles)
    return torch.cat([levels, panels[..., -_SCALE_BYTES:]], -1)
