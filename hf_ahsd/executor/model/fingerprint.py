"""Names what a model computes, in a way that holds in another process too."""

import inspect
import json
from collections.abc import Callable, Iterator

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel

from hf_ahsd.executor.model.stock_code import adapter_name_hooks, code_of, has_hidden_state
from hf_ahsd.kernels.library import core_name
from hf_ahsd.kernels.structs import VERSION
from hf_ahsd.kernels.timings.timing import device_name
from hf_ahsd.support.compat import LORA_SWITCHES, attention_back_end
from hf_ahsd.support.devices import execution_device
from hf_ahsd.support.hashing import bytes_of_tensor, content_hash
from hf_ahsd.support.model_kinds import unwrap
from hf_ahsd.support.version import __version__

_PLAIN = bool, int, float, str, type(None)
#: Settings that say where a model came from.
_ORIGINS = ("name_or_path", "_name_or_path", "_commit_hash")


def fingerprint_of(model: PreTrainedModel, *how_it_runs: object) -> str | None:
    """A hash of the weights, the settings, the code and the kernels. It reads every weight.

    Returns None for a model with a hook, or with weights that have no bytes to read.
    """
    tensors = dict(_tensors(model := unwrap(model)))
    is_hooked = has_hidden_state(model) or any(map(adapter_name_hooks, model.modules()))
    if is_hooked or not all(map(_has_bytes, tensors.values())):
        return None
    device = execution_device(model)
    description = [
        [__version__, VERSION, core_name(), torch.__version__, transformers.__version__],
        device_name(device) if device.type != "cpu" else torch.backends.cpu.get_cpu_capability(),
        torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
        torch.get_float32_matmul_precision(),
        how_it_runs,
        {name: value for name, value in model.config.to_dict().items() if name not in _ORIGINS},
        attention_back_end(model.config),
        [(name, each.dtype, each.shape, each.device) for name, each in tensors.items()],
        list(map(_settings, model.modules())),
        sorted(map(_code, code_of(model))),
    ]

    def parts() -> Iterator[bytes | np.ndarray]:
        yield json.dumps(description, default=_as_json).encode()
        yield from map(bytes_of_tensor, tensors.values())

    return content_hash(parts())


def _tensors(model: PreTrainedModel) -> Iterator[tuple[str, Tensor]]:
    yield from model.named_parameters()
    yield from model.named_buffers()
    for prefix, module in model.named_modules():
        for name, value in vars(module).items():
            if torch.is_tensor(value := value.panels if name == "quantized" else value):
                yield f"{prefix}.{name}", value


def _has_bytes(tensor: Tensor) -> bool:
    return type(raw := tensor.detach()) is Tensor and not (raw.is_meta or raw.is_quantized)


def _settings(module: torch.nn.Module) -> object:
    return type(module).__qualname__, {
        name: value
        for name, value in sorted(vars(module).items())
        if name in LORA_SWITCHES or (isinstance(value, _PLAIN) and name not in _ORIGINS)
    }


def _code(function: Callable[..., object]) -> str:
    if not inspect.isfunction(function):
        return getattr(function, "__qualname__", type(function).__qualname__)
    code = function.__code__
    constants = [each for each in code.co_consts if isinstance(each, _PLAIN)]
    return repr([function.__qualname__, code.co_code, code.co_names, constants])


def _as_json(value: object) -> object:
    # The order of a set differs from process to process.
    return sorted(map(repr, value)) if isinstance(value, set | frozenset) else repr(value)
