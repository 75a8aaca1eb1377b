"""Pads the rows of a pass into one rectangle with a mask, for any forward that runs in torch."""

import array
import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hf_ahsd.executor.kv.cache import POSITION_SHIFT
from hf_ahsd.executor.kv.dense import DenseCache, DenseSlot, Placement
from hf_ahsd.executor.kv.layout import Line, TokenPlace
from hf_ahsd.kernels.cache_specs import Features
from hf_ahsd.support.arithmetic import round_up
from hf_ahsd.support.devices import upload

# Masked passes read a round number of cells, so that shapes recur and kernels keep their plans.
_CPU_SPAN_STEP, _ACCELERATOR_SPAN_STEP = 16, 64


# Padding attends to the first cell: a fully masked row would give NaN.
PADDING = TokenPlace(token=0, position=0, cell=-1, trunk_end=1)


class Guesses(NamedTuple):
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
    _guesses: Guesses | None
    _windows: dict[int | None, _Window]
    #: For a head: [rows, tokens, hidden], padded on the left.
    states: Tensor | None = None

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
                guesses = Guesses(cells, guesses.positions - first, guesses.seen)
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
    """The base of every forward in torch, whose passes are rectangles.

    Only `run_batch` is ever compiled. So it must not wait for the device, or read the lines.
    """

    device: torch.device
    #: How many tokens end every line that is not a prompt's, and alone have outputs.
    block_size = 0

    def new_cache(self, slots: int, features: Features | None) -> DenseCache:
        return DenseCache(slots, features=features)

    def __call__(self, lines: Sequence[Line], cache: DenseCache) -> Sequence[Tensor]:
        outputs = max(1, *(line.outputs for line in lines))
        with self.uncompiled(sum(len(line.places) for line in lines)):
            states, batch = self.states_for(lines, cache), _pad(lines, cache, self.device)
            if states is not None:
                batch.states = pad_sequence(states, batch_first=True, padding_side="left")
            return self.by_line(self.run_batch(batch, cache, outputs), lines)

    def uncompiled(self, tokens: int) -> contextlib.AbstractContextManager[object]:
        """What surrounds a pass over this many tokens, and could not be compiled."""
        return contextlib.nullcontext()

    def states_for(self, lines: Sequence[Line], cache: DenseCache) -> list[Tensor] | None:
        """Each line's part of the batch's `states`."""
        return None

    def run_batch(self, batch: ForwardBatch, cache: DenseCache, outputs: int) -> Tensor:
        """The logits of the batch's last `outputs` columns: [rows, outputs, vocabulary]."""
        raise NotImplementedError

    def by_line(self, results: Tensor, lines: Sequence[Line]) -> list[Tensor]:
        """Each line's own part of what `run_batch` gave for these lines."""
        columns = results.shape[1]
        return [results[at, columns - line.outputs :] for at, line in enumerate(lines)]


class Layout(NamedTuple):
    """A pass as flat lists on the host, with its rows padded to one width."""

    #: The tokens, their positions, their cells, and where their trunks end.
    planes: list[Sequence[int]]
    #: The cell and the position of each guess.
    guesses: list[int]
    #: For each token, a flag for each guess.
    seen: bytearray

    @classmethod
    def of(cls, lines: Sequence[Line | None], width: int, guesses: int, span: int) -> "Layout":
        """A row with no line is all padding."""
        grid: list[TokenPlace] = []
        spots: list[int] = []
        for line in lines:
            places, own = (line.places, line.slot.guesses.values()) if line else ((), ())
            grid += [PADDING] * (width - len(places))
            grid += places
            spots += [number for guess in own for number in guess[:2]]
            spots += (span, 0) * (guesses - len(own))
        *planes, ancestries = zip(*grid, strict=True)
        return cls(
            list(planes), spots, bytearray().join(x.ljust(guesses, b"\0") for x in ancestries)
        )


def written_slots(lines: Sequence[Line], cache: DenseCache) -> list[DenseSlot]:
    """The lines' slots, which from now on count the lines' cells as written."""
    slots = [cache.slot(line.slot.row) for line in lines]
    for slot in slots:
        slot.written = max(slot.written, slot.end)
    return slots


def _pad(lines: Sequence[Line], cache: DenseCache, device: torch.device) -> ForwardBatch:
    width, slots = max(len(line.places) for line in lines), written_slots(lines, cache)
    end, count = max(slot.end for slot in slots), max(len(slot.guesses) for slot in slots)
    is_chain = len(slots) == 1 and all(g.cell == g.position for g in slots[0].guesses.values())
    is_causal = is_chain and width in (1, end)
    step = _CPU_SPAN_STEP if device.type == "cpu" else _ACCELERATOR_SPAN_STEP
    span = end if is_causal else round_up(end, step)

    columns, places, seen = Layout.of(lines, width, count, span)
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
        guesses = Guesses(by_row[0], by_row[1], flags.view(len(slots), width, count))
    windows = {}
    for window, first in zip(moved, first_cells.view(len(moved), len(slots), 1), strict=True):
        own_end = max(slot.end - slot.first_cell(window) for slot in slots)
        own_cells, start = (cells - first).clamp(min=-1), None if slots[1:] else own_end - width
        own = Placement(indices, slot_index, own_cells, round_up(own_end, step), start)
        windows[window] = _Window(first, own)
    return ForwardBatch(tokens, positions, placement, is_causal, trunk_end, guesses, windows)


def _upload(numbers: list[Sequence[int]], flags: bytearray, device: torch.device) -> list[Tensor]:
    """A tensor for each list and one for the flags."""
    packed, uploaded_flags = upload_together(numbers, flags, device)
    return [*packed.split([len(each) for each in numbers]), uploaded_flags]


def upload_together(
    numbers: Sequence[Sequence[int]], flags: bytearray, device: torch.device
) -> tuple[Tensor, Tensor]:
    """All the numbers end to end, and the flags, in one transfer."""
    packed = bytearray(array.array("q", itertools.chain.from_iterable(numbers)))
    uploaded = upload(torch.frombuffer(packed + flags, dtype=torch.uint8), device)
    return uploaded[: len(packed)].view(torch.int64), uploaded[len(packed) :].view(torch.bool)
