"""The core's cache. A row takes blocks as it grows, and shares the full ones with other rows."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from hf_ahsd.executor.kv.cache import (
    KVCache,
    KVSlot,
    Segment,
    Segments,
    Snapshot,
    States,
    first_kept_cell,
    shortest_start,
)
from hf_ahsd.kernels.cache import BLOCK_CELLS, CacheLayout, RowBlocks
from hf_ahsd.kernels.cache_specs import Features
from hf_ahsd.kernels.products import mapped_zeros


@dataclass(eq=False, kw_only=True)
class BlockSlot(KVSlot):
    blocks: RowBlocks
    #: [cells, size], with room to spare.
    features: Tensor | None = None
    attached: dict[Hashable, Tensor] = field(default_factory=dict)
    #: The recurrent state at some earlier lengths. Nothing writes them again.
    checkpoints: dict[int, Tensor] = field(default_factory=dict)


@dataclass(eq=False)
class _BlockSnapshot(Snapshot):
    #: For each table, its first cell and its full blocks, which nothing writes again.
    tables: list[tuple[int, list[Tensor]]]
    #: For each layer, the states after those. A block for them would be mostly empty.
    rest: list[Tensor]
    features: Tensor | None

    def segments(self) -> Segments:
        states: defaultdict[int, Segment] = defaultdict(dict)
        for table, (first, blocks) in enumerate(self.tables):
            for index, block in enumerate(blocks, first // BLOCK_CELLS):
                states[index * BLOCK_CELLS][f"table {table}"] = block
        if left := self.length % BLOCK_CELLS:
            for layer, rest in enumerate(self.rest):
                states[self.length - left][f"rest {layer}"] = rest
        if self.features is not None:
            for index, features in enumerate(self.features.split(BLOCK_CELLS)):
                states[index * BLOCK_CELLS]["features"] = features
        return Segments(states, {at: {"state": state} for at, state in self.checkpoints.items()})


class BlockCache(KVCache[BlockSlot]):
    def __init__(self, layout: CacheLayout, features: Features | None = None) -> None:
        super().__init__(features)
        self._layout = layout
        self._opened = 0

    def reserve(self, slot: BlockSlot) -> None:
        """Make room for all the cells that the slot has given out."""
        for table in slot.blocks.tables:
            table.reserve(slot.end)
        if slot.blocks.recurrent is not None:
            slot.blocks.recurrent.reserve(len(slot.guesses))
        old = slot.features
        if self.features is not None and (old is None or len(old) < slot.end):
            shape = 2 * slot.end + BLOCK_CELLS, self.features.numbers_per_token
            slot.features = mapped_zeros(shape, self._layout.dtype)
            if old is not None:
                slot.features[: len(old)] = old

    def new_checkpoints(self, slot: BlockSlot, start: int) -> dict[int, Tensor]:
        """Checkpoints to be filled by the pass that reads the slot's tokens from `start` on."""
        if slot.blocks.recurrent is None:
            return {}
        due = (length for length in slot.restart_points if start < length <= slot.length)
        slot.checkpoints |= (new := {length: self._layout.recurrent.new_state() for length in due})
        return new

    def store_features(self, slot: BlockSlot, features: Tensor) -> None:
        """Stores the features of the slot's latest cells."""
        if slot.features is not None:
            slot.features[slot.end - len(features) : slot.end] = features

    def slide(self, row: Hashable) -> None:
        slot = self.slot(row)
        for window, table in zip(self._layout.windows, slot.blocks.tables, strict=True):
            table.drop_before(first_kept_cell(slot.length, window) // BLOCK_CELLS * BLOCK_CELLS)

    def attach(self, row: Hashable, name: Hashable, value: Tensor) -> None:
        self.slot(row).attached[name] = value

    def read_features(self, row: Hashable, start: int, end: int) -> list[Tensor]:
        features = self._slots[row].features
        return [] if features is None else [features[start:end]]

    def export(self, row: Hashable) -> States:
        slot = self._slots[row]
        firsts = [slot.blocks.table_of(at).first_cell for at in range(len(self._layout.layers))]
        layers = self._read(slot, firsts, slot.length)
        own, layout = slot.blocks.recurrent, self._layout
        recurrent = [] if own is None else layout.recurrent.unpack(own.state, layout.dtype)
        return States(slot.length, [(keys, values) for keys, values in layers], recurrent)

    def load(self, row: Hashable, states: States) -> None:
        found = [(len(keys), keys.shape[2]) for keys, _ in states.layers]
        if found != [(layer.heads, layer.head_size) for layer in self._layout.layers]:
            raise ValueError("The cache that was passed is another model's: its shapes differ.")
        slot = self.slot(row)
        slot.length = slot.first_feature = states.length
        if self._layout.recurrent.layers or states.recurrent:
            self._start_from(slot, self._layout.recurrent.pack(states.recurrent))
        for layer, (keys, _) in enumerate(states.layers):
            slot.blocks.table_of(layer).drop_before(states.length - keys.shape[1])
        self.reserve(slot)
        for layer, pair in enumerate(states.layers):
            first = slot.blocks.table_of(layer).first_cell
            held = torch.stack([each[:, first - states.length :] for each in pair])
            slot.blocks.write(layer, first, held.to("cpu", self._layout.dtype))

    def snapshot(self, row: Hashable, length: int) -> Snapshot | None:
        slot = self._slots[row]
        checkpoints = self._checkpoints_up_to(slot, length)
        if slot.blocks.recurrent is not None and not (length := max(checkpoints, default=0)):
            return None
        full = length // BLOCK_CELLS
        firsts = [table.first_cell for table in slot.blocks.tables]
        shortest = shortest_start(zip(self._layout.windows, firsts, strict=True))
        if length < shortest or max(firsts) > full * BLOCK_CELLS:
            return None
        tables = [
            (table.first_cell, table.blocks[: full - table.first_cell // BLOCK_CELLS])
            for table in slot.blocks.tables
        ]
        rest = self._read(slot, [full * BLOCK_CELLS] * len(self._layout.layers), length)
        features = None if slot.features is None else slot.features[:length].clone()
        tensors = [*(block for _, blocks in tables for block in blocks), *rest]
        tensors += [] if features is None else [features]
        tensors += checkpoints.values()
        shortest = max(shortest, min(checkpoints, default=0))
        return _BlockSnapshot(
            length, shortest, tensors, slot.first_feature, checkpoints, tables, rest, features
        )

    def restore(self, row: Hashable, snapshot: Snapshot, length: int) -> None:
        assert isinstance(snapshot, _BlockSnapshot)
        slot, (full, left) = self.slot(row), divmod(length, BLOCK_CELLS)
        slot.length, slot.first_feature = length, min(snapshot.first_feature, length)
        if snapshot.checkpoints:
            self._start_from(slot, snapshot.checkpoints[length])
        ends_in_block = full < snapshot.length // BLOCK_CELLS
        for table, (first, blocks) in zip(slot.blocks.tables, snapshot.tables, strict=True):
            table.drop_before(first)
            shared = full - first // BLOCK_CELLS
            for block in blocks[:shared]:
                table.append(block)
            if left and ends_in_block:  # the row is going to write there
                table.append(mapped_zeros(blocks[shared].shape, torch.uint8).copy_(blocks[shared]))
        self.reserve(slot)
        for layer, states in enumerate(() if ends_in_block else snapshot.rest):
            slot.blocks.write(layer, full * BLOCK_CELLS, states[:, :, :left].contiguous())
        if slot.features is not None and snapshot.features is not None:
            slot.features[:length] = snapshot.features[:length]

    def assemble(self, segments: Segments, length: int, first_feature: int) -> Snapshot:
        def named(name: str) -> list[Tensor]:
            return [each[name] for _, each in sorted(segments.states.items()) if name in each]

        tables = []
        for table in range(len(self._layout.windows)):
            blocks = named(f"table {table}")
            tables.append(((length // BLOCK_CELLS - len(blocks)) * BLOCK_CELLS, blocks))
        rest = [each for at in range(len(self._layout.layers)) for each in named(f"rest {at}")]
        features = torch.cat(parts) if (parts := named("features")) else None
        checkpoints = {at: each["state"] for at, each in segments.checkpoints.items()}
        return _BlockSnapshot(length, 0, [], first_feature, checkpoints, tables, rest, features)

    def release(self, row: Hashable) -> None:
        self._slots.pop(row, None)

    def _open(self, row: Hashable) -> BlockSlot:
        self._opened += 1
        return BlockSlot(row, self._opened, blocks=RowBlocks(self._layout))

    def _start_from(self, slot: BlockSlot, checkpoint: Tensor) -> None:
        """The checkpoint is of the slot's length."""
        if slot.blocks.recurrent is not None:
            slot.blocks.recurrent.state.copy_(checkpoint)
            slot.checkpoints[slot.length] = checkpoint

    def _checkpoints_up_to(self, slot: BlockSlot, length: int) -> dict[int, Tensor]:
        found = {at: state for at, state in slot.checkpoints.items() if at <= length}
        if slot.blocks.recurrent is not None and slot.length <= length and slot.length not in found:
            found[slot.length] = self._layout.recurrent.new_state().copy_(
                slot.blocks.recurrent.state
            )
        return found

    def _take_back(self, slot: BlockSlot, length: int) -> None:
        """A recurrent state cannot step back, so the row reads on from its latest checkpoint."""
        if slot.blocks.recurrent is None:
            slot.length = length
            return
        slot.checkpoints = self._checkpoints_up_to(slot, length)
        slot.length = max(slot.checkpoints, default=0)
        slot.blocks.recurrent.state[:] = slot.checkpoints.get(slot.length, 0)

    def _keep(self, slot: BlockSlot, cells: list[int]) -> None:
        slot.blocks.commit_guesses([cell - slot.length for cell in cells])
        super()._keep(slot, cells)

    def _move(self, slot: BlockSlot, moves: list[tuple[int, int]]) -> None:
        slot.blocks.move(moves)
        if slot.features is not None:
            sources, targets = map(list, zip(*moves, strict=True))
            slot.features[targets] = slot.features[sources]

    def _read(self, slot: BlockSlot, firsts: Sequence[int], end: int) -> list[Tensor]:
        """Each layer's states from its first cell on, in one mapping, which leaves no holes."""
        layers = zip(self._layout.layers, firsts, strict=True)
        shapes = [(2, layer.heads, end - first, layer.head_size) for layer, first in layers]
        sizes = list(map(math.prod, shapes))
        parts = mapped_zeros([sum(sizes)], self._layout.dtype).split(sizes)
        states = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
        for layer, (first, own) in enumerate(zip(firsts, states, strict=True)):
            slot.blocks.read(layer, first, own)
        return states
