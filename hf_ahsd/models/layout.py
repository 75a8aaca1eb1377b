"""Lays ragged rows and their trees of guesses out as one padded block under one mask."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from hf_ahsd.models.cache import Lane, Path, Placement


class Entry(NamedTuple):
    """What one row adds to its lane in one pass. Parents come before their children."""

    lane: Lane
    committed: Sequence[int]
    guesses: Sequence[Path]


@dataclass
class Block:
    """The inputs of one pass. Rows are padded on the left, so their outputs line up."""

    tokens: Tensor  # [rows, width]
    positions: Tensor  # [rows, width]
    placement: Placement
    _trunk_end: Tensor  # [rows, width]: each token sees the committed cells before this one
    _ancestors: Tensor  # [n, 4]: row, column, cell and position of each guess that a token sees

    def mask(self, dtype: torch.dtype, window: int | None = None) -> Tensor:
        """[rows, 1, width, span]. Additive, because eager attention misreads a boolean mask."""
        cells = torch.arange(self.placement.span, device=self.tokens.device)
        visible = cells < self._trunk_end[..., None]
        rows, columns, guess_cells, guess_positions = self._ancestors.unbind(1)
        if window is None:
            visible[rows, columns, guess_cells] = True
        else:
            horizon = self.positions - window
            visible &= cells > horizon[..., None]
            visible[rows, columns, guess_cells] = guess_positions > horizon[rows, columns]
        mask = torch.zeros_like(visible, dtype=dtype)
        return mask.masked_fill_(~visible, torch.finfo(dtype).min)[:, None]


def lay_out(entries: Sequence[Entry], device: torch.device) -> Block:
    """Give each new token a cell in its lane, and build the block. Entries are in slot order."""
    width = max(len(entry.committed) + len(entry.guesses) for entry in entries)
    grid = []  # token, position, cell and trunk end, by row and column
    ancestors = []
    for row, (lane, committed, guesses) in enumerate(entries):
        # Padding attends to the first cell: a fully masked row would give NaN.
        line = [(0, 0, -1, 1)] * (width - len(committed) - len(guesses))
        line += [(token, at, at, at + 1) for at, token in enumerate(committed, lane.length)]
        lane.length += len(committed)
        for path in guesses:
            cell = lane.guesses[path] = lane.end
            ancestors += [
                (row, len(line), lane.guesses[path[: depth + 1]], lane.length + depth)
                for depth in range(len(path))
            ]
            line.append((path[-1], lane.length + len(path) - 1, cell, lane.length))
        grid.append(line)

    tokens, positions, cells, trunk_end = (
        torch.tensor(grid).permute(2, 0, 1).contiguous().to(device)
    )
    lanes = [entry.lane for entry in entries]
    span = max(lane.end for lane in lanes)
    placement = Placement([lane.slot for lane in lanes], cells, span, padded=len(lanes) > 1)
    seen = torch.tensor(ancestors, dtype=torch.long).view(-1, 4).to(device)
    return Block(tokens, positions, placement, trunk_end, seen)
