"""Loads weights into an int8 model as `from_pretrained` reads them, one tensor at a time."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from hf_ahsd.quantize.int8_layers import Int8TiedHead, int8_layers
from hf_ahsd.quantize.memory import drop_mapped_pages, return_freed_memory
from hf_ahsd.quantize.quantizing import (
    embedding_tables,
    finish_quantizing,
    quantizable_weights,
    quantize_weight_of,
)
from hf_ahsd.support.compat import keep_own_names_when_saving, mark_loaded

_FLOAT_TYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


def untied_weights(model: Any) -> set[str]:
    """A tied weight is quantized after loading, since transformers ties it only then."""
    tied = model.all_tied_weights_keys
    return set(quantizable_weights(model)) - {*tied, *tied.values()}


class QuantizeOnArrival:
    """The conversion that transformers applies to each weight that it has read."""

    def __init__(self, files: Collection[Any]) -> None:
        self._files = {str(Path(file).resolve()) for file in files}

    def convert(self, tensors: dict[str, Any], model: Any, missing_keys: set[str], **_: Any) -> Any:
        for name, value in tensors.items():
            weight = value[0] if isinstance(value, list) else value
            layer = quantize_weight_of(model, name, weight)
            missing_keys.discard(name)
            # A bias that the checkpoint lacks still has to be initialized.
            if name.removesuffix("weight") + "bias" not in missing_keys:
                mark_loaded(layer)
            drop_mapped_pages(weight, self._files)
        return {}


def prepare_for_saved(model: Any, files: Sequence[Any], expected: int) -> set[str]:
    """Lay the empty model out as the files are. Returns the names of the int8 tensors."""
    stored = _stored_types(files)

    def stored_type(name: str) -> str | None:
        prefix = f"{model.base_model_prefix}."  # the file may be of a model with another head
        return (
            stored.get(name) or stored.get(prefix + name) or stored.get(name.removeprefix(prefix))
        )

    names = set()
    for name, weight in list(model.named_parameters()):
        key = f"{name}.weight" if weight.dim() == 3 else name  # fused experts become a layer
        if stored_type(key) == "U8":
            layer = quantize_weight_of(model, name, torch.empty_like(weight, device="meta"))
            mark_loaded(layer)
            names.add(key)
    # Tables, and a head's exact rows, are kept in the dtype in which they were saved.
    for path, module in model.named_modules():
        name = "weight" if isinstance(module, nn.Embedding) else "exact_rows"
        dtype = _FLOAT_TYPES.get(stored_type(f"{path}.{name}") or "")
        if dtype and hasattr(module, name):
            getattr(module, name).data = getattr(module, name).data.to(dtype)
    missing = [group[0] for group in _needed_tensors(model) if not any(map(stored_type, group))]
    if missing:
        others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise ValueError(f"This int8 model is incomplete: it lacks {missing[0]}{others}.")
    if (found := list(stored.values()).count("U8")) < expected:
        raise ValueError(
            f"This int8 model is incomplete: it has {found} of {expected} int8 tensors."
        )
    return names


def _needed_tensors(model: Any) -> list[list[str]]:
    """Each with the names that it is tied to. A model with another head may have new weights."""
    names = [name for name, _ in model.named_buffers() if name.endswith(".exact_rows")]
    if type(model).__name__ in (model.config.architectures or ()):
        names += dict(model.named_parameters())
    tied = model.all_tied_weights_keys
    return [
        [name, *(each for pair in tied.items() if name in pair for each in pair)] for name in names
    ]


def finish_loading(model: Any, is_saved: bool) -> None:
    head = getattr(model.get_output_embeddings(), "weight", None)
    is_tied = any(table.weight is head for table in embedding_tables(model))
    for name in quantizable_weights(model):
        # What was saved as floats stays so, except a tied head.
        if not is_saved or (is_tied and model.get_parameter(name) is head):
            quantize_weight_of(model, name)
    finish_quantizing(model)
    return_freed_memory()


def prepare_to_save(model: Any) -> int:
    """Returns how many int8 tensors the file will have."""
    keep_own_names_when_saving(model)
    return len({each.int8 for each in int8_layers(model) if not isinstance(each, Int8TiedHead)})


def _stored_types(files: Sequence[Any]) -> dict[str, str]:
    types = {}
    for file in files:
        try:
            with safe_open(file, framework="pt") as tensors:
                names = tensors.keys()
                types.update({name: tensors.get_slice(name).get_dtype() for name in names})
        except SafetensorError as error:
            raise ValueError(f"{file} is damaged or cut off: {error}") from error
    return types
