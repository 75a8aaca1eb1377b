"""Lays ragged rows and their draft trees out as one padded block under one mask."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from hf_ahsd.models.cache import Guess, Lane, LaneCache, Placement
from hf_ahsd.tree import ROOT

POSITION_SHIFT = "position shift"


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
    _trunk_end: Tensor  # [rows, width]: each token sees the committed cells before this one
    _guesses: _Guesses | None

    def model_positions(self, cache: LaneCache) -> Tensor:
        """`position_ids`. An image or the caller may have shifted them, along several axes."""
        if not cache.has_attached(POSITION_SHIFT):
            return self.positions
        shifts = cache.attached(POSITION_SHIFT, self.placement).movedim(0, -1)
        return (self.positions + shifts[..., None]).clamp_(min=0)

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


def lay_out(entries: Sequence[Entry], device: torch.device) -> Block:
    """Give each new token a cell in its lane, and build the block. Entries are in slot order."""
    width = max(len(entry.committed) + len(entry.nodes) for entry in entries)
    grid = []  # token, position, cell and trunk end, by row and column
    for lane, committed, nodes in entries:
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
        grid.append(line)

    tokens, positions, cells, trunk_end = (
        torch.tensor(grid).permute(2, 0, 1).contiguous().to(device)
    )
    lanes = [entry.lane for entry in entries]
    span = max(lane.end for lane in lanes)
    placement = Placement([lane.slot for lane in lanes], cells, span, padded=len(lanes) > 1)
    guesses = _gather_guesses(entries, width, span, device)
    return Block(tokens, positions, placement, trunk_end, guesses)


def _gather_guesses(
    entries: Sequence[Entry], width: int, span: int, device: torch.device
) -> _Guesses | None:
    if not (count := max(len(entry.lane.guesses) for entry in entries)):
        return None
    places, seen = [], bytearray()
    for lane, _, nodes in entries:
        padding = count - len(lane.guesses)
        places.append([guess[:2] for guess in lane.guesses.values()] + [(span, 0)] * padding)
        seen += bytes(count * (width - len(nodes)))
        seen += b"".join(lane.guesses[node].ancestry.ljust(count, b"\0") for node in nodes)
    cells, positions = torch.tensor(places).to(device).unbind(2)
    flags = torch.frombuffer(seen, dtype=torch.bool).view(len(entries), width, count)
    return _Guesses(cells, positions, flags.to(device))
