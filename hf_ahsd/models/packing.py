"""Swaps a model's linear layers for ones with packed weights, and back."""

import contextlib
import ctypes
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from hf_ahsd.models.packed_matrix import PackedMatrix, can_pack, pack

_MOST_WORKERS = 4  # each holds a matrix in fp32 while it works


class PackedLayer(nn.Module):
    """Whatever asks for the weight itself turns the layer back, so that no edit is ever lost."""

    matrix: PackedMatrix
    bias: Tensor | None
    _trainable: bool
    _stock_class: ClassVar[type[nn.Module]]
    _transposed: ClassVar[bool] = False

    @classmethod
    def take_over(cls, layer: Any) -> None:
        weight = layer.weight.detach()
        layer.matrix = pack((weight.T if cls._transposed else weight).contiguous())
        layer._trainable = layer.weight.requires_grad
        layer._parameters["weight"] = None
        layer.__class__ = cls

    def unpack(self) -> None:
        with torch.inference_mode(False):
            self._parameters["weight"] = nn.Parameter(self._stock_weight(), self._trainable)
        del self.matrix, self._trainable
        self.__class__ = self._stock_class  # type: ignore[assignment]

    @property
    def weight(self) -> Any:
        self.unpack()
        return self._parameters["weight"]

    def forward(self, inputs: Tensor) -> Tensor:
        if torch.is_grad_enabled() and self.training:
            raise RuntimeError("Packed weights cannot be trained. Unpack them first.")
        needs_gradient = torch.is_grad_enabled() and inputs.requires_grad
        if needs_gradient or inputs.dtype != self.matrix.outline.dtype or not inputs.numel():
            return nn.functional.linear(inputs, self.matrix.unpack(), self.bias)
        with torch.no_grad():
            return self.matrix.multiply(inputs, self.bias)

    def _stock_weight(self) -> Tensor:
        weight = self.matrix.unpack()
        return (weight.T if self._transposed else weight).contiguous()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}weight"] = self._stock_weight()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.unpack()
        self._load_from_state_dict(*args, **kwargs)

    def _apply(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        sample = torch.empty(0, dtype=self.matrix.outline.dtype)
        if (moved := convert(sample)).is_cpu and moved.dtype == sample.dtype:
            return super()._apply(convert, recurse)
        self.unpack()
        return self._apply(convert, recurse)


class _PackedLinear(PackedLayer, nn.Linear):  # type: ignore[misc, override]
    _stock_class = nn.Linear


class _PackedConv1D(PackedLayer, Conv1D):
    _stock_class = Conv1D
    _transposed = True


_PACKED_CLASSES: dict[type, type[PackedLayer]] = {nn.Linear: _PackedLinear, Conv1D: _PackedConv1D}


class Packed:
    """Undoes `pack_weights`: on leaving a `with` block, or through `unpack()`."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def unpack(self) -> None:
        for layer in packed_layers(self._model):
            layer.unpack()

    def __enter__(self) -> "Packed":
        return self

    def __exit__(self, *exception: object) -> None:
        self.unpack()


def pack_weights(model: nn.Module) -> Packed:
    """Store the weights of a model on an x86 CPU in the layout that its kernels read fastest.

    The values stay the same, and the old copy is freed. It speeds up plain decoding too.
    """
    if not isinstance(model, nn.Module):
        raise ValueError(f"pack_weights takes a loaded model, not a {type(model).__name__}.")
    if places := {str(weight.device) for weight in model.parameters() if not weight.is_cpu}:
        raise ValueError(f"pack_weights is for CPU models, and this one has weights on {places}.")
    layers = _packable_layers(model)
    if not layers and not packed_layers(model):
        raise ValueError(
            "pack_weights found nothing to pack. It needs an x86 CPU with AVX2, and unquantized "
            "linear layers in fp32, bf16 or fp16."
        )
    with ThreadPoolExecutor(min(torch.get_num_threads(), _MOST_WORKERS)) as workers:
        list(workers.map(lambda layer: _PACKED_CLASSES[type(layer)].take_over(layer), layers))
    _free_old_copy(model)
    return Packed(model)


def _packable_layers(model: nn.Module) -> list[nn.Module]:
    # A tied weight, such as a head that is the embedding too, would have to be kept twice.
    owners = Counter(each.data_ptr() for _, each in model.named_parameters(remove_duplicate=False))
    return [
        layer
        for layer in model.modules()
        if type(layer) in _PACKED_CLASSES
        and "forward" not in vars(layer)
        and type(layer.weight) is nn.Parameter
        and owners[layer.weight.data_ptr()] == 1
        and can_pack(layer.weight.dtype)
    ]


def _free_old_copy(model: nn.Module) -> None:
    owners = Counter(weight.data_ptr() for weight in model.parameters())
    for weight in model.parameters():
        if type(weight) is nn.Parameter and owners[weight.data_ptr()] == 1:
            weight.data = weight.data.clone()  # one view of the checkpoint keeps all of it mapped
    return_freed_memory()


def return_freed_memory() -> None:
    """glibc keeps what has been freed, unless it is told to hand it back."""
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)


def packed_layers(model: nn.Module) -> list[Any]:
    # Not by class, since an exported folder has classes of its own.
    return [layer for layer in model.modules() if hasattr(type(layer), "_stock_class")]
