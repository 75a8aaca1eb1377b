"""Lays ragged rows and their draft trees out as one padded block under one mask."""

import array
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from hf_ahsd.models.cache import Guess, Lane, LaneCache, Placement
from hf_ahsd.tree import ROOT

POSITION_SHIFT = "position shift"
# Masked passes read a round number of cells, so that shapes recur and kernels keep their plans.
_CPU_SPAN_STEP, _ACCELERATOR_SPAN_STEP = 16, 64


class Entry(NamedTuple):
    """What one row adds to its lane in one pass: committed tokens, then nodes of its tree."""

    lane: Lane
    committed: Sequence[int]
    nodes: Sequence[int]


class _Guesses(NamedTuple):
    """The draft nodes in the lanes. Rows with fewer are padded with a cell past the span."""

    cells: Tensor  # [rows, guesses]
    positions: Tensor  # [rows, guesses]
    seen: Tensor  # [rows, width, guesses]: whether the token descends from the guess


@dataclass
class Block:
    """The inputs of one pass. Rows are padded on the left, so their outputs line up."""

    tokens: Tensor  # [rows, width]
    positions: Tensor  # [rows, width]
    placement: Placement
    #: Whether it is one row's first tokens, or one token that sees all of its lane.
    is_causal: bool
    _trunk_end: Tensor  # [rows, width]: each token sees the committed cells before this one
    _guesses: _Guesses | None

    def model_positions(self, cache: LaneCache) -> Tensor:
        """`position_ids`. An image or the caller may have shifted them, along several axes."""
        if not cache.has_attached(POSITION_SHIFT):
            return self.positions
        shifts = cache.attached(POSITION_SHIFT, self.placement).movedim(0, -1)
        return (self.positions + shifts[..., None]).clamp_(min=0)

    def needs_mask(self, window: int | None) -> bool:
        """Without one, attention can use the fastest kernels."""
        return not self.is_causal or (window is not None and window < self.placement.span)

    def folded_mask(self, dtype: torch.dtype, window: int | None, groups: int) -> Tensor | None:
        """As `attend` needs it for `groups` heads to a key head, made once for all layers."""
        return self.mask(dtype, window).repeat(1, 1, groups, 1) if self.needs_mask(window) else None

    def mask(self, dtype: torch.dtype, window: int | None = None) -> Tensor:
        """[rows, 1, width, span]. Additive, because eager attention misreads a boolean mask."""
        span, guesses = self.placement.span, self._guesses
        cells = torch.arange(span + 1, device=self.tokens.device)
        visible = cells < self._trunk_end[..., None]
        if guesses is not None:
            visible.scatter_(2, guesses.cells[:, None].expand_as(guesses.seen), guesses.seen)
        if window is not None:
            positions = cells.repeat(len(visible), 1)
            if guesses is not None:
                positions.scatter_(1, guesses.cells, guesses.positions)
            visible &= positions[:, None] > self.positions[..., None] - window
        hidden = ~visible[:, None, :, :span]
        mask = torch.zeros(hidden.shape, dtype=dtype, device=hidden.device)
        return mask.masked_fill_(hidden, torch.finfo(dtype).min)


def lay_out(entries: Sequence[Entry], cache: LaneCache, device: torch.device) -> Block:
    """Give each new token a cell in its lane, and build the block. Entries are in slot order."""
    width = max(len(entry.committed) + len(entry.nodes) for entry in entries)
    grid = [place for entry in entries for place in _place_tokens(entry, width)]
    lanes = [entry.lane for entry in entries]
    end, count = max(lane.end for lane in lanes), max(len(lane.guesses) for lane in lanes)
    is_chain = len(lanes) == 1 and all(g.cell == g.position for g in lanes[0].guesses.values())
    is_causal = is_chain and width in (1, end)
    step = _CPU_SPAN_STEP if device.type == "cpu" else _ACCELERATOR_SPAN_STEP
    span = end if is_causal else -(-end // step) * step

    places, seen = [], bytearray()
    for lane, _, nodes in entries:
        places += [number for guess in lane.guesses.values() for number in guess[:2]]
        places += (span, 0) * (count - len(lane.guesses))
        seen += bytes(count * (width - len(nodes)))
        seen += b"".join(lane.guesses[node].ancestry.ljust(count, b"\0") for node in nodes)
    slots = [lane.slot for lane in lanes]
    numbers = [*zip(*grid, strict=True), slots, places, cache.take_moves()]
    *planes, slot_index, spots, moves, flags = _upload(numbers, seen, device)
    cache.move(moves)

    tokens, positions, cells, trunk_end = (plane.view(len(lanes), width) for plane in planes)
    placement = Placement(slots, slot_index, cells, span, end - width if len(lanes) == 1 else None)
    guesses = None
    if count:
        by_row = spots.view(len(lanes), count, 2).unbind(2)
        guesses = _Guesses(by_row[0], by_row[1], flags.view(len(lanes), width, count))
    return Block(tokens, positions, placement, is_causal, trunk_end, guesses)


def _place_tokens(entry: Entry, width: int) -> list[tuple[int, int, int, int]]:
    """The token, position, cell and trunk end of each column."""
    lane, committed, nodes = entry
    # Padding attends to the first cell: a fully masked row would give NaN.
    line = [(0, 0, -1, 1)] * (width - len(committed) - len(nodes))
    line += [(token, at, at, at + 1) for at, token in enumerate(committed, lane.length)]
    lane.length += len(committed)
    for node in nodes:
        parent, position = lane.tree.parents[node], lane.length + lane.tree.depths[node] - 1
        line.append((lane.tree.tokens[node], position, lane.end, lane.length))
        ancestry = b"" if parent == ROOT else lane.guesses[parent].ancestry
        lane.guesses[node] = Guess(
            lane.end, position, ancestry.ljust(len(lane.guesses), b"\0") + b"\1"
        )
    return line


def _upload(
    numbers: Sequence[Sequence[int]], flags: bytearray, device: torch.device
) -> list[Tensor]:
    """A tensor for each list and one for the flags, in one transfer."""
    packed = bytearray(array.array("q", itertools.chain.from_iterable(numbers)))
    uploaded = torch.frombuffer(packed + flags, dtype=torch.uint8).to(device)
    lists = uploaded[: len(packed)].view(torch.int64).split([len(each) for each in numbers])
    return [*lists, uploaded[len(packed) :].view(torch.bool)]
