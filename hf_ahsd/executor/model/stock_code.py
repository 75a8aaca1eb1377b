"""Tells whether a model still runs the code that torch and transformers ship, and nothing else."""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from hf_ahsd.kernels.library import core_name
from hf_ahsd.quantize.layers import QuantizedGuard, QuantizedLayer
from hf_ahsd.quantize.packed_layers import PackedLayer
from hf_ahsd.quantize.quantizing import upcast_embedding
from hf_ahsd.support.compat import (
    ACCELERATE_HOOK,
    COMPILED_FROM,
    GLOBAL_HOOKS,
    NORM_HELPER,
    attention_back_end,
    forward_hooks,
)
from hf_ahsd.support.model_copies import weights_state

_STOCK_CLASSES = (
    "torch.nn.modules.",
    "transformers.activations",
    "transformers.models.",
    "transformers.pytorch_utils",
)
#: A hook that trainers leave on the embedding. It changes no number.
_FOR_CHECKPOINTING = ".enable_input_require_grads.<locals>.make_inputs_require_grads"
_MIXED_PRECISION = ("accelerate.utils.operations", "torch.amp.autocast_mode")
_NOISE = re.compile("drop|jitter")
_METHODS = ("__call__", "forward", NORM_HELPER)
# Where `kernels` is installed, transformers wraps some of its functions in that package's objects.
# It calls `fla` and `causal_conv1d` only on a GPU.
_STOCK_PACKAGES = ("builtins", "causal_conv1d", "fla", "kernels", "peft", "torch", "transformers")


def is_unmodified(model: PreTrainedModel) -> bool:
    return modification_of(model) is None


def modification_of(model: PreTrainedModel, allows_lora: bool = False) -> str | None:
    """What the model runs beside stock code. Our packed and quantized layers count as stock."""
    if hooked := hooked_module(model):
        return f"there is a hook or a patched forward on {hooked}"
    classes = _classes(model.modules())
    for kind in classes:
        if not (kind.__module__.startswith(_STOCK_CLASSES) or (allows_lora and _is_lora(kind))):
            return f"the model has a module of the class {kind.__module__}.{kind.__name__}"
    for function in _code(classes, model.config):
        if not _is_stock(function):
            return f"the model's code is patched, at {getattr(function, '__name__', function)}"
    return None


def hooked_module(model: PreTrainedModel) -> str | None:
    """The first module in which a hook or a patched forward runs."""
    if any(GLOBAL_HOOKS):
        return "all modules"
    for name, module in model.named_modules():
        if _foreign_hooks(module) or ("forward" in vars(module) and not _is_trainers(module)):
            return name or "the model"
    return None


def _is_trainers(module: nn.Module) -> bool:
    """Whether its patched forward is the class's own, inside only what trainers put around it.

    accelerate adds mixed precision, and TRL a loss that is computed only if it is asked for.
    """
    function = getattr(vars(module)["forward"], "__func__", None)
    while function is not None and function is not type(module).forward:
        home = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
        if home == "trl.trainer.utils":
            inner = inspect.getclosurevars(function).nonlocals.get("original_forward")
            function = getattr(inner, "__func__", None)
        else:
            function = getattr(function, "__wrapped__", None) if home in _MIXED_PRECISION else None
    return function is not None


def active_dropout(model: PreTrainedModel) -> str | None:
    """The name of a setting that makes the model's passes random, if it is in training mode."""
    for prefix, module in model.named_modules():
        for name, value in vars(module).items() if module.training else ():
            is_noise = _NOISE.search(name) or (name == "p" and "Dropout" in type(module).__name__)
            if is_noise and isinstance(value, float) and value > 0:
                return f"{prefix}.{name}".lstrip(".")
    return None


def is_lora_layer(module: nn.Module) -> bool:
    return _is_lora(type(module))


def code_of(model: PreTrainedModel) -> tuple[Callable[..., Any], ...]:
    """The functions that a pass runs, down to the helpers in the model's own source file."""
    return _code(_classes(model.modules()), model.config)


def settings_of(model: nn.Module) -> list[object]:
    """All that a module's forward may read, apart from tensors."""
    plain = bool, int, float, str, type(None)
    return [
        (type(each), [(k, v) for k, v in vars(each).items() if isinstance(v, plain)])
        for each in model.modules()
    ]


def _is_lora(kind: type) -> bool:
    return (kind.__module__, kind.__name__) == ("peft.tuners.lora.layer", "Linear")


def _classes(modules: Iterable[nn.Module]) -> list[Any]:
    ours = PackedLayer, QuantizedLayer, QuantizedGuard
    return [kind for kind in dict.fromkeys(map(type, modules)) if not issubclass(kind, ours)]


def _code(classes: list[Any], config: PreTrainedConfig) -> tuple[Callable[..., Any], ...]:
    waiting = [getattr(kind, name) for kind in classes for name in _METHODS if hasattr(kind, name)]
    waiting += filter(None, [ALL_ATTENTION_FUNCTIONS.get(attention_back_end(config))])
    found = {}
    while waiting:
        if id(function := waiting.pop()) not in found:
            found[id(function)] = function
            waiting += _callees(function)
    return tuple(found.values())


def _callees(function: Callable[..., object]) -> Iterator[Callable[..., Any]]:
    if isinstance(function, nn.Module):  # as `kernels` makes of a function
        yield vars(function).get("forward", type(function).forward)
    if not (inspect.isfunction(function) and _is_stock(function)):
        return
    # A decorator holds what it wraps in its closure.
    held = [cell.cell_contents for cell in function.__closure__ or ()]
    yield from filter(inspect.isfunction, held)
    if function.__globals__.get("__name__", "").startswith("transformers.models."):
        named = (function.__globals__.get(name) for name in function.__code__.co_names)
        yield from (each for each in named if callable(each) and not inspect.isclass(each))


def _is_stock(function: Callable[..., object]) -> bool:
    # Not by a function's `__module__`, which `functools.wraps` copies to a patch.
    is_python = inspect.isfunction(function)
    home = function.__globals__.get("__name__", "") if is_python else type(function).__module__
    return not inspect.ismethod(function) and home.partition(".")[0] in _STOCK_PACKAGES


def _foreign_hooks(module: nn.Module) -> list[object]:
    # transformers leaves its own idle hooks behind after a call with `output_hidden_states`.
    return [
        hook
        for hooks in forward_hooks(module)
        for hook in hooks.values()
        if not getattr(hook, "__module__", "").startswith("transformers.utils.")
        and hook is not upcast_embedding
        and not getattr(hook, "__qualname__", "").endswith(_FOR_CHECKPOINTING)
    ]


def adapter_name_hooks(module: nn.Module) -> list[int]:
    """The keys of the hooks with which PEFT gives each row of a batch its own LoRA adapter."""
    hooks = forward_hooks(module)[1].items()
    return [key for key, hook in hooks if "adapter_names" in getattr(hook, "keywords", ())]


def has_hidden_state(model: PreTrainedModel) -> bool:
    """Whether a hook or a patch runs in its passes, which may read anything without our knowing."""

    def is_patched(module: nn.Module) -> bool:
        patch = vars(module).get("forward")
        is_known = hasattr(module, ACCELERATE_HOOK) or hasattr(patch, COMPILED_FROM)
        return patch is not None and not (is_known or _is_trainers(module))

    def is_hooked(module: nn.Module) -> bool:
        return len(_foreign_hooks(module)) > len(adapter_name_hooks(module))

    return any(GLOBAL_HOOKS) or any(is_patched(each) or is_hooked(each) for each in model.modules())


def behaviour_of(model: PreTrainedModel, reads_matrices: bool = True) -> object:
    """All that decides what a pass computes, so that states are reused only while it is equal."""
    modules = list(model.modules())
    hooks = [key for each in modules for hooks in forward_hooks(each) for key in hooks]
    patches = [id(vars(each)["forward"]) for each in modules if "forward" in vars(each)]
    device = model.device.type.replace("meta", "cpu")
    autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    code = code_of(model), hooks, [list(each) for each in GLOBAL_HOOKS], patches, autocast
    return weights_state(model, reads_matrices), settings_of(model), code, core_name()
