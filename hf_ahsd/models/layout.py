"""Gives a pass's tokens their cells, and pads them into one block for a forward in torch."""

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


class Place(NamedTuple):
    token: int
    position: int
    cell: int
    #: The token sees the committed cells before this one.
    trunk_end: int
    #: For a guess, as in `Guess`.
    ancestry: bytes = b""


# Padding attends to the first cell: a fully masked row would give NaN.
_PADDING = Place(token=0, position=0, cell=-1, trunk_end=1)


class Line(NamedTuple):
    """One row's tokens in a pass. The last `outputs` of them need logits."""

    lane: Lane
    places: Sequence[Place]
    outputs: int

    def with_tokens_below(self, limit: int) -> "Line":
        places = [place._replace(token=min(place.token, limit - 1)) for place in self.places]
        return self._replace(places=places)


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


class PaddedForward:
    """The base of every forward in torch, whose passes are rectangles."""

    device: torch.device

    def __call__(self, lines: Sequence[Line], cache: LaneCache) -> Sequence[Tensor]:
        outputs = max(1, *(line.outputs for line in lines))
        logits = self.run_block(_pad(lines, cache, self.device), cache, outputs)
        return [rows[outputs - line.outputs :] for rows, line in zip(logits, lines, strict=True)]

    def run_block(self, block: Block, cache: LaneCache, outputs: int) -> Tensor:
        """The logits of the block's last `outputs` columns: [rows, outputs, vocabulary]."""
        raise NotImplementedError


def place_tokens(entry: Entry, wants_logits: bool) -> Line:
    """Give each new token a cell in its lane."""
    lane, committed, nodes = entry
    places = [Place(token, at, at, at + 1) for at, token in enumerate(committed, lane.length)]
    lane.length += len(committed)
    for node in nodes:
        parent, position = lane.tree.parents[node], lane.length + lane.tree.depths[node] - 1
        above = b"" if parent == ROOT else lane.guesses[parent].ancestry
        ancestry = above.ljust(len(lane.guesses), b"\0") + b"\1"
        places.append(Place(lane.tree.tokens[node], position, lane.end, lane.length, ancestry))
        lane.guesses[node] = Guess(lane.end, position, ancestry)
    return Line(lane, places, bool(committed) + len(nodes) if wants_logits else 0)


def _pad(lines: Sequence[Line], cache: LaneCache, device: torch.device) -> Block:
    width = max(len(line.places) for line in lines)
    grid = [at for _, places, _ in lines for at in (*[_PADDING] * (width - len(places)), *places)]
    lanes = [line.lane for line in lines]
    end, count = max(lane.end for lane in lanes), max(len(lane.guesses) for lane in lanes)
    is_chain = len(lanes) == 1 and all(g.cell == g.position for g in lanes[0].guesses.values())
    is_causal = is_chain and width in (1, end)
    step = _CPU_SPAN_STEP if device.type == "cpu" else _ACCELERATOR_SPAN_STEP
    span = end if is_causal else -(-end // step) * step

    places = []
    for lane in lanes:
        places += [number for guess in lane.guesses.values() for number in guess[:2]]
        places += (span, 0) * (count - len(lane.guesses))
    *columns, ancestries = zip(*grid, strict=True)
    seen = bytearray().join(ancestry.ljust(count, b"\0") for ancestry in ancestries)
    slots = [lane.slot for lane in lanes]
    numbers = [*columns, slots, places, cache.take_moves()]
    *planes, slot_index, spots, moves, flags = _upload(numbers, seen, device)
    cache.move(moves)

    tokens, positions, cells, trunk_end = (plane.view(len(lanes), width) for plane in planes)
    placement = Placement(slots, slot_index, cells, span, end - width if len(lanes) == 1 else None)
    guesses = None
    if count:
        by_row = spots.view(len(lanes), count, 2).unbind(2)
        guesses = _Guesses(by_row[0], by_row[1], flags.view(len(lanes), width, count))
    return Block(tokens, positions, placement, is_causal, trunk_end, guesses)


def _upload(
    numbers: Sequence[Sequence[int]], flags: bytearray, device: torch.device
) -> list[Tensor]:
    """A tensor for each list and one for the flags, in one transfer."""
    packed = bytearray(array.array("q", itertools.chain.from_iterable(numbers)))
    uploaded = torch.frombuffer(packed + flags, dtype=torch.uint8).to(device)
    lists = uploaded[: len(packed)].view(torch.int64).split([len(each) for each in numbers])
    return [*lists, uploaded[len(packed) :].view(torch.bool)]
