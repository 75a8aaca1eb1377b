"""A tensor in a checkpoint, which is read only when it is needed, and then some rows at a time."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_ahsd.kernels.block4_format import Blocks, store_blocks
from hf_ahsd.kernels.formats import FORMATS
from hf_ahsd.kernels.int8_format import PANEL
from hf_ahsd.kernels.products import empty_weights
from hf_ahsd.quantize.checks import check_finite
from hf_ahsd.quantize.weight import stored_shape
from hf_ahsd.support.arithmetic import round_up

_WEIGHTS_AT_ONCE = 2**21

Rows = Blocks | Tensor
#: Gives rows by their numbers, which count through all dimensions but the last.
Read = Callable[[Tensor], Rows]


@dataclass(frozen=True)
class Stored:
    #: As the file has it, for messages.
    name: str
    shape: tuple[int, ...]
    #: What it maps or decodes is freed with its result.
    open: Callable[[], Read]
    is_quantized: bool = True
    #: Whether its rows are outputs, even if the model's layer holds its weights the other way.
    has_outputs_first: bool = True

    @classmethod
    def whole(
        cls, name: str, shape: Sequence[int], load: Callable[[], Rows], **traits: bool
    ) -> "Stored":
        """One that is decoded all at once."""

        def open_all() -> Read:
            if isinstance(rows := load(), Blocks):
                return rows.rows
            return rows.reshape(-1, *rows.shape[-1:]).__getitem__

        return cls(name, tuple(shape), open_all, **traits)

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    def floats(self, dtype: torch.dtype | None = None) -> Tensor:
        """A copy, by default in the dtype in which it is decoded."""
        result, read = None, self.open()
        for numbers in self._pieces(0, self.rows):
            piece = as_floats(read(numbers))
            if result is None:
                result = piece.new_empty(self.rows, *self.shape[-1:], dtype=dtype or piece.dtype)
            result[numbers[0] : numbers[-1] + 1] = piece
        return torch.empty(self.shape, dtype=dtype) if result is None else result.view(self.shape)

    def panels(self, keeps_blocks: bool) -> Tensor:
        """Its bytes in one of the core's formats."""
        read = self.open()
        if keeps_blocks and isinstance(first := read(torch.arange(1)), Blocks):
            try:
                return self._in_blocks(
                    read, "block4" if first.order is None else "reordered block4"
                )
            except _Unlike:
                pass
        return self._in_int8(read)

    def _in_blocks(self, read: Read, format: str) -> Tensor:
        def alike(pieces: Iterator[Rows]) -> Iterator[Blocks]:
            first = None
            for piece in pieces:
                if not isinstance(piece, Blocks) or not piece.fits(first := first or piece):
                    raise _Unlike
                if (piece.order is None) != (format == "block4"):
                    raise _Unlike
                yield piece

        stored = empty_weights(stored_shape(self.shape, format), torch.uint8)
        for own, pieces in self._matrices(stored):
            try:
                store_blocks(alike(map(read, pieces)), own)
            except OverflowError:
                raise ValueError(f"The tensor {self.name} holds NaN or infinity.") from None
        return stored

    def _in_int8(self, read: Read) -> Tensor:
        stored = empty_weights(stored_shape(self.shape, "int8"), torch.uint8)
        for own, pieces in self._matrices(stored):
            for numbers, panels in zip(pieces, own.split(self._step // PANEL), strict=True):
                check_finite(self.name, floats := as_floats(read(numbers)).float().contiguous())
                FORMATS["int8"].quantize(floats, panels, None)
        return stored

    def _matrices(self, stored: Tensor) -> Iterator[tuple[Tensor, Sequence[Tensor]]]:
        """Each expert's bytes, and the numbers of its rows in pieces."""
        outputs = self.shape[-2]
        for at, own in enumerate(stored if len(self.shape) == 3 else stored[None]):
            yield own, self._pieces(at * outputs, (at + 1) * outputs)

    @property
    def _step(self) -> int:
        return round_up(_WEIGHTS_AT_ONCE // max(math.prod(self.shape[-1:]), 1) + 1, PANEL)

    def _pieces(self, start: int, end: int) -> Sequence[Tensor]:
        return torch.arange(start, end).split(self._step) if start < end else ()


class _Unlike(Exception):
    """A matrix was joined from parts whose blocks cannot share a format."""


def as_floats(rows: Rows) -> Tensor:
    return rows.floats() if isinstance(rows, Blocks) else rows


def row_numbers(sources: Sequence[Stored]) -> list[Tensor]:
    """A stand-in for each, with one column. Whatever moves its rows shows where they would go."""
    numbers = torch.arange(sum(each.rows for each in sources)).split([x.rows for x in sources])
    return [own.view(*each.shape[:-1], 1) for own, each in zip(numbers, sources, strict=True)]


def rearranged(sources: Sequence[Stored], numbers: Tensor) -> Stored:
    """The rows of these tensors, as `numbers` has them. They need not be decoded for that."""
    starts = torch.tensor([0, *itertools.accumulate(each.rows for each in sources)])

    def open_all() -> Read:
        opened = functools.lru_cache(3)(lambda owner: sources[owner].open())

        def read(rows: Tensor) -> Rows:
            wanted = numbers.flatten()[rows]
            owners, places = (torch.searchsorted(starts, wanted, right=True) - 1).sort(stable=True)
            parts = [
                opened(owner)(wanted[places[owners == owner]] - starts[owner])
                for owner in owners.unique().tolist()
            ]
            return _joined(parts, places.argsort()) if parts[1:] else parts[0]

        return read

    name, shape = sources[0].name, (*numbers.shape[:-1], sources[0].shape[-1])
    is_quantized = any(each.is_quantized for each in sources)
    return Stored(name, shape, open_all, is_quantized, sources[0].has_outputs_first)


def _joined(parts: Sequence[Rows], order: Tensor) -> Rows:
    blocks = [each for each in parts if isinstance(each, Blocks)]
    if len(blocks) < len(parts) or not all(map(blocks[0].fits, blocks)):
        return torch.cat([as_floats(each) for each in parts])[order]
    nibbles, scales, offsets = (
        torch.cat(each) for each in zip(*(x[:3] for x in blocks), strict=True)
    )
    return blocks[0]._replace(nibbles=nibbles, scales=scales, offsets=offsets).rows(order)
