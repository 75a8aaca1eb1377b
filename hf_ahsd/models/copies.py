"""Keeps a copy made from a model for as long as the model lives and its weights stay the same."""

import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from hf_ahsd.models.packed_layers import packed_layers

T = TypeVar("T")

_ADAPTER_STATE = ("_disable_adapters", "_active_adapter", "scaling")

_copies: weakref.WeakKeyDictionary[nn.Module, tuple[object, Any]] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def kept_copy(model: Any, kind: str, build: Callable[[], T]) -> T:
    """A model has one copy at a time. What `build` returns must not refer to the model."""
    # Adapters are switched on and off by flags, and packed matrices never change.
    switches = [[vars(each).get(name) for name in _ADAPTER_STATE] for each in model.modules()]
    packed = [weakref.ref(layer.matrix) for layer in packed_layers(model)]
    state = (kind, _fingerprint(model), repr(switches), packed, model.config.to_dict())
    with _lock:
        if model not in _copies or _copies[model][0] != state:
            _copies.pop(model, None)  # free the stale copy before building the next
            _copies[model] = (state, build())
        return _copies[model][1]


def _fingerprint(model: nn.Module) -> list[tuple[int, int]]:
    """Reads every weight, because edits through `.data` leave no other trace."""
    addresses, sums = [], []
    for weight in model.parameters():
        raw = weight.detach().reshape(-1).view(torch.uint8)
        aligned = len(raw) % 8 == 0 and raw.storage_offset() % 8 == 0
        words = raw.view(torch.int64) if aligned else raw
        addresses.append(weight.data_ptr())
        sums.append(words.sum() + words[::61].sum())  # the stride catches reordered rows
    return list(zip(addresses, torch.stack(sums).tolist(), strict=True))
