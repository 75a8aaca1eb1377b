"""Replays a lean draft's steps as CUDA graphs. It has not been run or measured on a GPU yet.

A graph needs fixed shapes and addresses. So a step is padded to all the slots, one of two widths
and a span that is a power of two, and it runs on cache buffers that outlive the call.
"""

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_ahsd.executor.forward.batch import ForwardBatch, PaddedForward
from hf_ahsd.executor.forward.lean import LeanForward
from hf_ahsd.executor.kv.dense import DenseCache, Part, Placement
from hf_ahsd.support.memo import Memo

Step = Callable[[], Tensor]

_WIDTHS = (4, 16)  # anything wider is a prompt, and is read once
_SHORTEST_SPAN = 256  # one capture then serves a whole answer of the usual length
_capturing = threading.Lock()  # torch allows one capture at a time in a process


class _Graph(NamedTuple):
    inputs: list[Tensor]
    replay: Step
    #: A graph knows only addresses. The step holds every tensor that it reads, and so keeps them.
    step: Step


@dataclass
class _Workspace:
    """Cache buffers with the graphs that were captured on them. It serves one call at a time."""

    cache: DenseCache
    graphs: dict[tuple[int, int], _Graph] = field(default_factory=dict)
    #: Graphs never run at once, so they share a memory pool. That takes one stream for all.
    shared: Any = None


#: For each draft, the workspace of its latest call, unless another call has taken it.
_IDLE = Memo[list[_Workspace]]()


class GraphedForward(PaddedForward):
    def __init__(self, lean: LeanForward) -> None:
        self.device = lean.device
        self._lean = lean
        idle = _IDLE.get(lean, list)
        try:
            self._held = [idle.pop()]
        except IndexError:  # tried, not asked first, since another thread may take it meanwhile
            self._held = []
        weakref.finalize(self, idle.__setitem__, slice(None), self._held)

    @torch.inference_mode()
    def run_batch(self, batch: ForwardBatch, cache: DenseCache, outputs: int) -> Tensor:
        at, used = batch.placement, batch.tokens.shape[1]
        span = max(_SHORTEST_SPAN, 1 << (at.span - 1).bit_length())
        if used > _WIDTHS[-1] or not cache.pin(span):
            return self._lean.run_batch(batch, cache, outputs)
        workspace, width = self._workspace(cache), next(w for w in _WIDTHS if w >= used)
        masks = [batch.mask(_first(cache.buffers).dtype, window) for window in self._lean.windows]
        if (width, span) not in workspace.graphs:
            workspace.graphs[width, span] = self._capture(workspace, width, span, masks)
        graph = workspace.graphs[width, span]

        tokens, positions, cells, *fixed_masks = graph.inputs
        _make_idle(positions, cells, fixed_masks)
        for fixed, value in (
            (tokens, batch.tokens),
            (positions, batch.positions),
            (cells, at.cells),
        ):
            fixed[at.slot_index, -used:] = value
        for fixed, mask in zip(fixed_masks, masks, strict=True):
            fixed[at.slot_index, :, -used:, : at.span] = mask
        return graph.replay()[at.slot_index, -outputs:]

    def _workspace(self, cache: DenseCache) -> _Workspace:
        """One whose buffers the cache uses from now on."""
        kept = self._held[0].cache.buffers if self._held else {}
        if kept and _first(kept) is _first(cache.buffers):
            return self._held[0]
        cells = _first(cache.buffers).shape[2]
        if not kept or len(_first(kept)) != cache.slots or _first(kept).shape[2] < cells:
            self._held[:] = [_Workspace(DenseCache(cache.slots))]
            self._held[0].cache.buffers = dict(cache.buffers)
        else:
            for part, buffer in cache.buffers.items():
                kept[part].zero_()[:, :, : buffer.shape[2]] = buffer
            cache.buffers = dict(kept)
        return self._held[0]

    def _capture(self, workspace: _Workspace, width: int, span: int, masks: list[Tensor]) -> _Graph:
        cache, lean = workspace.cache, weakref.proxy(self._lean)
        slots = torch.arange(cache.slots, device=self.device)
        tokens, positions, cells = slots.new_zeros(3, cache.slots, width)
        fixed_masks = [mask.new_empty(cache.slots, 1, width, span) for mask in masks]
        _make_idle(positions, cells, fixed_masks)
        at = Placement(list(range(cache.slots)), slots, cells, span)

        def step() -> Tensor:
            return lean.run(tokens, positions, fixed_masks, at, cache, width)

        # Before torch 2.11, the first capture makes tensors that every later one has to write.
        with _capturing, torch.inference_mode(False), torch.no_grad():
            replay, workspace.shared = capture(step, self.device, workspace.shared)
        return _Graph([tokens, positions, cells, *fixed_masks], replay, step)


def _first(buffers: dict[Part, Tensor]) -> Tensor:
    return next(iter(buffers.values()))


def _make_idle(positions: Tensor, cells: Tensor, masks: list[Tensor]) -> None:
    """Every token becomes padding, which sees the first cell and writes to the unread last."""
    positions.zero_()
    cells.fill_(-1)
    for mask in masks:
        mask.fill_(torch.finfo(mask.dtype).min)[..., 0].zero_()


def capture(step: Step, device: torch.device, shared: Any) -> tuple[Step, Any]:
    """The replay, and its pool and stream. `step` runs here too, on nothing but padding."""
    with torch.cuda.device(device):
        pool, stream = shared or (None, torch.cuda.Stream())
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()  # lets the libraries set up their workspaces, which a capture forbids
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            logits = step()

    def replay() -> Tensor:
        graph.replay()
        return logits

    return replay, (graph.pool(), stream)
