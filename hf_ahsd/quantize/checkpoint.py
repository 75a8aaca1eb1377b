"""Loads weights into a quantized model as `from_pretrained` reads them, one tensor at a time."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from hf_ahsd.kernels.structs import FLOATS
from hf_ahsd.quantize.checks import check_all_finite, check_finite, warn_if_fragile
from hf_ahsd.quantize.layers import TiedHead, quantized_layers
from hf_ahsd.quantize.quantizing import (
    embedding_tables,
    finish_quantizing,
    quantizable_weights,
    quantize_weight_of,
)
from hf_ahsd.support.checkpoint_files import (
    check_no_scales,
    checkpoint_files,
    open_weights,
    read_mtp_head,
    read_tensors,
)
from hf_ahsd.support.compat import keep_own_names_when_saving, mark_loaded
from hf_ahsd.support.memory import drop_mapped_pages, drop_unedited_pages, return_freed_memory

_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "U8": torch.uint8}
_SIXTEEN_BITS = (torch.bfloat16, torch.float16)


class _Stored(NamedTuple):
    dtype: torch.dtype | None
    shape: list[int]
    #: Its dtype, as the file names it.
    kind: str


def check_original(model: PreTrainedModel, files: Sequence[Path]) -> None:
    """transformers would cast another library's quantized weights, and drop their scales."""
    stored = _stored_tensors(model, [each for each in files if str(each).endswith(".safetensors")])
    own = model.state_dict().keys()
    for name, tensor in stored.items():
        is_weight = name.endswith("weight") and len(tensor.shape) > 1
        if is_weight and tensor.kind not in ("F64", "F32", "BF16", "F16"):
            raise ValueError(
                f"The tensor {name} is stored as {tensor.kind}, and so is quantized already. "
                "Give the original model."
            )
    check_no_scales(name for name in stored if name not in own)


def untied_weights(model: PreTrainedModel) -> set[str]:
    """A tied weight is quantized after loading, since transformers ties it only then."""
    tied = model.all_tied_weights_keys
    return set(quantizable_weights(model)) - {*tied, *tied.values()}


class QuantizeOnArrival:
    """The conversion that transformers applies to each weight that it has read."""

    def __init__(self, files: Collection[Any]) -> None:
        self._files = {str(Path(file).resolve()) for file in files}
        #: It is raised after loading, since transformers would put its own in its place.
        self.error: ValueError | None = None

    def convert(
        self, tensors: dict[str, Any], model: PreTrainedModel, missing_keys: set[str], **_: object
    ) -> Any:
        for name, value in tensors.items():
            weight = value[0] if isinstance(value, list) else value
            try:
                check_finite(name, weight)
            except ValueError as error:
                self.error = self.error or error
            layer = quantize_weight_of(model, name, weight)
            missing_keys.discard(name)
            # A bias that the checkpoint lacks still has to be initialized.
            if name.removesuffix("weight") + "bias" not in missing_keys:
                mark_loaded(layer)
            drop_mapped_pages(weight, self._files)
        return {}


def prepare_for_saved(model: PreTrainedModel, files: Sequence[Path], config: Any) -> set[str]:
    """Lay the empty model out as the files are. Returns the names of the quantized tensors."""
    stored = _stored_tensors(model, files)

    def find(name: str) -> _Stored | None:
        prefix = f"{model.base_model_prefix}."  # the file may be of a model with another head
        names = name, prefix + name, name.removeprefix(prefix)
        return next(filter(None, map(stored.get, names)), None)

    def misfit(key: str, cause: str) -> ValueError:
        config_file = Path(files[0]).with_name("config.json")
        return ValueError(f"The tensor {key} is damaged, or does not fit {config_file}. {cause}")

    names = set()
    for name, weight in list(model.named_parameters()):
        key = f"{name}.weight" if weight.dim() == 3 else name  # fused experts become a layer
        found = next(filter(None, map(find, _with_tied_names(model, key))), None)
        if found is None:
            continue
        has_panels, wanted = found.dtype == torch.uint8, list(weight.shape)
        if has_panels and config.shapes and wanted not in config.shapes:
            raise misfit(key, f"No matrix of the shape {wanted} was saved.")
        if not has_panels and found.shape != wanted and _needs_every_weight(model):
            raise misfit(key, f"Its shape is {found.shape}, and not {wanted}.")
        if has_panels:
            panels = torch.empty(found.shape, dtype=torch.uint8, device="meta")
            is_exact = config.precision == "int8" or find(name.replace(".weight", ".exact_rows"))
            try:
                mark_loaded(quantize_weight_of(model, name, panels, bool(is_exact)))
            except ValueError as error:
                raise misfit(key, str(error)) from error
            names.add(key)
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
    if len(names) < count and type(model).__name__ in (model.config.architectures or ()):
        placed = {id(find(each)) for name in names for each in _with_tied_names(model, name)}
        for name, tensor in stored.items():
            if tensor.dtype == torch.uint8 and id(tensor) not in placed:
                raise misfit(name, "The model has no place for it.")
    return names


def _needed_tensors(model: PreTrainedModel) -> list[list[str]]:
    """Each with the names that it is tied to."""
    names = [name for name, _ in model.named_buffers() if name.endswith(".exact_rows")]
    if _needs_every_weight(model):
        names += dict(model.named_parameters())
    return [_with_tied_names(model, name) for name in names]


def _needs_every_weight(model: PreTrainedModel) -> bool:
    """A classifier that reads a language model's folder, for example, may have new weights."""
    return type(model).__name__ in (model.config.architectures or ()) or model.can_generate()


def _with_tied_names(model: PreTrainedModel, name: str) -> list[str]:
    return [
        name,
        *(each for pair in model.all_tied_weights_keys.items() if name in pair for each in pair),
    ]


def finish_loading(model: PreTrainedModel, files: Sequence[Path], is_saved: bool) -> None:
    if is_saved:
        _leave_the_files(model)
        _restore_frequencies(model, files)
    else:
        check_all_finite(model)
    head = getattr(model.get_output_embeddings(), "weight", None)
    is_tied = any(table.weight is head for table in embedding_tables(model))
    for name in quantizable_weights(model):
        # What was saved as floats stays so, except a tied head.
        if not is_saved or (is_tied and model.get_parameter(name) is head):
            quantize_weight_of(model, name)
    finish_quantizing(model)
    if not is_saved:
        warn_if_fragile(model)
    return_freed_memory()


def _leave_the_files(model: PreTrainedModel) -> None:
    """Mapped weights are slower: they may straddle cache lines, and get no huge pages."""
    copies = {}
    for layer in quantized_layers(model):
        if (mapped := layer.quantized) not in copies:
            copies[mapped] = mapped.copied()
            drop_unedited_pages(mapped.panels)
        layer.quantized = copies[mapped]


def prepare_to_save(model: PreTrainedModel) -> dict[str, Tensor]:
    """The tensors of its files."""
    keep_own_names_when_saving(model)
    # A text model that reads a multimodal model's folder takes its dtype from here.
    model.config.get_text_config(decoder=True).dtype = model.dtype
    head = read_mtp_head(checkpoint_files(model))
    # Copies, since the file that they are mapped from may be the one that is about to be written.
    tensors = {name: each.clone() for name, each in head.items()}
    return tensors | _rounded_frequencies(model) | model.state_dict()


def quantized_shapes(model: PreTrainedModel) -> list[list[int]]:
    return sorted(map(list, {layer.weight.shape for layer in quantized_layers(model)}))


def count_quantized_tensors(model: PreTrainedModel) -> int:
    layers = quantized_layers(model)
    return len({each.quantized for each in layers if not isinstance(each, TiedHead)})


def _frequencies(model: PreTrainedModel) -> dict[str, Tensor]:
    """RoPE's, which a model that is loaded works out anew from its config."""
    return {name: each for name, each in model.named_buffers() if name.endswith(".inv_freq")}


def _rounded_frequencies(model: PreTrainedModel) -> dict[str, Tensor]:
    """A cast such as `model.bfloat16()` rounds them too, and the config cannot tell of that."""
    return {
        name: values.float().clone()
        for name, values in _frequencies(model).items()
        if any(values.to(dtype).float().equal(values.float()) for dtype in _SIXTEEN_BITS)
    }


def _restore_frequencies(model: PreTrainedModel, files: Sequence[Path]) -> None:
    frequencies = _frequencies(model)
    for name, values in read_tensors(files, frequencies.__contains__).items():
        frequencies[name].copy_(values)
        rotary = model.get_submodule(name.removesuffix(".inv_freq"))
        getattr(rotary, "original_inv_freq", frequencies[name]).copy_(values)


def _stored_tensors(model: PreTrainedModel, files: Sequence[Path]) -> dict[str, _Stored]:
    """The files' tensors by the model's names. A text model may read a multimodal one's files."""
    renamings = [
        each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)
    ]
    own, stored = model.state_dict().keys(), {}
    for file in files:
        with open_weights(file) as tensors:
            for key in tensors.offset_keys():
                tensor = tensors.get_slice(key)
                kind, shape = tensor.get_dtype(), tensor.get_shape()
                name = key if key in own else rename_source_key(key, renamings, [])[0]
                stored[name] = _Stored(_DTYPES.get(kind), shape, kind)
    return stored
