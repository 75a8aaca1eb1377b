"""Copies made from a model: shallow ones that share its tensors, and copies kept between calls."""

import copy
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_ahsd.support.compat import LORA_SWITCHES, edit_count, submodules
from hf_ahsd.support.memo import Memo

T = TypeVar("T")

_NEVER_COPIED = nn.Module, PreTrainedTokenizerBase
_COPY = Memo[object]()


def shallow_copy(
    model: PreTrainedModel, parts: Callable[[Any], object] = lambda _: False
) -> PreTrainedModel:
    """A model with the same tensors, whose attributes can be changed without touching `model`.

    The modules that `parts` picks are copied too, as are those above them. All others are shared.
    """
    return _copy_picked(model, lambda module: module is model or parts(module), {})


def _copy_picked(module: Any, is_picked: Callable[[Any], object], copies: dict[Any, Any]) -> Any:
    if module is None or module in copies:  # a module that stands in two places gets one copy
        return copies.get(module)
    children = {
        name: _copy_picked(child, is_picked, copies) for name, child in submodules(module).items()
    }
    if not is_picked(module) and children == submodules(module):
        return module
    copied = copies[module] = copy.copy(module)  # which leaves out what `module.compile()` has set
    vars(copied).update({k: v.copy() for k, v in vars(copied).items() if isinstance(v, dict | set)})
    vars(copied).pop("generate", None)  # left by `enable`, and bound to the original
    submodules(copied).update(children)
    return copied


def copy_beside_models(value: object, ready: Mapping[int, Any] | None = None) -> Any:
    """A deep copy that shares models and tokenizers. `ready` has further parts' copies, by id."""
    heavy = (part for part in parts_of(value) if isinstance(part, _NEVER_COPIED))
    return copy.deepcopy(value, {**{id(part): part for part in heavy}, **(ready or {})})


def parts_of(value: object) -> list[Any]:
    """An object's attributes, and the items of those that are lists."""
    held = getattr(getattr(value, "__self__", value), "__dict__", {}).values()
    return [part for each in held for part in (each if isinstance(each, list | tuple) else [each])]


def kept_copy(model: PreTrainedModel, kind: str, build: Callable[[], T]) -> T:
    """A model has one copy at a time. What `build` returns must not refer to the model."""
    return cast(T, _COPY.get(model, build, state=(kind, weights_state(model))))


def weights_state(model: PreTrainedModel, reads_matrices: bool = True) -> object:
    """A value that equals an earlier one only if weights, adapters and config are as they were.

    Unless it `reads_matrices`, it notes only where those lie, which is enough to read them there.
    """
    modules = list(model.modules())
    loose = [value for each in modules for value in vars(each).values() if torch.is_tensor(value)]
    tensors = [*model.parameters(), *model.buffers(), *loose]
    # The core makes copies of all that is no matrix, and of these.
    copied = [each for name, each in model.named_parameters() if "bias" in name or "conv" in name]
    tensors += [] if reads_matrices else [each.flatten() for each in copied if each.dim() > 1]
    switches = repr([[vars(each).get(name) for name in LORA_SWITCHES] for each in modules])
    # A quantized weight is never changed, only replaced.
    quantized = [weakref.ref(each.quantized) for each in modules if "quantized" in vars(each)]
    return _checksums(tensors, reads_matrices), quantized, switches, model.config.to_dict()


def _checksums(tensors: list[Tensor], reads_matrices: bool) -> list[object]:
    """Reads every weight, because edits through `.data` leave no other trace."""
    found: list[object] = []
    sums: dict[torch.device, list[torch.Tensor]] = {}
    for tensor in tensors:
        if type(raw := tensor.detach()) is not torch.Tensor or raw.is_meta or raw.is_quantized:
            found.append((id(tensor), raw.is_inference() or edit_count(tensor)))  # it has no bytes
            continue
        found.append((tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()))
        if tensor.dim() > 1 and not reads_matrices:
            continue
        raw = raw.reshape(-1).view(torch.uint8)
        is_aligned = raw.numel() and len(raw) % 8 == 0 and raw.storage_offset() % 8 == 0
        words = raw.view(torch.int64) if is_aligned else raw
        # The stride catches reordered rows.
        sums.setdefault(raw.device, []).append(words.sum() + words[::61].sum())
    return found + [torch.stack(each).tolist() for each in sums.values()]
