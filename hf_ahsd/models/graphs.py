"""Replays a lean draft's steps as CUDA graphs. It has not been run or measured on a GPU yet.

A graph needs fixed shapes and addresses, so a step is padded to one of a few widths and spans, and
its inputs are copied into the tensors that the graph was captured on.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from hf_ahsd.models.cache import LaneCache, Placement
from hf_ahsd.models.layout import Block
from hf_ahsd.models.lean import LeanForward

Step = Callable[[], Tensor]

_WIDTHS = (4, 16)  # anything wider is a prompt, and is read once
_SPAN_STEP = 256  # one capture then serves a whole answer of the usual length


class _Graph(NamedTuple):
    inputs: list[Tensor]
    replay: Step


class GraphedForward:
    """Lives for one call, because its graphs hold the addresses of that call's cache."""

    def __init__(self, lean: LeanForward) -> None:
        self.device = lean.device
        self._lean = lean
        self._graphs: dict[Any, _Graph] = {}
        self._allocations = 0

    @torch.inference_mode()
    def __call__(self, block: Block, cache: LaneCache, outputs: int) -> Tensor:
        at, used = block.placement, block.tokens.shape[1]
        span = -(-at.span // _SPAN_STEP) * _SPAN_STEP
        if used > _WIDTHS[-1] or not cache.reserve(span):
            return self._lean(block, cache, outputs)
        if cache.allocations != self._allocations:
            self._graphs, self._allocations = {}, cache.allocations

        width = next(width for width in _WIDTHS if width >= used)
        left = (width - used, 0)
        inputs = [pad(block.tokens, left), pad(block.positions, left)]
        inputs += [pad(at.cells, left, value=-1), at.slot_index]
        for mask in self._lean.masks(block):
            hidden = pad(mask, (0, span - at.span), value=torch.finfo(mask.dtype).min)
            inputs.append(pad(hidden, (0, 0, *left)))

        shape = (len(at.slots), at.run and at.run.start, width, span)
        if shape not in self._graphs:
            self._graphs[shape] = self._capture(inputs, at.slots, span, cache)
        for fixed, value in zip(self._graphs[shape].inputs, inputs, strict=True):
            fixed.copy_(value)
        return self._graphs[shape].replay()[:, -outputs:].clone()

    def _capture(
        self, inputs: list[Tensor], slots: list[int], span: int, cache: LaneCache
    ) -> _Graph:
        tokens, positions, cells, slot_index, *masks = fixed = [each.clone() for each in inputs]
        at = Placement(slots, cells, span, padded=True)
        at.slot_index = slot_index

        def step() -> Tensor:
            return self._lean.run(tokens, positions, masks, at, cache, tokens.shape[1])

        return _Graph(fixed, capture(step, self.device))


def capture(step: Step, device: torch.device) -> Step:
    """`step` runs more than once here. That is harmless: it writes the same states each time."""
    with torch.cuda.device(device):
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()  # lets the libraries set up their workspaces, which a capture forbids
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            logits = step()

    def replay() -> Tensor:
        graph.replay()
        return logits

    return replay
