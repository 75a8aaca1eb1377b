"""A back end for `torch.compile` that is as unforgiving as CUDA graphs, and counts its graphs."""

import math
import threading

import torch
from transformers import CompileConfig

INSIDE = "inside a graph"

_replaying = threading.Lock()
#: Graphs share their memory, so any replay may overwrite what the last one gave.
_last_outputs = []


class FakeGraphs:
    def __init__(self, spoil=None):
        """`spoil` changes each output, as a faulty compiler would."""
        self.graphs, self.replays, self._spoil = [], 0, spoil
        #: How often a graph met a fixed input at a new address, and had to be recorded for it.
        self.recordings = 0
        self.config = CompileConfig(backend=self, mode=None)
        self.config._compile_all_devices = True

    def __deepcopy__(self, memo):
        return self

    def __call__(self, graph, examples):
        self.graphs.append(graph)
        recorded = set()

        def replay(*inputs):
            assert _replaying.acquire(blocking=False), "Two threads replay at once."
            try:
                return self._replay(graph, inputs, recorded)
            finally:
                _replaying.release()

        return replay

    def _replay(self, graph, inputs, recorded):
        assert all(isinstance(each, torch.Tensor) for each in inputs), "A number would be frozen."
        addresses = tuple(each.data_ptr() for each in inputs if _is_fixed(each))
        self.replays, self.recordings = (
            self.replays + 1,
            self.recordings + (addresses not in recorded),
        )
        recorded.add(addresses)
        copied = [each for each in inputs if not _is_fixed(each) and not each.is_inference()]
        versions = [each._version for each in copied]
        with torch.profiler.record_function(INSIDE):
            with torch.inference_mode():
                while _last_outputs:
                    _last_outputs.pop().fill_(math.nan)
            outputs = graph(*inputs)
            outputs = [self._spoil(each) for each in outputs] if self._spoil else outputs
        assert versions == [each._version for each in copied], "It writes to an input's copy."
        _last_outputs.extend(each for each in outputs if each.is_floating_point())
        return outputs


def _is_fixed(tensor):
    return isinstance(tensor, torch.nn.Parameter) or hasattr(tensor, "_dynamo_static_input_type")
