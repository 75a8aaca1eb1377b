"""A stand-in for a CUDA graph that is as unforgiving as the real one."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class Address:
    """Where a tensor lay at the capture. It does not keep that memory alive."""

    def __init__(self, tensor):
        self._memory, self._dtype = weakref.ref(tensor.untyped_storage()), tensor.dtype
        self._layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def read(self):
        assert self._memory() is not None, "The graph reads memory that has been freed."
        return torch.empty(0, dtype=self._dtype).set_(self._memory(), *self._layout)


class FakeGraph(TorchDispatchMode):
    """Replays the recorded operations on the recorded addresses. No Python runs again."""

    def __init__(self):
        super().__init__()
        self._operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        outputs = tree_leaves(result)
        assert all(isinstance(each, torch.Tensor) for each in outputs), "A capture cannot wait."
        inputs = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        given = {each.untyped_storage().data_ptr() for each in inputs}
        is_new = outputs[0].untyped_storage().data_ptr() not in given
        if is_new or operation._schema.is_mutable:
            addresses = tree_map_only(torch.Tensor, Address, (args, kwargs or {}))
            self._operations.append((operation, addresses, outputs * is_new))
        return result

    @torch.inference_mode()
    def replay(self):
        for operation, addresses, pool in self._operations:
            args, kwargs = tree_map_only(Address, Address.read, addresses)
            for held, value in zip(pool, tree_leaves(operation(*args, **kwargs)), strict=False):
                held.copy_(value)


def capture(step, device, shared):
    """In place of `hf_ahsd.executor.forward.graphs.capture`."""
    assert not torch.is_inference_mode_enabled(), "That would break the user's later captures."
    with FakeGraph() as graph:
        logits = step()
    return (lambda: graph.replay() or logits), shared
