"""Keeps a model from being quantized under a call that is running on it."""

import contextlib
from collections.abc import Iterator

from torch import nn

from hf_ahsd.support.locks import fork_safe_lock

_lock = fork_safe_lock()
_generating: list[nn.Module] = []
_changing: list[nn.Module] = []


def generating(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    message = "Another thread is quantizing this model. Generate once that is done."
    return _claim(model, _generating, _changing, message)


def changing(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    message = "This model is generating, so it cannot be quantized. Wait for the call to end."
    return _claim(model, _changing, _generating, message)


@contextlib.contextmanager
def _claim(
    model: nn.Module, own: list[nn.Module], rivals: list[nn.Module], message: str
) -> Iterator[None]:
    with _lock:
        # One may hold the model and the other a wrapper around it.
        if any(model in rival.modules() or rival in model.modules() for rival in rivals):
            raise RuntimeError(message)
        own.append(model)
    try:
        yield
    finally:
        with _lock:
            own.remove(model)
