"""`pack_weights`: faster linear layers for a model on a CPU."""

import contextlib
import ctypes
import warnings
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from hf_ahsd.costs.float_products import faster_products
from hf_ahsd.quantize.int8_layers import int8_layers, refuse
from hf_ahsd.quantize.packed_layers import float_layers, layers_of, pack, unpack
from hf_ahsd.quantize.quantizing import check_quantizable, quantize
from hf_ahsd.quantize.usage import changing

_CHECKED_TOKENS = 12  # few, since the model reads them once before it is fast
# Mean KL divergence, in nats. Models that take int8 well stay several times below it.
_WORRYING_DIVERGENCE = 0.1


class Packed:
    """Undoes `pack_weights`: on leaving a `with` block, or through `unpack()`. Not for int8."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def unpack(self) -> None:
        if int8_layers(self._model):
            refuse("unpacked")
        for layer in layers_of(self._model, "packed"):
            unpack(layer)

    def __enter__(self) -> "Packed":
        if int8_layers(self._model):
            refuse("unpacked at the end of a `with` block, so call pack_weights without one")
        return self

    def __exit__(self, *exception: object) -> None:
        self.unpack()


def pack_weights(model: nn.Module, precision: str | None = None) -> Packed:
    """Speed up the linear layers of a model on a CPU, and free their old weights.

    By default the values stay the same, and the compiled core multiplies by them.
    `precision="int8"` is much faster and slightly lossy, and cannot be undone. Plain decoding
    gains from both.
    """
    if not isinstance(model, nn.Module):
        raise ValueError(f"pack_weights takes a loaded model, not a {type(model).__name__}.")
    if precision not in (None, "int8"):
        raise ValueError(f"precision must be 'int8' or None, not {precision!r}.")
    if places := {str(weight.device) for weight in model.parameters() if not weight.is_cpu}:
        raise ValueError(f"pack_weights is for CPU models, and this one has weights on {places}.")
    if int8_layers(model):
        if precision is None:
            raise ValueError("The model is packed to int8 already.")
    elif precision is None:
        _pack_losslessly(model)
    else:
        _pack_to_int8(model)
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
    check_quantizable(model)
    with changing(model):
        before = _sample_predictions(model)
        # Before the rest, since a tied head goes on using them.
        for table in model.modules():
            if isinstance(table, nn.Embedding):
                table.weight.data = table.weight.data.clone()
        quantize(model)
        _free_old_copy(model, keep=[each.exact_rows for each in int8_layers(model)])
        # It would write its config before it met an int8 layer.
        for module in model.modules():
            if hasattr(type(module), "can_generate"):
                module.save_pretrained = refuse_saving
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


def refuse_saving(*args: Any, **kwargs: Any) -> None:
    refuse("saved")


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


def _free_old_copy(model: nn.Module, keep: Iterable[Tensor | None] = ()) -> None:
    owners = Counter(each.data_ptr() for each in (*model.parameters(), *keep) if each is not None)
    for weight in model.parameters():
        if type(weight) is nn.Parameter and owners[weight.data_ptr()] == 1:
            weight.data = weight.data.clone()  # one view of the checkpoint keeps all of it mapped
    return_freed_memory()


def return_freed_memory() -> None:
    """glibc keeps what has been freed, unless it is told to hand it back."""
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)
