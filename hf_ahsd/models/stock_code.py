"""Tells whether a model still runs the code that torch and transformers ship, and nothing else."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn
from torch.nn.modules import module as every_module
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from hf_ahsd.models.int8_layers import is_int8
from hf_ahsd.models.packed_layers import is_packed

_STOCK_CLASSES = (
    "torch.nn.modules.",
    "transformers.activations",
    "transformers.models.",
    "transformers.pytorch_utils",
)
# Where `kernels` is installed, transformers wraps some of its functions in that package's objects.
_STOCK_PACKAGES = ("builtins", "kernels", "torch", "transformers")


def is_unmodified(model: Any) -> bool:
    """Layers that `pack_weights` has taken over are no modification."""
    return (
        not (every_module._global_forward_hooks or every_module._global_forward_pre_hooks)
        and not any(map(_foreign_hooks, model.modules()))
        and has_stock_code(model)
    )


def has_stock_code(model: Any) -> bool:
    modules = list(model.modules())
    return (
        not any("forward" in vars(each) for each in modules)
        and all(kind.__module__.startswith(_STOCK_CLASSES) for kind in _classes(modules))
        and all(map(_is_stock, code_of(model)))
    )


def code_of(model: Any) -> tuple[Callable[..., Any], ...]:
    """The functions that a pass runs, down to the helpers in the model's own source file."""
    found = {}
    waiting = [each for kind in _classes(model.modules()) for each in (kind.forward, kind.__call__)]
    waiting += [kind._norm for kind in _classes(model.modules()) if hasattr(kind, "_norm")]
    waiting += filter(None, [ALL_ATTENTION_FUNCTIONS.get(model.config._attn_implementation)])
    while waiting:
        if id(function := waiting.pop()) not in found:
            found[id(function)] = function
            waiting += _callees(function)
    return tuple(found.values())


def settings_of(model: nn.Module) -> list[object]:
    """All that a module's forward may read, apart from tensors."""
    plain = bool, int, float, str, type(None)
    return [
        (type(each), [(k, v) for k, v in vars(each).items() if isinstance(v, plain)])
        for each in model.modules()
    ]


def _classes(modules: Iterable[nn.Module]) -> list[Any]:
    layers = {type(each): each for each in modules}
    return [kind for kind, each in layers.items() if not (is_int8(each) or is_packed(each))]


def _callees(function: Any) -> Iterator[Callable[..., Any]]:
    if not inspect.isfunction(function):
        return
    if hasattr(function, "__wrapped__"):
        yield function.__wrapped__
    if function.__globals__.get("__name__", "").startswith("transformers.models."):
        named = (function.__globals__.get(name) for name in function.__code__.co_names)
        yield from (each for each in named if callable(each) and not inspect.isclass(each))


def _is_stock(function: Any) -> bool:
    # Not by a function's `__module__`, which `functools.wraps` copies to a patch.
    is_python = inspect.isfunction(function)
    home = function.__globals__.get("__name__", "") if is_python else type(function).__module__
    return not inspect.ismethod(function) and home.partition(".")[0] in _STOCK_PACKAGES


def _foreign_hooks(module: nn.Module) -> list[Any]:
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    # transformers leaves its own idle hooks behind after a call with `output_hidden_states`.
    return [
        hook
        for hook in hooks
        if not getattr(hook, "__module__", "").startswith("transformers.")
        and getattr(hook, "__name__", None) != "widen_embedding"
    ]
