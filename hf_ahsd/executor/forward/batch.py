"""Pads the rows of a pass into one rectangle with a mask, for any forward that runs in torch."""

import array
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from hf_ahsd.executor.kv.cache import POSITION_SHIFT
from hf_ahsd.executor.kv.dense import DenseCache, Placement
from hf_ahsd.executor.kv.layout import Line, TokenPlace
from hf_ahsd.kernels.cache_specs import Features
from hf_ahsd.support.arithmetic import round_up

# Masked passes read a round number of cells, so that shapes recur and kernels keep their plans.
_CPU_SPAN_STEP, _ACCELERATOR_SPAN_STEP = 16, 64


# Padding attends to the first cell: a fully masked row would give NaN.
_PADDING = TokenPlace(token=0, position=0, cell=-1, trunk_end=1)


class _Guesses(NamedTuple):
    """The draft nodes in the slots. Rows with fewer are padded with a cell past the span."""

    cells: Tensor  # [rows, guesses]
    positions: Tensor  # [rows, guesses]
    seen: Tensor  # [rows, width, guesses]: whether the token descends from the guess


class _Window(NamedTuple):
    """The buffers of layers that have dropped the start of some row."""

    first_cells: Tensor  # [rows, 1]
    placement: Placement


@dataclass
class ForwardBatch:
    """The inputs of one pass. Rows are padded on the left, so their outputs line up."""

    tokens: Tensor  # [rows, width]
    positions: Tensor  # [rows, width]
    placement: Placement
    #: Whether it is one row's first tokens, or one token that sees all of its slot.
    is_causal: bool
    _trunk_end: Tensor  # [rows, width]: each token sees the committed cells before this one
    _guesses: _Guesses | None
    _windows: dict[int | None, _Window]

    def placement_in(self, window: int | None) -> Placement:
        return self._windows[window].placement if window in self._windows else self.placement

    def model_positions(self, cache: DenseCache) -> Tensor:
        """`position_ids`. An image or the caller may have shifted them, along several axes."""
        if POSITION_SHIFT not in cache.attached:
            return self.positions
        shifts = self.placement.rows_of(cache.attached[POSITION_SHIFT]).movedim(0, -1)
        return (self.positions + shifts[..., None]).clamp_(min=0)

    def needs_mask(self, window: int | None) -> bool:
        """Whether the pass needs a mask. Without one, attention can use the fastest kernels."""
        return not self.is_causal or (window is not None and window < self.placement.span)

    def mask(self, dtype: torch.dtype, window: int | None = None) -> Tensor:
        """[rows, 1, width, span]. Additive, because eager attention misreads a boolean mask."""
        span, guesses = self.placement_in(window).span, self._guesses
        trunk_end, own_positions = self._trunk_end, self.positions
        if window in self._windows:  # everything counts from the first cell that is kept
            first = self._windows[window].first_cells
            trunk_end, own_positions = (trunk_end - first).clamp(min=1), own_positions - first
            if guesses is not None:
                cells = (guesses.cells - first).clamp(max=span)
                guesses = _Guesses(cells, guesses.positions - first, guesses.seen)
        cells = torch.arange(span + 1, device=self.tokens.device)
        visible = cells < trunk_end[..., None]
        if guesses is not None:
            visible.scatter_(2, guesses.cells[:, None].expand_as(guesses.seen), guesses.seen)
        if window is not None:
            positions = cells.repeat(len(visible), 1)
            if guesses is not None:
                positions.scatter_(1, guesses.cells, guesses.positions)
            visible &= positions[:, None] > own_positions[..., None] - window
        hidden = ~visible[:, None, :, :span]
        mask = torch.zeros(hidden.shape, dtype=dtype, device=hidden.device)
        return mask.masked_fill_(hidden, torch.finfo(dtype).min)


class PaddedForward:
    """The base of every forward in torch, whose passes are rectangles."""

    device: torch.device

    def new_cache(self, slots: int, features: Features | None) -> DenseCache:
        return DenseCache(slots, features=features)

    def __call__(self, lines: Sequence[Line], cache: DenseCache) -> Sequence[Tensor]:
        outputs = max(1, *(line.outputs for line in lines))
        logits = self.run_batch(_pad(lines, cache, self.device), cache, outputs)
        return [rows[outputs - line.outputs :] for rows, line in zip(logits, lines, strict=True)]

    def run_batch(self, batch: ForwardBatch, cache: DenseCache, outputs: int) -> Tensor:
        """The logits of the batch's last `outputs` columns: [rows, outputs, vocabulary]."""
        raise NotImplementedError


def _pad(lines: Sequence[Line], cache: DenseCache, device: torch.device) -> ForwardBatch:
    width = max(len(line.places) for line in lines)
    grid = [at for _, places, _ in lines for at in (*[_PADDING] * (width - len(places)), *places)]
    slots = [cache.slot(line.slot.row) for line in lines]
    for slot in slots:
        slot.written = max(slot.written, slot.end)
    end, count = max(slot.end for slot in slots), max(len(slot.guesses) for slot in slots)
    is_chain = len(slots) == 1 and all(g.cell == g.position for g in slots[0].guesses.values())
    is_causal = is_chain and width in (1, end)
    step = _CPU_SPAN_STEP if device.type == "cpu" else _ACCELERATOR_SPAN_STEP
    span = end if is_causal else round_up(end, step)

    places = []
    for slot in slots:
        places += [number for guess in slot.guesses.values() for number in guess[:2]]
        places += (span, 0) * (count - len(slot.guesses))
    *columns, ancestries = zip(*grid, strict=True)
    seen = bytearray().join(ancestry.ljust(count, b"\0") for ancestry in ancestries)
    indices = [slot.index for slot in slots]
    moved = [each for each in cache.windows if any(slot.first_cell(each) for slot in slots)]
    firsts = [slot.first_cell(window) for window in moved for slot in slots]
    numbers = [*columns, indices, places, firsts, cache.take_moves()]
    *planes, slot_index, spots, first_cells, moves, flags = _upload(numbers, seen, device)
    cache.move(moves)

    tokens, positions, cells, trunk_end = (plane.view(len(slots), width) for plane in planes)
    placement = Placement(indices, slot_index, cells, span, None if slots[1:] else end - width)
    guesses = None
    if count:
        by_row = spots.view(len(slots), count, 2).unbind(2)
        guesses = _Guesses(by_row[0], by_row[1], flags.view(len(slots), width, count))
    windows = {}
    for window, first in zip(moved, first_cells.view(len(moved), len(slots), 1), strict=True):
        own_end = max(slot.end - slot.first_cell(window) for slot in slots)
        own_cells, start = (cells - first).clamp(min=-1), None if slots[1:] else own_end - width
        own = Placement(indices, slot_index, own_cells, round_up(own_end, step), start)
        windows[window] = _Window(first, own)
    return ForwardBatch(tokens, positions, placement, is_causal, trunk_end, guesses, windows)


def _upload(numbers: list[Sequence[int]], flags: bytearray, device: torch.device) -> list[Tensor]:
    """A tensor for each list and one for the flags, in one transfer."""
    packed = bytearray(array.array("q", itertools.chain.from_iterable(numbers)))
    uploaded = torch.frombuffer(packed + flags, dtype=torch.uint8).to(device)
    lists = uploaded[: len(packed)].view(torch.int64).split([len(each) for each in numbers])
    return [*lists, uploaded[len(packed) :].view(torch.bool)]
