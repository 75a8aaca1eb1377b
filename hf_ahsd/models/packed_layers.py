"""Linear layers whose weights are packed without loss, and can be given back."""

import threading
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from hf_ahsd.models.packed_matrix import PackedMatrix, pack

_swapping = threading.RLock()


class PackedLayer(nn.Module):
    """Whatever asks for the weight itself turns the layer back, so that no edit is ever lost."""

    matrix: PackedMatrix
    bias: Tensor | None
    _trainable: bool
    _stock_class: ClassVar[type[nn.Module]]
    _transposed: ClassVar[bool] = False

    @classmethod
    def take_over(cls, layer: Any) -> None:
        weight = layer.weight
        matrix = pack((weight.T if cls._transposed else weight).detach())
        with _swapping:
            layer.matrix, layer._trainable = matrix, weight.requires_grad
            layer.__class__ = cls
            layer._parameters["weight"] = None

    def unpack(self) -> None:
        with _swapping, torch.inference_mode(False):
            if is_packed(self):
                self._parameters["weight"] = nn.Parameter(self._stock_weight(), self._trainable)
                self.__class__ = self._stock_class  # type: ignore[assignment]
                del self.matrix, self._trainable

    @property
    def weight(self) -> Any:
        with _swapping:
            PackedLayer.unpack(self)
            return self._parameters["weight"]

    def forward(self, inputs: Tensor) -> Tensor:
        if (matrix := vars(self).get("matrix")) is None:  # another thread has just unpacked it
            return self.forward(inputs)
        if torch.is_grad_enabled() and self.training:
            raise RuntimeError("Packed weights cannot be trained. Unpack them first.")
        needs_gradient = torch.is_grad_enabled() and inputs.requires_grad
        if needs_gradient or inputs.dtype != matrix.outline.dtype or not inputs.numel():
            return nn.functional.linear(inputs, matrix.unpack(), self.bias)
        with torch.no_grad():
            return matrix.multiply(inputs, self.bias)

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


PACKED_CLASSES: dict[type, type[PackedLayer]] = {nn.Linear: _PackedLinear, Conv1D: _PackedConv1D}


def is_packed(layer: nn.Module) -> bool:
    # Not by class, since an exported folder has classes of its own.
    return hasattr(type(layer), "_stock_class")


def packed_layers(model: nn.Module) -> list[Any]:
    return [layer for layer in model.modules() if is_packed(layer)]


def weight_shape(layer: Any) -> torch.Size:
    """[outputs, inputs] of a linear layer, without asking for its weight."""
    if isinstance(layer, Conv1D):
        return torch.Size([layer.nf, layer.nx])
    return torch.Size([layer.out_features, layer.in_features])
