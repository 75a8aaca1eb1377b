"""The cache of compiled passes, whose buffers keep their addresses from call to call."""

import math
import weakref
from collections.abc import Hashable

import torch
from torch import Tensor

from hf_ahsd.executor.compiled.shapes import padded_rows, padded_span
from hf_ahsd.executor.kv.dense import DenseCache, Part
from hf_ahsd.kernels.cache_specs import Features
from hf_ahsd.support.compat import mark_static_address

#: Past the span. The last takes what padding writes, and the others keep the rows aligned.
SPARE_CELLS = 16

#: Flat memory for each part. Buffers of every shape start at its first address.
Memory = dict[Part, Tensor]


class PinnedCache(DenseCache):
    """All its buffers have one padded number of rows and of cells. Its layers drop no tokens."""

    def __init__(self, slots: int, features: Features | None, idle: list[Memory]) -> None:
        """It borrows memory from `idle` for as long as it has rows."""
        super().__init__(slots, features=features)
        self._idle = idle
        self._borrowed: list[Memory] = []
        #: Those of the buffers.
        self.rows = self.span = 0
        weakref.finalize(self, idle.extend, self._borrowed)

    def make_room(self, span: int) -> None:
        """For all the slots, and for this many cells in each."""
        if span > self.span or len(self._slots) > self.rows:
            self._lay_out(span)

    def release(self, row: Hashable) -> None:
        super().release(row)
        if not self._slots:
            self.rows = self.span = 0
            self._idle.extend(self._borrowed)
            self._borrowed.clear()

    def _buffer(self, part: Part, like: Tensor, span: int) -> Tensor:
        self.make_room(span)
        if part not in self.buffers or self.buffers[part].dtype != like.dtype:
            self._resize(part, like, span)
        return self.buffers[part]

    def _shrink(self) -> None:
        self._lay_out(span=0)

    def _lay_out(self, span: int) -> None:
        used = (slot.used(None) for slot in self._slots.values())
        rows = padded_rows(max(len(self._slots), self._expected_rows), self.slots)
        shape = rows, padded_span(max(span, self._expected_cells, *used))
        if shape != (self.rows, self.span):
            self.rows, self.span = shape
            for part, buffer in self.buffers.items():
                self._resize(part, buffer, span)

    @torch.inference_mode(False)  # so that it can be written in either mode
    def _resize(self, part: Part, like: Tensor, span: int) -> Tensor:
        shape = self.rows, like.shape[1], self.span + SPARE_CELLS, like.shape[3]
        memory, size, old = self._memory(), math.prod(shape), self.buffers.get(part)
        if old is not None:  # it lies where the new one will
            old = old[: self.rows, :, : min(old.shape[2] - SPARE_CELLS, self.span)].clone()
        flat = memory.get(part)
        if (
            flat is None
            or len(flat) < size
            or (flat.dtype, flat.device) != (like.dtype, like.device)
        ):
            memory[part] = flat = torch.empty(size, dtype=like.dtype, device=like.device)
        # Detached, since torch takes far longer over an input that is a view.
        self.buffers[part] = buffer = flat[:size].view(shape).detach().zero_()
        if old is not None:
            buffer[: len(old), :, : old.shape[2]] = old
        mark_static_address(buffer)
        return buffer

    def _memory(self) -> Memory:
        if not self._borrowed:
            try:
                self._borrowed.append(self._idle.pop())
            except IndexError:  # tried, not asked first, since another thread may take it meanwhile
                self._borrowed.append({})
        return self._borrowed[0]


class FixedBuffers(DenseCache):
    """A pinned cache as a compiled pass sees it: tensors, and nothing that could differ."""

    def __init__(self, cache: PinnedCache) -> None:
        super().__init__(cache.rows, features=cache.features)
        self.buffers = cache.buffers
        self.attached = {name: each[: cache.rows] for name, each in cache.attached.items()}

    def _buffer(self, part: Part, like: Tensor, span: int) -> Tensor:
        return self.buffers[part]
