"""The blocks in which the core keeps a row's keys and values, and the checked calls on them."""

import array
import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from hf_ahsd.kernels.binding import check_tensor
from hf_ahsd.kernels.cache_specs import KeyValues, Recurrent
from hf_ahsd.kernels.library import Core
from hf_ahsd.kernels.products import mapped_zeros
from hf_ahsd.kernels.recurrent import RecurrentLayout, RowState
from hf_ahsd.kernels.structs import FLOATS, TYPES, Cache, LayerCache
from hf_ahsd.support.arithmetic import ceil_div

BLOCK_CELLS = 128  # as in csrc/cache.h
SCALE_BYTES = 8  # for a key and its value


class CacheLayout:
    """Layers with the same window share their blocks, so a row has one table for each window."""

    def __init__(
        self,
        core: Core,
        layers: Sequence[KeyValues],
        dtype: torch.dtype,
        is_int16: bool,
        recurrent: Sequence[Recurrent] = (),
    ) -> None:
        if dtype not in FLOATS or min((min(each[:2]) for each in layers), default=0) < 1:
            raise ValueError(f"The core cannot keep {layers} in {dtype}.")
        self.core, self.layers, self.dtype, self.is_int16 = core, list(layers), dtype, is_int16
        self.recurrent = RecurrentLayout(recurrent)
        self.windows = list(dict.fromkeys(layer.window for layer in layers))
        self.block_bytes = [0] * len(self.windows)
        self._places = (LayerCache * len(layers))()
        for at, (heads, size, window) in enumerate(layers):
            table = self.windows.index(window)
            self._places[at] = LayerCache(heads, size, table, self.block_bytes[table])
            self.block_bytes[table] += heads * self._head_bytes(size)

    def bind(self, rows: Sequence["RowBlocks"]) -> Cache:
        """The rows are its slots. It holds until one of them gains or loses a block."""
        if any(row.layout is not self for row in rows):
            raise ValueError("The cache is another model's.")
        starts = [table.addresses.buffer_info()[0] for row in rows for table in row.tables]
        counts = len(self.layers), len(self.windows)
        cache = Cache(TYPES[self.dtype], self.is_int16, *counts, self._places, _pointers(starts))
        if own := [row.recurrent for row in rows if row.recurrent is not None]:
            cache.recurrent_count = len(self.recurrent.layers)
            cache.recurrent_layers, cache.trace_size = (
                self.recurrent.places,
                self.recurrent.trace_size,
            )
            cache.states = _pointers([each.state.data_ptr() for each in own])
            cache.traces = _pointers([each.traces.data_ptr() for each in own])
        return cache

    def _head_bytes(self, size: int) -> int:
        """Keys in whole words of 32 bits, values, and a scale for each of the two."""
        itemsize = 2 if self.is_int16 else 4
        return BLOCK_CELLS * (4 * ceil_div(size * itemsize, 4) + size * itemsize + SCALE_BYTES)


class BlockTable:
    def __init__(self, block_bytes: int) -> None:
        #: The cells before this one have been given up.
        self.first_cell = 0
        #: From the one with that cell on.
        self.blocks: list[Tensor] = []
        #: Of all blocks, with 0 for those that are gone.
        self.addresses = array.array("Q")
        self._shape = BLOCK_CELLS, block_bytes // BLOCK_CELLS

    def holds(self, first: int, end: int) -> bool:
        return self.first_cell <= first and end <= len(self.addresses) * BLOCK_CELLS

    def append(self, block: Tensor) -> None:
        self.blocks.append(check_tensor("a block", block, self._shape, [torch.uint8]))
        self.addresses.append(block.data_ptr())

    def reserve(self, end: int) -> None:
        while len(self.addresses) * BLOCK_CELLS < end:
            self.append(mapped_zeros(self._shape, torch.uint8))

    def drop_before(self, cell: int) -> None:
        if cell > self.first_cell:
            gone = cell // BLOCK_CELLS
            del self.blocks[: gone - self.first_cell // BLOCK_CELLS]
            self.addresses[:gone] = array.array("Q", [0]) * gone
            self.first_cell = cell


class RowBlocks:
    def __init__(self, layout: CacheLayout) -> None:
        self.layout = layout
        self.tables = [BlockTable(size) for size in layout.block_bytes]
        self.recurrent = RowState(layout.recurrent) if layout.recurrent.layers else None

    def table_of(self, layer: int) -> BlockTable:
        return self.tables[self.layout.windows.index(self.layout.layers[layer].window)]

    def move(self, moves: Sequence[tuple[int, int]]) -> None:
        """Copy the source cell of each move to its target cell, in all layers."""
        cells = [cell for move in moves for cell in move]
        if not all(table.holds(min(cells), max(cells) + 1) for table in self.tables):
            raise ValueError(f"A move leaves the row's blocks: {moves}.")
        pairs = torch.tensor(cells, dtype=torch.int32, device="cpu")
        self.layout.core.call("move_cells", self.layout.bind([self]), pairs, len(moves))

    def commit_guesses(self, path: Sequence[int]) -> None:
        """Move the recurrent state on by these guesses, each by its number among the row's."""
        if self.recurrent is None or not path:
            return
        if not 0 <= min(path) <= max(path) < self.recurrent.room:
            raise ValueError(f"The row has no traces of the guesses {path}.")
        guesses = torch.tensor(path, dtype=torch.int32, device="cpu")
        self.layout.core.call("commit_guesses", self.layout.bind([self]), guesses, len(path))

    def read(self, layer: int, first: int, states: Tensor) -> None:
        """Fill [2, heads, count, head size] with the keys and the values from a cell on."""
        self._copy("read_cells", layer, first, states)

    def write(self, layer: int, first: int, states: Tensor) -> None:
        self._copy("write_cells", layer, first, states)

    def _copy(self, function: str, layer: int, first: int, states: Tensor) -> None:
        layout, count = self.layout, states.shape[2]
        if count == 0:
            return
        heads, size, _ = layout.layers[layer]
        check_tensor("keys and values", states, (2, heads, count, size), [layout.dtype])
        if layer < 0 or not self.table_of(layer).holds(first, first + count):
            raise ValueError(f"The row's blocks lack the {count} cells from {first} on.")
        layout.core.call(function, layout.bind([self]), layer, first, count, states)


def _pointers(addresses: Sequence[int]) -> "ctypes.Array[ctypes.c_void_p]":
    return (ctypes.c_void_p * len(addresses))(*addresses)
