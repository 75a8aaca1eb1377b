"""`pack_weights`: faster linear layers for a model on a CPU."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from hf_ahsd.costs.float_products import faster_products
from hf_ahsd.quantize.layers import precision_of, quantized_layers
from hf_ahsd.quantize.memory import drop_mapped_pages, return_freed_memory
from hf_ahsd.quantize.packed_layers import float_layers, layers_of, pack, unpack
from hf_ahsd.quantize.quantizer import CONFIGS, Int4Config, int4_conversion, mark_as_quantized
from hf_ahsd.quantize.quantizing import (
    check_quantizable,
    finish_quantizing,
    quantizable_weights,
    quantize_weight_of,
)
from hf_ahsd.quantize.usage import changing
from hf_ahsd.quantize.weight import refuse

_CHECKED_TOKENS = 12  # few, since the model reads them once before it is fast
# Mean KL divergence, in nats. Models that take int8 well stay several times below it.
_WORRYING_DIVERGENCE = 0.1


class Packed:
    """Undoes `pack_weights`: on leaving a `with` block, or through `unpack()`. Not if quantized."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def unpack(self) -> None:
        if quantized_layers(self._model):
            refuse("unpacked")
        for layer in layers_of(self._model, "packed"):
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
    if present == "int4" or (present and precision is None):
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


def _pack_to_int8(model: Any) -> None:
    if method := getattr(model, "quantization_method", None):  # its layers would stay as they are
        name = getattr(method, "value", method)
        raise ValueError(f"This model is quantized with {name} already. Load its original weights.")
    check_quantizable(model)
    with changing(model):
        before = _quantize_while_reading(model)
        _free_old_copy(model)
        finish_quantizing(model)
        mark_as_quantized(model, "int8")
        after = _sample_predictions(model)
    if before is not None and after is not None:
        divergence = (before.exp() * (before - after)).nansum(-1).mean().item()
        if divergence > _WORRYING_DIVERGENCE or not after.isfinite().any():
            warnings.warn(
                f"This model takes int8 badly: on a short check its predictions moved by "
                f"{divergence:.2f} nats a token. Measure it with `hf-ahsd eval --compare int8`, "
                "or load it again.",
                stacklevel=3,
            )


def _pack_to_int4(model: Any, config: Int4Config) -> None:
    """If it is interrupted, the model is left in int8, and another call goes on from there."""
    int4_conversion().check_convertible(model, config)
    if not quantized_layers(model):
        _pack_to_int8(model)
    with changing(model):
        int4_conversion().convert_to_int4(model, config)


def _quantize_while_reading(model: Any) -> Tensor | None:
    """Returns the float model's sample predictions.

    Each weight is quantized and freed right after that pass has used it, so that the float model
    never has to be in memory as a whole.
    """
    waiting: dict[nn.Module, list[str]] = {}
    for name in quantizable_weights(model):
        waiting.setdefault(model.get_submodule(name.rpartition(".")[0]), []).append(name)

    def quantize(module: nn.Module, *_: object) -> None:
        for name in waiting.pop(module, ()):
            old = model.get_parameter(name).detach()
            quantize_weight_of(model, name)
            drop_mapped_pages(old)

    with contextlib.ExitStack() as hooks:
        for module in waiting:
            hooks.enter_context(module.register_forward_hook(quantize))
        before = _sample_predictions(model)
    for module in list(waiting):
        quantize(module)
    return before


@torch.no_grad()
def _sample_predictions(model: Any) -> Tensor | None:
    """Log-probabilities after a few tokens, for a model that reads text and predicts it."""
    if getattr(model, "main_input_name", None) != "input_ids" or not model.can_generate():
        return None
    vocabulary = model.config.get_text_config(decoder=True).vocab_size
    # There is no tokenizer to ask. Most put common words right after the 256 bytes.
    ids = (torch.arange(_CHECKED_TOKENS, device="cpu")[None] * 37 + 260) % vocabulary
    inputs = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    modes = {module: module.training for module in model.modules()}
    try:
        # The first position is an attention sink, whose own prediction is noise in any model.
        with faster_products(model)(_CHECKED_TOKENS):
            return model.eval()(input_ids=ids, **inputs).logits[0, 1:].float().log_softmax(-1)
    finally:
        for module, training in modes.items():
            module.training = training


def _free_old_copy(model: nn.Module, keep: Collection[Tensor] = ()) -> None:
    """One view of the checkpoint would keep all of it mapped."""
    owners = Counter(each.data_ptr() for each in (*model.parameters(), *keep))
    for weight in model.parameters():
        if type(weight) is nn.Parameter and owners[weight.data_ptr()] == 1:
            old, weight.data = weight.data, weight.data.clone()
            drop_mapped_pages(old)
    return_freed_memory()
