"""Four-bit blocks, which hold the numbers of GGUF, MXFP4, AWQ and GPTQ checkpoints as they are.

A weight is `scale * level + offset`. Its nibble names one of the matrix's 16 levels, and each 32
inputs of an output have their own scale and offset. Tokens are rounded to int8 in the same blocks.

A matrix is stored as bytes of the shape [lines, 1, 64]:

- One line has the 16 levels in int8, and then a factor in fp32, which multiplies every weight.
- If the inputs are reordered, which the matrix's size shows, the input that stands in each place
  follows in int32.
- For each block, a panel of 32 outputs then holds bytes of the shape [4, 32, 4], 32 scales and 32
  offsets, both in fp16. Byte [i, output, j] has input 4 * i + j in its low nibble, and input
  4 * i + j + 16 in its high one.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hf_ahsd.kernels.int8_format import BLOCK, PANEL, STEP, Rounded
from hf_ahsd.support.arithmetic import ceil_div, round_up

#: Centred, so that offsets are small and lose little in 16 bits.
EVEN_LEVELS = tuple(range(-8, 8))
#: MXFP4's numbers, doubled.
FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

_LINE, _HALF, _WORDS = 64, BLOCK // 2, BLOCK // STEP // 2
_NIBBLE_BYTES, _BLOCK_BYTES = PANEL * _HALF, PANEL * (_HALF + 4)
_ORDER_LINES = BLOCK * 4 // _LINE  # for each block
_LARGEST_EXPONENT = 15  # of fp16


class Blocks(NamedTuple):
    """Some rows of a matrix."""

    #: [rows, blocks, 16]. Byte j has a block's input j in its low nibble, and j + 16 in its high.
    nibbles: Tensor
    #: [rows, blocks], in fp32.
    scales: Tensor
    offsets: Tensor
    levels: tuple[float, ...] = EVEN_LEVELS
    #: The input that stands in each place, if the blocks are not made of neighbours.
    order: Tensor | None = None

    def rows(self, picked: Tensor) -> "Blocks":
        nibbles, scales, offsets = (each.index_select(0, picked) for each in self[:3])
        return self._replace(nibbles=nibbles, scales=scales, offsets=offsets)

    def fits(self, other: "Blocks") -> bool:
        """Whether both can be rows of one matrix."""
        if self.order is None or other.order is None:
            return self.levels == other.levels and self.order is other.order
        return self.levels == other.levels and self.order.equal(other.order)

    def floats(self) -> Tensor:
        codes = torch.cat([self.nibbles & 15, self.nibbles >> 4], -1)
        levels = self.scales.new_tensor(self.levels).index_select(0, codes.flatten().int())
        values = levels.view_as(codes).mul_(self.scales[..., None]).add_(self.offsets[..., None])
        return (
            values.flatten(1) if self.order is None else values.flatten(1)[:, self.order.argsort()]
        )


def paired(codes: Tensor) -> Tensor:
    """A byte for each weight, [rows, inputs], to the nibbles of `Blocks`."""
    # Eight at a time, which no shift carries out of their bytes.
    low, high = codes.contiguous().view(torch.int64).view(len(codes), -1, 2, 2).unbind(2)
    return (low | high << 4).view(torch.uint8)


def block4_shape(outputs: int, inputs: int, reorders: bool = False) -> tuple[int, int, int]:
    for_each_block = ceil_div(outputs, PANEL) * _BLOCK_BYTES // _LINE + reorders * _ORDER_LINES
    return 1 + ceil_div(inputs, BLOCK) * for_each_block, 1, _LINE


def store_blocks(pieces: Iterable[Blocks], stored: Tensor) -> None:
    """Writes a matrix from its rows. All pieces but the last have whole panels."""
    scales, offsets, written = [], [], 0
    for piece in pieces:
        rows, blocks, _ = piece.nibbles.shape
        header, order, panels = _parts(stored, blocks, piece.order is not None)
        own = panels[written : (written := written + ceil_div(rows, PANEL))]
        words = _by_panel(piece.nibbles.contiguous().view(torch.int32))
        own[..., :_NIBBLE_BYTES].view(torch.int32).view(words.shape).copy_(words)
        scales.append(piece.scales)
        offsets.append(piece.offsets)

    # NF4's levels are no whole numbers. Rounding them loses less than int8 would.
    levels, step = torch.tensor(piece.levels, dtype=torch.float32, device="cpu"), 1.0
    if not levels.equal(levels.round()):
        step = float(levels.abs().max()) / 127
    numbers = torch.stack([torch.cat(scales).mul_(step), torch.cat(offsets)], -1)
    if not math.isfinite(peak := float(torch.stack(numbers.aminmax()).abs().max())):
        raise OverflowError("A scale is NaN or infinite.")
    factor = 2.0 ** max(math.frexp(peak)[1] - _LARGEST_EXPONENT, -126)
    halves = _by_panel(numbers.div_(factor).half())
    panels[..., _NIBBLE_BYTES:].view(torch.float16).view(halves.shape).copy_(halves)
    header[:16].view(torch.int8).copy_((levels / step).round())
    header[16:20].view(torch.float32).fill_(factor)
    if order is not None:
        order.copy_(piece.order)  # type: ignore[arg-type]


def quantize_block4(weight: Tensor, stored: Tensor, tokens: Tensor | None, reorders: bool) -> None:
    """Plain rounding, for timings and tests. A model gets these blocks only from a checkpoint."""
    padded = round_up(weight.shape[1], BLOCK)
    order = torch.arange(padded, device="cpu") if reorders else None

    def rounded(rows: Tensor) -> Blocks:
        values = functional.pad(rows.float(), (0, padded - rows.shape[1])).view(
            len(rows), -1, BLOCK
        )
        least, most = values.aminmax(dim=-1)
        scales = ((most - least) / 15).clamp_(min=1e-30)
        codes = ((values - least[..., None]) / scales[..., None]).round_().byte()
        return Blocks(paired(codes.flatten(1)), scales, least + 8 * scales, order=order)

    store_blocks(map(rounded, weight.split(8 * PANEL)), stored)


def prepare_block4(stored: Tensor, tokens: Tensor) -> Rounded:
    """The tokens as they are, since the core's rounding is only noise that it pays for speed."""
    return tokens, tokens.new_ones(())


def multiply_block4(stored: Tensor, tokens: Rounded, reorders: bool) -> Tensor:
    """fp32 [tokens, outputs], with the outputs padded to whole panels."""
    values, _ = tokens
    pieces = _float_pieces(stored, values.shape[1], reorders)
    return torch.cat([functional.linear(values, each) for each in pieces], 1)


def dequantize_block4(stored: Tensor, outputs: int, inputs: int, reorders: bool) -> Tensor:
    return torch.cat(list(_float_pieces(stored, inputs, reorders)))[:outputs]


def _float_pieces(stored: Tensor, inputs: int, reorders: bool) -> Iterable[Tensor]:
    header, order, panels = _parts(stored, ceil_div(inputs, BLOCK), reorders)
    levels, factor = tuple(header[:16].view(torch.int8).tolist()), header[16:20].view(torch.float32)
    for some in panels.split(PANEL):
        words = some[..., :_NIBBLE_BYTES].view(torch.int32).unflatten(2, (_WORDS, PANEL))
        halves = some[..., _NIBBLE_BYTES:].view(torch.float16).unflatten(2, (2, PANEL))
        nibbles, numbers = (each.permute(0, 3, 1, 2).flatten(0, 1) for each in (words, halves))
        scales, offsets = (numbers.float() * factor).unbind(-1)
        blocks = Blocks(nibbles.contiguous().view(torch.uint8), scales, offsets, levels, order)
        yield blocks.floats()[:, :inputs]


def _by_panel(values: Tensor) -> Tensor:
    """[rows, blocks, n] to a view of [panels, blocks, n, 32]."""
    if missing := -len(values) % PANEL:
        values = functional.pad(values, (0, 0, 0, 0, 0, missing))
    return values.unflatten(0, (-1, PANEL)).permute(0, 2, 3, 1)


def _parts(stored: Tensor, blocks: int, reorders: bool) -> tuple[Tensor, Tensor | None, Tensor]:
    """Views of the first line, of the inputs' order, and of [panels, blocks, bytes]."""
    end = 1 + reorders * blocks * _ORDER_LINES
    order = stored[1:end].flatten().view(torch.int32) if reorders else None
    return stored[0, 0], order, stored[end:].view(-1, blocks, _BLOCK_BYTES)
