"""Loads weights into a quantized model as `from_pretrained` reads them, one tensor at a time."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from hf_ahsd.kernels.structs import FLOATS
from hf_ahsd.quantize.layers import TiedHead, quantized_layers
from hf_ahsd.quantize.memory import drop_mapped_pages, drop_unedited_pages, return_freed_memory
from hf_ahsd.quantize.quantizing import (
    embedding_tables,
    finish_quantizing,
    quantizable_weights,
    quantize_weight_of,
)
from hf_ahsd.support.compat import keep_own_names_when_saving, mark_loaded

_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "U8": torch.uint8}


class _Stored(NamedTuple):
    dtype: torch.dtype | None
    shape: list[int]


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


def prepare_for_saved(model: Any, files: Sequence[Any], config: Any) -> set[str]:
    """Lay the empty model out as the files are. Returns the names of the quantized tensors."""
    stored = _stored_tensors(model, files)

    def find(name: str) -> _Stored | None:
        prefix = f"{model.base_model_prefix}."  # the file may be of a model with another head
        names = name, prefix + name, name.removeprefix(prefix)
        return next(filter(None, map(stored.get, names)), None)

    names = set()
    for name, weight in list(model.named_parameters()):
        key = f"{name}.weight" if weight.dim() == 3 else name  # fused experts become a layer
        found = next(filter(None, map(find, _with_tied_names(model, key))), None)
        if found and found.dtype == torch.uint8:
            panels = torch.empty(found.shape, dtype=torch.uint8, device="meta")
            try:
                mark_loaded(quantize_weight_of(model, name, panels, config.precision == "int8"))
            except ValueError as error:
                raise ValueError(f"The tensor {key} is damaged or cut off. {error}") from error
            names.add(key)
        elif found and found.shape != list(weight.shape) and _needs_every_weight(model):
            raise ValueError(f"The tensor {key} is damaged or cut off: it has {found.shape}.")
    # Tables, and a head's exact rows, are kept in the dtype in which they were saved.
    for path, module in model.named_modules():
        name = "weight" if isinstance(module, nn.Embedding) else "exact_rows"
        found = find(f"{path}.{name}")
        if found and found.dtype in FLOATS and hasattr(module, name):
            getattr(module, name).data = getattr(module, name).data.to(found.dtype)
    incomplete = f"This {config.precision} model is incomplete"
    if missing := [group[0] for group in _needed_tensors(model) if not any(map(find, group))]:
        others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise ValueError(f"{incomplete}: it lacks {missing[0]}{others}.")
    if (count := sum(each.dtype == torch.uint8 for each in stored.values())) < config.tensors:
        raise ValueError(f"{incomplete}: it has {count} of {config.tensors} quantized tensors.")
    return names


def _needed_tensors(model: Any) -> list[list[str]]:
    """Each with the names that it is tied to."""
    names = [name for name, _ in model.named_buffers() if name.endswith(".exact_rows")]
    if _needs_every_weight(model):
        names += dict(model.named_parameters())
    return [_with_tied_names(model, name) for name in names]


def _needs_every_weight(model: Any) -> bool:
    """A classifier that reads a language model's folder, for example, may have new weights."""
    return type(model).__name__ in (model.config.architectures or ()) or model.can_generate()


def _with_tied_names(model: Any, name: str) -> list[str]:
    return [
        name,
        *(each for pair in model.all_tied_weights_keys.items() if name in pair for each in pair),
    ]


def finish_loading(model: Any, is_saved: bool) -> None:
    if is_saved:
        _leave_the_files(model)
    head = getattr(model.get_output_embeddings(), "weight", None)
    is_tied = any(table.weight is head for table in embedding_tables(model))
    for name in quantizable_weights(model):
        # What was saved as floats stays so, except a tied head.
        if not is_saved or (is_tied and model.get_parameter(name) is head):
            quantize_weight_of(model, name)
    finish_quantizing(model)
    return_freed_memory()


def _leave_the_files(model: Any) -> None:
    """Mapped weights are slower: they may straddle cache lines, and get no huge pages."""
    copies = {}
    for layer in quantized_layers(model):
        if (mapped := layer.quantized) not in copies:
            copies[mapped] = mapped.copied()
            drop_unedited_pages(mapped.panels)
        layer.quantized = copies[mapped]


def prepare_to_save(model: Any) -> int:
    """Returns how many quantized tensors the file will have."""
    keep_own_names_when_saving(model)
    # A text model that reads a multimodal model's folder takes its dtype from here.
    model.config.get_text_config(decoder=True).dtype = model.dtype
    layers = quantized_layers(model)
    return len({each.quantized for each in layers if not isinstance(each, TiedHead)})


def _stored_tensors(model: Any, files: Sequence[Any]) -> dict[str, _Stored]:
    """By the model's names for them. A text model may be reading a multimodal model's files."""
    renamings = [
        each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)
    ]
    own, stored = model.state_dict().keys(), {}
    for file in files:
        try:
            with safe_open(file, framework="pt") as tensors:
                for name in tensors.offset_keys():
                    tensor = tensors.get_slice(name)
                    name = name if name in own else rename_source_key(name, renamings, [])[0]
                    stored[name] = _Stored(_DTYPES.get(tensor.get_dtype()), tensor.get_shape())
        except SafetensorError as error:
            raise ValueError(f"{file} is damaged or cut off: {error}") from error
    return stored
