"""A key-value cache in which every row has its own length and can hold a tree of guesses."""

import itertools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from hf_ahsd.kernels.decoder import BoundCache
from hf_ahsd.kernels.products import mapped_zeros
from hf_ahsd.runner.tree import ROOT, DraftTree

_CELL_STEP = 512
_SPARE_CELLS = 64  # two blocks of the default size, so that short texts seldom grow their buffers


class Guess(NamedTuple):
    """A node of the draft tree that has been read."""

    cell: int
    position: int
    #: A flag for each of the slot's guesses up to this one: whether this one descends from it.
    ancestry: bytes


@dataclass
class KVSlot:
    """One row's share of the cache.

    The first `length` cells hold committed tokens, each at the cell of its position. Guesses
    follow in the order they were read, so their cells and positions differ.
    """

    index: int
    length: int = 0
    #: The first position with features. States that came from elsewhere have none.
    first_feature: int = 0
    tree: DraftTree = field(default_factory=DraftTree)
    guesses: dict[int, Guess] = field(default_factory=dict)

    @property
    def end(self) -> int:
        return self.length + len(self.guesses)


class Run(NamedTuple):
    """Rows of a pass whose slots are neighbours. The slots count from the pass's first."""

    rows: slice
    slots: slice


@dataclass
class Placement:
    """Where the [rows, width] tokens of one pass are written, and how many cells it reads."""

    slots: list[int]
    slot_index: Tensor  # the same, on the device
    cells: Tensor  # [rows, width]; padding goes to cell -1, which nothing reads
    span: int
    #: For a lone row with no padding: its first cell, which the others follow.
    first_cell: int | None = None

    def __post_init__(self) -> None:
        first, slots = self.slots[0], self.slots
        self.cover = slice(first, slots[-1] + 1)
        starts = [at for at, slot in enumerate(slots) if not at or slot != slots[at - 1] + 1]
        self.runs = [
            Run(slice(start, end), slice(slots[start] - first, slots[end - 1] + 1 - first))
            for start, end in itertools.pairwise([*starts, len(slots)])
        ]

    def rows_of(self, attached: Tensor) -> Tensor:
        return self.gather(attached[self.cover])

    def gather(self, covered: Tensor) -> Tensor:
        """The pass's own rows, out of all from its first slot to its last. It may be a copy."""
        return covered if len(self.runs) == 1 else torch.cat([covered[s] for _, s in self.runs])


class SlotCache:
    """Buffers of shape [slots, heads, cells, dim]. Rollback is forgetting the guesses."""

    def __init__(self, slots: int, for_core: bool = False) -> None:
        self.slots = slots
        #: The core reads no cell that was not written, so unused ones need no zeros and no memory.
        self._is_lazy = for_core
        #: Buffers get room for it at once, or they would be copied after each piece that is read.
        self.longest_prompt = 0
        self._slots: dict[Hashable, KVSlot] = {}
        self.buffers: dict[int, Tensor] = {}
        #: What else belongs to a row and never changes, as [slots, ...].
        self.attached: dict[Hashable, Tensor] = {}
        #: The layers whose inputs the forward is to keep for a draft head, in one more buffer.
        self.feature_layers: Sequence[int] = ()
        self._moves: list[int] = []
        #: The buffers as the core knows them, until one is replaced.
        self._bound: BoundCache | None = None

    def slot(self, row: Hashable) -> KVSlot:
        """The row's slot, opened on first use."""
        if row not in self._slots:
            self._slots[row] = KVSlot(len(self._slots))
        return self._slots[row]

    def length(self, row: Hashable) -> int:
        """How many of the row's committed tokens have been read."""
        return self._slots[row].length if row in self._slots else 0

    def store(self, index: int, states: Tensor, at: Placement) -> Tensor:
        """Write [rows, heads, width, dim] states. Returns a view of the slots that `at` covers."""
        # States that were loaded may have come from a model of another dtype.
        buffer = self._buffer(index, states, at.span, retype=True)
        visible = buffer[at.cover, :, : at.span]
        if at.first_cell is not None:
            visible[:, :, at.first_cell : at.first_cell + states.shape[2]] = states
        else:
            slots, cells = at.slot_index.to(buffer.device), at.cells.to(buffer.device)
            buffer[slots[:, None], :, cells] = states.transpose(1, 2)
        return visible

    def for_core(self, count: int, like: Tensor, span: int) -> BoundCache:
        """`count` buffers for the compiled core, in the dtype of `like` and with `span` cells."""
        if self._bound is None or span >= self._bound.shape[3]:
            self._bound = None  # which would keep the old buffers alive
            self._bound = BoundCache(
                [self._buffer(at, like, span, retype=True) for at in range(count)]
            )
        return self._bound

    @property
    def feature_index(self) -> int:
        """That of the buffer after all the pairs of keys and values."""
        return len(self.buffers) // 2 * 2

    def feature_buffer(self, like: Tensor, span: int) -> Tensor:
        return self._buffer(self.feature_index, like, span, retype=True)

    def features(self, row: Hashable, start: int, end: int) -> list[Tensor]:
        """Views of a row's features at these positions, which join to [end - start, size]."""
        index = self._slots[row].index
        own, moves = self.buffers[self.feature_index][index, 0], self._moves
        triples = zip(moves[::3], moves[1::3], moves[2::3], strict=True)
        unmoved = {target: source for slot, source, target in triples if slot == index}
        settled = max(min([end, *unmoved]), start)
        cells = (unmoved.get(at, at) for at in range(settled, end))
        return [own[start:settled], *(own[cell : cell + 1] for cell in cells)]

    def attach(self, row: Hashable, name: Hashable, value: Tensor) -> None:
        if name not in self.attached:
            self.attached[name] = value.new_empty(self.slots, *value.shape)
        self.attached[name][self.slot(row).index] = value

    def between(self, slots: Sequence[KVSlot]) -> list[KVSlot]:
        """The slots that keep these from being neighbours."""
        taken = {slot.index for slot in slots}
        gaps = set(range(min(taken), max(taken))) - taken
        return [slot for slot in self._slots.values() if slot.index in gaps]

    def reserve(self, span: int) -> bool:
        """Make room for `span` cells. False before the first pass, which sets the shapes."""
        for index, buffer in self.buffers.items():
            self._buffer(index, buffer, span)
        return bool(self.buffers)

    def commit_accepted(self, texts: Iterable[tuple[Hashable, Sequence[int]]]) -> None:
        """Keep the guesses that each row's committed text now follows, and drop the others."""
        for row, tokens in texts:
            if (slot := self._slots.get(row)) is None:
                continue
            # The last token stays unread, so that the next pass has logits to start from.
            parent, slot.length = ROOT, min(slot.length, len(tokens) - 1)
            for token in tokens[slot.length : -1]:
                node = slot.tree.child(parent, token)
                if node is None or node not in slot.guesses:
                    break
                if (cell := slot.guesses[node].cell) != slot.length:
                    self._moves += (slot.index, cell, slot.length)
                parent = node
                slot.length += 1
            slot.guesses.clear()

    def take_moves(self) -> list[int]:
        """The kept guesses that have yet to move to their cells: slot, source and target of each.

        They wait for the next pass, so that they reach the device with its inputs.
        """
        moves, self._moves = self._moves, []
        return moves

    @torch.inference_mode()
    def move(self, moves: Tensor) -> None:
        if len(moves):
            devices = {buffer.device for buffer in self.buffers.values()}
            by_device = {each: moves.to(each).view(-1, 3).unbind(1) for each in devices}
            for buffer in self.buffers.values():
                slots, sources, targets = by_device[buffer.device]
                buffer[slots, :, targets] = buffer[slots, :, sources]

    def _move_now(self) -> None:
        if moves := self.take_moves():
            self.move(torch.tensor(moves))

    @torch.inference_mode()
    def release(self, row: Hashable) -> None:
        """Close the row's slot. The last one moves into the gap, so that they stay adjacent."""
        if (freed := self._slots.pop(row, None)) is None:
            return
        if not self._slots:
            self.buffers.clear()
            self._bound = None
            self.attached.clear()
            self._moves.clear()
            return
        self._move_now()
        last = max([freed, *self._slots.values()], key=lambda slot: slot.index)
        for buffer in self.buffers.values():
            if last is not freed:
                used = last.end if self._is_lazy else None
                buffer[freed.index, :, :used] = buffer[last.index, :, :used]
            if not self._is_lazy:  # a mask hides any stale number except NaN
                buffer[last.index] = 0
        if last is not freed:
            for values in self.attached.values():
                values[freed.index] = values[last.index]
        last.index = freed.index

    def export(self, row: Hashable) -> list[Tensor]:
        """A copy of the row's committed states: one [heads, length, dim] tensor per buffer."""
        slot = self._slots[row]
        self._move_now()
        own = [buffer[slot.index, :, : slot.length] for _, buffer in sorted(self.buffers.items())]
        if not self._is_lazy or len({each.dtype for each in own}) != 1:
            return [each.clone() for each in own]
        sizes = [each.numel() for each in own]  # in one block, which leaves no holes in the heap
        parts = mapped_zeros([sum(sizes)], own[0].dtype).split(sizes)
        return [part.view_as(each).copy_(each) for part, each in zip(parts, own, strict=True)]

    def load(self, row: Hashable, states: Sequence[Tensor]) -> None:
        """Start a row from states in the form that `export` returns."""
        slot = self.slot(row)
        slot.length = states[0].shape[1]
        slot.first_feature = 0 if len(states) % 2 else slot.length
        for index, state in enumerate(states):
            self._buffer(index, state[None], slot.length)[slot.index, :, : slot.length] = state

    def _buffer(self, index: int, like: Tensor, span: int, retype: bool = False) -> Tensor:
        old = self.buffers.get(index)
        if old is not None and span < old.shape[2] and (old.dtype == like.dtype or not retype):
            return old
        # Sized by use, since a limit on new tokens is often far above what a call reaches.
        span = max(span, self.longest_prompt)
        cells = span + span // 8 + _SPARE_CELLS
        # Attention libraries plan anew for every stride, so sizes must recur. The core needs none.
        cells = cells if self._is_lazy else -(-cells // _CELL_STEP) * _CELL_STEP
        cells = max(cells, 0 if old is None else old.shape[2])
        kind = like if retype or old is None else old
        with torch.inference_mode(False):  # so that it can be written in either mode
            shape = self.slots, like.shape[1], cells, like.shape[3]
            new = mapped_zeros(shape, kind.dtype) if self._is_lazy else kind.new_zeros(shape)
        if old is not None:
            new[: len(self._slots), :, : old.shape[2] - 1] = old[: len(self._slots), :, :-1]
        self.buffers[index], self._bound = new, None
        return new
