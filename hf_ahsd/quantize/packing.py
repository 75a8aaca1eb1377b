"""`pack_weights`: faster linear layers for a model on a CPU."""

from collections import Counter
from collections.abc import Collection

from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_ahsd.quantize.checks import check_all_finite, warn_if_fragile
from hf_ahsd.quantize.configs import CONFIGS, Int4Config
from hf_ahsd.quantize.int4.conversion import check_convertible, convert_to_int4
from hf_ahsd.quantize.layers import precision_of, quantized_layers
from hf_ahsd.quantize.packed_layers import float_layers, pack, packed_layers, unpack
from hf_ahsd.quantize.quantizing import (
    check_quantizable,
    finish_quantizing,
    quantizable_weights,
    quantize_weight_of,
)
from hf_ahsd.quantize.registration import mark_as_quantized
from hf_ahsd.quantize.usage import changing
from hf_ahsd.quantize.weight import refuse
from hf_ahsd.support.checkpoint_files import checkpoint_files
from hf_ahsd.support.memory import drop_mapped_pages, return_freed_memory


class Packed:
    """Undoes `pack_weights`: on leaving a `with` block, or through `unpack()`. Not if quantized."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def unpack(self) -> None:
        if quantized_layers(self._model):
            refuse("unpacked")
        for layer in packed_layers(self._model):
            unpack(layer)

    def __enter__(self) -> "Packed":
        if quantized_layers(self._model):
            refuse("unpacked at the end of a `with` block, so call pack_weights without one")
        return self

    def __exit__(self, *exception: object) -> None:
        self.unpack()


def pack_weights(model: nn.Module, precision: str | Int4Config | None = None) -> Packed:
    """Speed up the linear layers of a model on a CPU, and free their old weights.

    By default the values stay the same, and the compiled core multiplies by them.
    `precision="int8"` is much faster and slightly lossy. `"int4"`, or an `Int4Config`, is faster
    and lossier still, and takes minutes. Neither can be undone, but the model can be saved. Plain
    decoding gains from all three.
    """
    if not isinstance(model, nn.Module):
        raise ValueError(f"pack_weights takes a loaded model, not a {type(model).__name__}.")
    if not (precision in (None, *CONFIGS) or isinstance(precision, Int4Config)):
        raise ValueError(f"precision must be 'int8', 'int4' or None, not {precision!r}.")
    if places := {str(weight.device) for weight in model.parameters() if not weight.is_cpu}:
        raise ValueError(f"pack_weights is for CPU models, and this one has weights on {places}.")
    if (present := precision_of(model)) and present == precision:
        return Packed(model)
    if present not in (None, "int8") or (present and precision is None):
        raise ValueError(f"The model is packed to {present} already.")
    if precision is None:
        _pack_losslessly(model)
    elif precision == "int8":
        _pack_to_int8(model)
    else:
        _pack_to_int4(model, precision if isinstance(precision, Int4Config) else Int4Config())
    return Packed(model)


def _pack_losslessly(model: nn.Module) -> None:
    if not (layers := float_layers(model)):
        raise ValueError(
            "pack_weights found nothing to pack. It needs unquantized linear layers "
            "in fp32, bf16 or fp16."
        )
    for layer in layers:
        pack(layer)
    _free_old_copy(model, keep=[layer.weight for layer in layers])


def _pack_to_int8(model: PreTrainedModel) -> None:
    if method := getattr(model, "quantization_method", None):  # its layers would stay as they are
        name = getattr(method, "value", method)
        raise ValueError(f"This model is quantized with {name} already. Load its original weights.")
    check_quantizable(model)
    with changing(model):
        check_all_finite(model)
        files = checkpoint_files(model) if hasattr(model, "name_or_path") else []
        for name in quantizable_weights(model):
            old = model.get_parameter(name).detach()
            quantize_weight_of(model, name)
            drop_mapped_pages(old)
        _free_old_copy(model)
        finish_quantizing(model)
        mark_as_quantized(model, "int8", files)
    warn_if_fragile(model)


def _pack_to_int4(model: PreTrainedModel, config: Int4Config) -> None:
    """If it is interrupted, the model is left in int8, and another call goes on from there."""
    check_convertible(model, config)
    if not quantized_layers(model):
        _pack_to_int8(model)
    with changing(model):
        convert_to_int4(model, config)
        mark_as_quantized(model, "int4", checkpoint_files(model))


def _free_old_copy(model: nn.Module, keep: Collection[Tensor] = ()) -> None:
    """One view of the checkpoint would keep all of it mapped."""
    owners = Counter(each.data_ptr() for each in (*model.parameters(), *keep))
    for weight in model.parameters():
        if type(weight) is nn.Parameter and owners[weight.data_ptr()] == 1:
            old, weight.data = weight.data, weight.data.clone()
            drop_mapped_pages(old)
    return_freed_memory()
