"""The cache of the forwards that run in torch: buffers of shape [slots, heads, cells, size]."""

import itertools
import json
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from hf_ahsd.executor.kv.cache import (
    SEGMENT_LENGTH,
    KVCache,
    KVSlot,
    Segment,
    Segments,
    Snapshot,
    States,
    first_kept_cell,
    shortest_start,
)
from hf_ahsd.kernels.cache_specs import Features, KeyValues
from hf_ahsd.kernels.products import mapped_zeros
from hf_ahsd.support.arithmetic import round_up
from hf_ahsd.support.devices import upload_ids

# Attention libraries plan anew for every stride, so sizes must recur.
_CELL_STEP = 512
_SPARE_CELLS = 64  # a block of the default size, so that short texts seldom grow their buffers
_SHORTEST_SLIDE = 16  # each one copies the window


class Part(NamedTuple):
    """Names a buffer."""

    name: str
    layer: int | None = None


FEATURES = Part("features")


@dataclass(eq=False)
class DenseSlot(KVSlot):
    #: By window: the cell that the first place of those layers' buffers stands for.
    first_cells: dict[int | None, int] = field(default_factory=dict)
    #: No cell from this one on has been written.
    written: int = 0

    def first_cell(self, window: int | None) -> int:
        return self.first_cells.get(window, 0)

    def used(self, window: int | None) -> int:
        return max(self.written, self.end) - self.first_cell(window)


@dataclass(eq=False)
class _DenseSnapshot(Snapshot):
    #: Each is [heads, positions, size], and ends at the snapshot's length.
    parts: dict[Part, Tensor]

    def segments(self) -> Segments:
        segments: defaultdict[int, Segment] = defaultdict(dict)
        for part, states in self.parts.items():
            first = self.length - states.shape[1]
            for start in range(first - first % SEGMENT_LENGTH, self.length, SEGMENT_LENGTH):
                own = states[:, max(start - first, 0) : start + SEGMENT_LENGTH - first]
                segments[start][json.dumps(part)] = own
        return Segments(segments, {})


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


class DenseCache(KVCache[DenseSlot]):
    """The buffers grow and shrink with their rows, and take their shapes from the first pass.

    A mask hides any stale number except NaN, so a cell that its row has not written is zero.
    """

    def __init__(
        self, slots: int, layers: Sequence[KeyValues] = (), features: Features | None = None
    ) -> None:
        """A layer that is not among `layers` keeps all its tokens."""
        super().__init__(features)
        self.slots = slots
        self.buffers: dict[Part, Tensor] = {}
        #: As [slots, ...].
        self.attached: dict[Hashable, Tensor] = {}
        self._layer_windows: dict[int | None, int | None] = dict(
            enumerate(x.window for x in layers)
        )
        self.windows = list(dict.fromkeys([None, *self._layer_windows.values()]))
        self._moves: list[tuple[DenseSlot, int, int]] = []
        self._expected_rows = self._expected_cells = 0

    def window_of(self, layer: int | None) -> int | None:
        return self._layer_windows.get(layer)

    def expect(self, rows: int, longest_prompt: int) -> None:
        """Buffers get room for them at once, or they would be copied after each chunk."""
        self._expected_rows, self._expected_cells = len(self._slots) + rows, longest_prompt

    def store(self, part: Part, states: Tensor, at: Placement) -> Tensor:
        """Write [rows, heads, width, size] states. Returns a view of the slots that `at` covers."""
        buffer = self._buffer(part, states, at.span)
        if at.first_cell is not None:
            buffer[at.cover, :, at.first_cell : at.first_cell + states.shape[2]] = states
        else:
            slots, cells = at.slot_index.to(buffer.device), at.cells.to(buffer.device)
            buffer[slots[:, None], :, cells] = states.transpose(1, 2)
        return buffer[at.cover, :, : at.span]

    def take_moves(self) -> list[int]:
        """The slot, source and target of each window's kept guesses that have yet to move.

        They wait for the next pass, so that they reach the device with its inputs.
        """
        numbers: list[int] = []
        for window, (slot, source, target) in itertools.product(self.windows, self._moves):
            first = slot.first_cell(window)
            numbers += slot.index, source - first, target - first
        self._moves = []
        return numbers

    @torch.inference_mode()
    def move(self, moves: Tensor) -> None:
        if not len(moves):
            return
        devices = {buffer.device for buffer in self.buffers.values()}
        by_device = {each: moves.to(each).view(len(self.windows), -1, 3) for each in devices}
        for part, buffer in self.buffers.items():
            own = by_device[buffer.device][self.windows.index(self.window_of(part.layer))]
            slots, sources, targets = own.unbind(1)
            buffer[slots, :, targets] = buffer[slots, :, sources]

    @torch.inference_mode()
    def slide(self, row: Hashable) -> None:
        slot = self.slot(row)
        for window in filter(None, self.windows):
            shift = first_kept_cell(slot.length, window) - slot.first_cell(window)
            if shift < max(window // 4, _SHORTEST_SLIDE):
                continue
            self._move_now()
            for part, buffer in self.buffers.items():
                if self.window_of(part.layer) == window:
                    own = buffer[slot.index, :, : slot.used(window)]
                    own[:, :-shift] = own[:, shift:].clone()
                    own[:, -shift:] = 0
            slot.first_cells[window] = slot.first_cell(window) + shift

    def attach(self, row: Hashable, name: Hashable, value: Tensor) -> None:
        if name not in self.attached:
            self.attached[name] = value.new_zeros(self.slots, *value.shape)
        self.attached[name][self.slot(row).index] = value

    def read_features(self, row: Hashable, start: int, end: int) -> list[Tensor]:
        slot = self._slots[row]
        own = self.buffers[FEATURES][slot.index, 0]
        unmoved = {target: source for each, source, target in self._moves if each is slot}
        settled = max(min([end, *unmoved]), start)
        cells = (unmoved.get(at, at) for at in range(settled, end))
        return [own[start:settled], *(own[cell : cell + 1] for cell in cells)]

    def export(self, row: Hashable) -> States:
        parts = self._copy_parts(slot := self._slots[row], slot.length)
        layers = sorted(layer or 0 for name, layer in parts if name == "keys")
        pairs = [(parts[Part("keys", at)], parts[Part("values", at)]) for at in layers]
        return States(slot.length, pairs)

    def load(self, row: Hashable, states: States) -> None:
        parts: dict[Part, Tensor] = {}
        for layer, (keys, values) in enumerate(states.layers):
            parts |= {Part("keys", layer): keys, Part("values", layer): values}
        self._fill(self.slot(row), parts, states.length, first_feature=states.length)

    def snapshot(self, row: Hashable, length: int) -> Snapshot | None:
        slot = self._slots[row]
        if length < (shortest := shortest_start(slot.first_cells.items())):
            return None
        parts = self._copy_parts(slot, length)
        return _DenseSnapshot(length, shortest, list(parts.values()), slot.first_feature, {}, parts)

    def restore(self, row: Hashable, snapshot: Snapshot, length: int) -> None:
        assert isinstance(snapshot, _DenseSnapshot)
        end = length - snapshot.length or None
        parts = {part: states[:, :end] for part, states in snapshot.parts.items()}
        self._fill(self.slot(row), parts, length, min(snapshot.first_feature, length))

    def assemble(self, segments: Segments, length: int, first_feature: int) -> Snapshot:
        pieces = defaultdict(list)
        for _, segment in sorted(segments.states.items()):
            for name, states in segment.items():
                pieces[Part(*json.loads(name))].append(states)
        parts = {part: torch.cat(each, dim=1) for part, each in pieces.items()}
        return _DenseSnapshot(length, 0, [], first_feature, {}, parts)

    @torch.inference_mode()
    def release(self, row: Hashable) -> None:
        """The last slot moves into the gap, so that they stay adjacent."""
        if row not in self._slots:
            return
        self._expected_rows = self._expected_cells = 0
        if len(self._slots) == 1:
            self._slots, self.buffers, self.attached, self._moves = {}, {}, {}, []
            return
        self._move_now()
        for part, buffer in self.buffers.items():  # a slot may have been opened since the last pass
            self._buffer(part, buffer, span=0)
        last, freed = max(self._slots.values(), key=lambda slot: slot.index), self._slots.pop(row)
        for part, buffer in self.buffers.items():
            window = self.window_of(part.layer)
            buffer[freed.index, :, : freed.used(window)] = 0
            if last is not freed:
                moved = buffer[last.index, :, : last.used(window)]
                buffer[freed.index, :, : last.used(window)] = moved
                moved.zero_()
        if last is not freed:
            for values in self.attached.values():
                values[freed.index] = values[last.index]
        last.index = freed.index
        self._shrink()

    def _open(self, row: Hashable) -> DenseSlot:
        return DenseSlot(row, len(self._slots))

    def _move(self, slot: DenseSlot, moves: list[tuple[int, int]]) -> None:
        self._moves += ((slot, source, target) for source, target in moves)

    def _move_now(self) -> None:
        if moves := self.take_moves():
            self.move(upload_ids(moves, next(iter(self.buffers.values())).device))

    def _copy_parts(self, slot: DenseSlot, length: int) -> dict[Part, Tensor]:
        self._move_now()
        ends = {window: length - slot.first_cell(window) for window in self.windows}
        return {
            part: buffer[slot.index, :, : ends[self.window_of(part.layer)]].clone()
            for part, buffer in self.buffers.items()
        }

    def _fill(
        self, slot: DenseSlot, parts: Mapping[Part, Tensor], length: int, first_feature: int
    ) -> None:
        """Each part ends at `length`."""
        slot.length, slot.written, slot.first_feature = length, length, first_feature
        for part, states in parts.items():
            if (window := self.window_of(part.layer)) is not None:
                slot.first_cells[window] = max(slot.first_cell(window), length - states.shape[1])
        for part, states in parts.items():
            held = length - slot.first_cell(self.window_of(part.layer))
            count = min(held, states.shape[1])
            # States that were loaded may have come from a model of another dtype.
            buffer = self._buffer(part, self.buffers.get(part, states[None]), held)
            buffer[slot.index, :, held - count : held] = states[:, states.shape[1] - count :]

    def _buffer(self, part: Part, like: Tensor, span: int) -> Tensor:
        old = self.buffers.get(part)
        rows = len(self._slots)
        if old is None or span >= old.shape[2] or rows > len(old) or old.dtype != like.dtype:
            return self._resize(part, like, span)
        return old

    def _shrink(self) -> None:
        for part, buffer in self.buffers.items():
            rows, cells = self._size_for(part, span=0)
            if 2 * rows * cells < len(buffer) * buffer.shape[2]:
                self._resize(part, buffer, span=0)

    def _size_for(self, part: Part, span: int) -> tuple[int, int]:
        """A size by use, since a limit on new tokens is often far above what a call reaches."""
        window = self.window_of(part.layer)
        span = max(span, *(slot.used(window) for slot in self._slots.values()))
        span = span if window else max(span, self._expected_cells)
        rows = max(len(self._slots), self._expected_rows)
        rows = min(1 << (rows - 1).bit_length(), self.slots)
        return rows, round_up(span + span // 8 + _SPARE_CELLS, _CELL_STEP)

    def _resize(self, part: Part, like: Tensor, span: int) -> Tensor:
        (rows, cells), old = self._size_for(part, span), self.buffers.get(part)
        shape = rows, like.shape[1], cells, like.shape[3]
        with torch.inference_mode(False):  # so that it can be written in either mode
            new = mapped_zeros(shape, like.dtype) if like.is_cpu else like.new_zeros(shape)
        for slot in self._slots.values():
            if old is not None and slot.index < len(old):
                used = min(slot.used(self.window_of(part.layer)), old.shape[2] - 1)
                new[slot.index, :, :used] = old[slot.index, :, :used]
        self.buffers[part] = new
        return new
