"""Runs another forward's passes compiled, each padded to the next of a few shapes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_ahsd.executor.compiled.cache import FixedBuffers, PinnedCache
from hf_ahsd.executor.compiled.compiler import Compiler
from hf_ahsd.executor.compiled.graphs import CompileError, graphs_of, idle_memory_of
from hf_ahsd.executor.compiled.shapes import widths_for
from hf_ahsd.executor.forward.batch import (
    ForwardBatch,
    Guesses,
    Layout,
    PaddedForward,
    upload_together,
    written_slots,
)
from hf_ahsd.executor.kv.dense import Placement
from hf_ahsd.executor.kv.layout import Line
from hf_ahsd.kernels.cache_specs import Features
from hf_ahsd.support.devices import upload_ids

_MOST_GUESSES = 128  # in a slot; a draft has those of its earlier steps there too
_MOVES_FOR_A_ROW = 8  # in one run of their graph
# Of a token's results, by their length. A compiler fuses operations, and so rounds elsewhere.
_FP32_TOLERANCE, _HALF_TOLERANCE = 0.01, 0.1


class _Shape(NamedTuple):
    rows: int
    width: int
    span: int

    def __str__(self) -> str:
        return f"passes of {self.rows} x {self.width} tokens, after texts of up to {self.span}"


class CompiledForward:
    """Prompts run uncompiled, as does everything once a graph has failed."""

    def __init__(self, inner: PaddedForward, owner: PreTrainedModel, compiler: Compiler) -> None:
        """The graphs and the cache's memory last as long as `owner`."""
        self.inner, self.device = inner, inner.device
        self._works_ahead = compiler.works_ahead
        self._graphs, self._idle_memory = graphs_of(owner, compiler), idle_memory_of(owner)
        self._role = ""

    def new_cache(self, slots: int, features: Features | None) -> PinnedCache:
        self.inner.new_cache(slots, features)  # which learns of the features
        self._role = f", with the inputs of the layers {features.layers}" if features else ""
        return PinnedCache(slots, features, self._idle_memory)

    def __call__(self, lines: Sequence[Line], cache: PinnedCache) -> Sequence[Tensor]:
        cache.make_room(max(slot.end for slot in written_slots(lines, cache)))
        # A buffer's shape shows only in a pass, so a cache's first one is uncompiled.
        if self._graphs.failure is None and cache.buffers and (shape := self._shape(lines, cache)):
            try:
                # One mode for all, or each would have graphs of its own.
                with torch.inference_mode(False), torch.no_grad():
                    results = self._run(lines, cache, shape)
            except CompileError as error:
                self._graphs.give_up(str(error))
            else:
                return self.inner.by_line(results, lines)
        return self.inner(lines, cache)

    def _shape(self, lines: Sequence[Line], cache: PinnedCache) -> _Shape | None:
        if any(not line.outputs or len(line.slot.guesses) > _MOST_GUESSES for line in lines):
            return None
        needed = max(len(line.places) for line in lines)
        width = next((each for each in self._widths(cache) if each >= needed), None)
        return None if width is None else _Shape(cache.rows, width, cache.span)

    def _widths(self, cache: PinnedCache) -> list[int]:
        block = self.inner.block_size
        # A block head reads what the target's last pass has kept, and that costs it little.
        widths = widths_for(cache.rows)
        return [block + each for each in widths[1:]] if block else list(widths)

    def _run(self, lines: Sequence[Line], cache: PinnedCache, shape: _Shape) -> Tensor:
        states = self.inner.states_for(lines, cache)
        if self._works_ahead:
            self._compile_other_widths(cache, shape, None if states is None else states[0])
        self._move(cache, cache.take_moves())
        by_row: list[Line | None] = [None] * shape.rows
        for line in lines:
            by_row[line.slot.index] = line
        arguments = self._arguments(by_row, cache, shape, states)
        results = self._graphs.run(_compiled_pass, name := f"{shape}{self._role}", *arguments)
        if self._graphs.needs_check(_compiled_pass, name):
            ours = [*_used(results, lines), *_written(cache, lines)]
            expected = [*_used(_compiled_pass(*arguments), lines), *_written(cache, lines)]
            if not _are_close(ours, expected):
                raise CompileError("its compiled pass did not give the uncompiled one's results")
            self._graphs.count_check(_compiled_pass, name)
        if len(lines) == shape.rows:
            return results
        return torch.stack([results[line.slot.index] for line in lines])

    def _arguments(
        self,
        by_row: Sequence[Line | None],
        cache: PinnedCache,
        shape: _Shape,
        states: Sequence[Tensor] | None,
    ) -> tuple[Any, ...]:
        planes, guesses, seen = Layout.of(by_row, shape.width, _MOST_GUESSES, shape.span)
        numbers, flags = upload_together([*planes, guesses], seen, self.device)
        padded = None
        if states is not None:
            width = shape.width - self.inner.block_size
            padded = states[0].new_zeros(shape.rows, width, states[0].shape[1])
            for line, own in zip(filter(None, by_row), states, strict=False):
                padded[line.slot.index, width - len(own) :] = own
        return self.inner, FixedBuffers(cache), numbers.detach(), flags.detach(), padded, *shape

    def _compile_other_widths(self, cache: PinnedCache, shape: _Shape, like: Tensor | None) -> None:
        """On padding alone, which proves nothing. So each is checked when it is first used."""
        for width in self._widths(cache):
            other = shape._replace(width=width)
            if not self._graphs.has(_compiled_pass, name := f"{other}{self._role}"):
                states = None if like is None else [like]
                arguments = self._arguments([None] * shape.rows, cache, other, states)
                self._graphs.run(_compiled_pass, name, *arguments)
                self._move(cache, [0, -1, -1])

    def _move(self, cache: PinnedCache, moves: list[int]) -> None:
        """Puts kept guesses into their cells. Uncompiled, that takes operations for each layer."""
        name = f"moves in {cache.rows} x {cache.span} cells{self._role}"
        size = 3 * _MOVES_FOR_A_ROW * cache.rows
        buffers = [cache.buffers[part] for part in sorted(cache.buffers, key=repr)] if moves else []
        # In order, since a later move may write where an earlier one reads.
        for start in range(0, len(moves), size):
            piece = moves[start : start + size]
            filled = upload_ids(piece + [0, -1, -1] * ((size - len(piece)) // 3), self.device)
            is_new = not self._graphs.has(_compiled_moves, name)
            if not is_new and not self._graphs.needs_check(_compiled_moves, name):
                self._graphs.run(_compiled_moves, name, buffers, filled)
                continue
            slots, sources, targets = filled.view(-1, 3).unbind(1)
            expected = [buffer[slots, :, sources] for buffer in buffers]
            try:
                self._graphs.run(_compiled_moves, name, buffers, filled)
                if not _are_close([buffer[slots, :, targets] for buffer in buffers], expected):
                    raise CompileError("its compiled code did not move the guesses that were kept")
            except CompileError:
                for buffer, states in zip(buffers, expected, strict=True):
                    buffer[slots, :, targets] = states
                cache.move(upload_ids(moves[start + size :], self.device))
                raise
            self._graphs.count_check(_compiled_moves, name)


def _compiled_pass(
    forward: PaddedForward,
    cache: FixedBuffers,
    numbers: Tensor,
    flags: Tensor,
    states: Tensor | None,
    rows: int,
    width: int,
    span: int,
) -> Tensor:
    planes, spots = numbers.split([4 * rows * width, 2 * rows * _MOST_GUESSES])
    tokens, positions, cells, trunk_end = planes.view(4, rows, width).unbind()
    guess_cells, guess_positions = spots.view(rows, _MOST_GUESSES, 2).unbind(2)
    guesses = Guesses(guess_cells, guess_positions, flags.view(rows, width, _MOST_GUESSES))
    at = Placement(list(range(rows)), torch.arange(rows, device=numbers.device), cells, span)
    batch = ForwardBatch(tokens, positions, at, False, trunk_end, guesses, {}, states)
    return forward.run_batch(batch, cache, forward.block_size or width)


def _compiled_moves(buffers: list[Tensor], moves: Tensor) -> None:
    slots, sources, targets = moves.view(-1, 3).unbind(1)
    for buffer in buffers:
        buffer[slots, :, targets] = buffer[slots, :, sources]


def _used(results: Tensor, lines: Sequence[Line]) -> list[Tensor]:
    return [results[line.slot.index, -line.outputs :] for line in lines]


def _written(cache: PinnedCache, lines: Sequence[Line]) -> list[Tensor]:
    """Copies of the states that the lines have put into the cache, as [tokens, heads, size]."""
    cells = [(x.slot.index, slice(x.places[0].cell, x.places[-1].cell + 1)) for x in lines]
    return [
        torch.cat([buffer[index, :, own].transpose(0, 1) for index, own in cells])
        for buffer in cache.buffers.values()
    ]


def _are_close(ours: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    """By the mean over each tensor's tokens, since rounding can send a token to other experts."""
    is_half = any(each.dtype.itemsize < 4 for each in expected)
    errors = []
    for pair in zip(ours, expected, strict=True):
        found, wanted = (each.flatten(1).float().nan_to_num(1e9, 1e9, -1e9) for each in pair)
        errors.append(((found - wanted).norm(dim=1) / wanted.norm(dim=1).clamp(min=1e-9)).mean())
    return float(torch.stack(errors).max()) <= (_HALF_TOLERANCE if is_half else _FP32_TOLERANCE)
