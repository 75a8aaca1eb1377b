"""A key-value cache in which every row has its own length and can hold a tree of guesses."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from hf_ahsd.tree import ROOT, DraftTree

_SPARE_CELLS = 64  # two blocks of the default size, so that short texts seldom grow their buffers


class Guess(NamedTuple):
    """A node of the draft tree that has been read."""

    cell: int
    position: int
    #: A flag for each of the lane's guesses up to this one: whether this one descends from it.
    ancestry: bytes


@dataclass
class Lane:
    """One row's share of the cache.

    The first `length` cells hold committed tokens, each at the cell of its position. Guesses
    follow in the order they were read, so their cells and positions differ.
    """

    slot: int
    length: int = 0
    tree: DraftTree = field(default_factory=DraftTree)
    guesses: dict[int, Guess] = field(default_factory=dict)

    @property
    def end(self) -> int:
        return self.length + len(self.guesses)


@dataclass
class Placement:
    """Where the [rows, width] tokens of one pass are written, and how many cells it reads."""

    slots: list[int]
    cells: Tensor  # [rows, width]; padding goes to cell -1, which nothing reads
    span: int
    padded: bool

    def __post_init__(self) -> None:
        first, count = self.slots[0], len(self.slots)
        self.slot_index = torch.tensor(self.slots).to(self.cells.device)
        # Neighbouring slots are read as a view. Any other set has to be gathered.
        self.run = slice(first, first + count) if self.slots[-1] - first == count - 1 else None


class LaneCache:
    """Buffers of shape [slots, heads, cells, dim]. Rollback is forgetting the guesses."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._lanes: dict[Hashable, Lane] = {}
        self._buffers: dict[int, Tensor] = {}
        #: What else belongs to a row and never changes, as [slots, ...].
        self._attached: dict[Hashable, Tensor] = {}
        #: Rises whenever a buffer gets a new address.
        self.allocations = 0

    def lane(self, row: Hashable) -> Lane:
        """The row's lane, opened on first use."""
        if row not in self._lanes:
            self._lanes[row] = Lane(slot=len(self._lanes))
        return self._lanes[row]

    def length(self, row: Hashable) -> int:
        """How many of the row's committed tokens have been read."""
        return self._lanes[row].length if row in self._lanes else 0

    def store(self, index: int, states: Tensor, at: Placement) -> Tensor:
        """Write [rows, heads, width, dim] states, and return all that those rows can see."""
        # States that were loaded may have come from a model of another dtype.
        buffer = self._buffer(index, states, at.span, retype=True)
        if not at.padded:  # a lone row, whose cells are the last ones
            visible = buffer[at.run, :, : at.span]
            visible[:, :, at.span - states.shape[2] :] = states
            return visible
        slots = at.slot_index.to(buffer.device)
        buffer[slots[:, None], :, at.cells.to(buffer.device)] = states.transpose(1, 2)
        if at.run is not None:
            return buffer[at.run, :, : at.span]
        return buffer[:, :, : at.span].index_select(0, slots)

    def attach(self, row: Hashable, name: Hashable, value: Tensor) -> None:
        if name not in self._attached:
            self._attached[name] = value.new_empty(self._slots, *value.shape)
        self._attached[name][self.lane(row).slot] = value

    def has_attached(self, name: Hashable) -> bool:
        return name in self._attached

    def attached(self, name: Hashable, at: Placement) -> Tensor:
        values = self._attached[name]
        return values[at.slot_index.to(values.device)] if at.run is None else values[at.run]

    def between(self, lanes: Sequence[Lane]) -> list[Lane]:
        """The lanes that keep these from being neighbours."""
        slots = {lane.slot for lane in lanes}
        gaps = set(range(min(slots), max(slots))) - slots
        return [lane for lane in self._lanes.values() if lane.slot in gaps]

    def reserve(self, span: int) -> bool:
        """Make room for `span` cells. False before the first pass, which sets the shapes."""
        for index, buffer in self._buffers.items():
            self._buffer(index, buffer, span)
        return bool(self._buffers)

    def commit_accepted(self, texts: Iterable[tuple[Hashable, Sequence[int]]]) -> None:
        """Keep the guesses that each row's committed text now follows, and drop the others."""
        moves = []
        for row, tokens in texts:
            if (lane := self._lanes.get(row)) is None or not lane.guesses:
                continue
            parent = ROOT
            # The last token stays unread, so that the next pass has logits to start from.
            for token in tokens[lane.length : -1]:
                node = lane.tree.child(parent, token)
                if node is None or node not in lane.guesses:
                    break
                if (cell := lane.guesses[node].cell) != lane.length:
                    moves.append((lane.slot, cell, lane.length))
                parent = node
                lane.length += 1
            lane.guesses.clear()
        if moves:
            by_device = {
                device: torch.tensor(moves).to(device).unbind(1)
                for device in {buffer.device for buffer in self._buffers.values()}
            }
            with torch.inference_mode():
                for buffer in self._buffers.values():
                    slots, sources, targets = by_device[buffer.device]
                    buffer[slots, :, targets] = buffer[slots, :, sources]

    @torch.inference_mode()
    def release(self, row: Hashable) -> None:
        """Close the row's lane. The last lane moves into the gap, so that slots stay adjacent."""
        if (freed := self._lanes.pop(row, None)) is None:
            return
        if not self._lanes:
            self._buffers.clear()
            self._attached.clear()
            return
        last = max([freed, *self._lanes.values()], key=lambda lane: lane.slot)
        for buffer in self._buffers.values():
            if last is not freed:
                buffer[freed.slot] = buffer[last.slot]
            # A mask hides any stale number except NaN.
            buffer[last.slot] = 0
        if last is not freed:
            for values in self._attached.values():
                values[freed.slot] = values[last.slot]
        last.slot = freed.slot

    def export(self, row: Hashable) -> list[Tensor]:
        """A copy of the row's committed states: one [heads, length, dim] tensor per buffer."""
        lane = self._lanes[row]
        return [
            buffer[lane.slot, :, : lane.length].clone()
            for _, buffer in sorted(self._buffers.items())
        ]

    def load(self, row: Hashable, states: Sequence[Tensor]) -> None:
        """Start a row from states in the form that `export` returns."""
        lane = self.lane(row)
        lane.length = states[0].shape[1]
        for index, state in enumerate(states):
            self._buffer(index, state[None], lane.length)[lane.slot, :, : lane.length] = state

    def _buffer(self, index: int, like: Tensor, span: int, retype: bool = False) -> Tensor:
        old = self._buffers.get(index)
        if old is not None and span < old.shape[2] and (old.dtype == like.dtype or not retype):
            return old
        # Sized by use, since a limit on new tokens is often far above what a call reaches.
        cells = max(span + span // 8 + _SPARE_CELLS, 0 if old is None else old.shape[2])
        kind = like if retype or old is None else old
        with torch.inference_mode(False):  # so that it can be written in either mode
            new = kind.new_zeros(self._slots, like.shape[1], cells, like.shape[3])
        if old is not None:
            new[:, :, : old.shape[2] - 1] = old[:, :, :-1]
        self._buffers[index] = new
        self.allocations += 1
        return new
