"""Linear layers with int8 weights, for any architecture."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from hf_ahsd.compat import (
    NO_TORCH_FUNCTION,
    own_parameters,
    tree_map_only,
    wrapper_tensor,
    writes_in_place,
)
from hf_ahsd.kernels.int8_format import dequantize
from hf_ahsd.kernels.products import linear, quantize_weight
from hf_ahsd.kernels.structs import Weights
from hf_ahsd.quantize.packed_layers import layers_of, swap_class


def refuse(action: str) -> NoReturn:
    raise RuntimeError(
        f"A model packed to int8 cannot be {action}: its original weights have been freed. "
        "Load the model again for that."
    )


class Int8Weight:
    def __init__(self, weight: Tensor) -> None:
        """From floats, as [outputs, inputs]."""
        self.shape = weight.shape
        self._panels = quantize_weight(weight)

    def weights(self, bias: Tensor | None = None, exact_rows: Tensor | None = None) -> Weights:
        return Weights(self._panels, self.shape[0], self.shape[1], bias, exact_rows)

    def dequantize(self) -> Tensor:
        return dequantize(self._panels, *self.shape)


class Int8Layer(nn.Module):
    storage = "int8"
    int8: Int8Weight
    bias: Tensor | None
    #: For an output head: its weights as they were, with which the best tokens are scored again.
    #: Nothing after the head averages its rounding out, and it would cause a third of the flips.
    exact_rows: Tensor | None = None

    @staticmethod
    def take_over(layer: Any, matrix: Int8Weight, exact_rows: Tensor | None) -> None:
        # An empty parameter stays, and follows the model's dtype.
        stand_in = nn.Parameter(layer.weight.new_empty(0), requires_grad=False)
        layer.int8 = matrix
        if exact_rows is not None:
            vars(layer)["exact_rows"] = exact_rows
        swap_class(layer, Int8Linear, Int8Conv1D)
        own_parameters(layer)["weight"] = stand_in

    def __setstate__(self, state: dict[str, Any]) -> None:
        # An older exported folder takes a model for its own format if every layer has this entry.
        super().__setstate__({k: v for k, v in state.items() if k != "exact_rows" or v is not None})

    @property
    def weight(self) -> Any:
        stand_in: Any = own_parameters(self)["weight"]
        return _ReadOnlyWeight(self.int8, isinstance(self, Conv1D), stand_in.dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        if torch.is_grad_enabled() and self.training:
            refuse("trained")
        if (torch.is_grad_enabled() and inputs.requires_grad) or not inputs.numel():
            return functional.linear(inputs, self.int8.dequantize().to(inputs.dtype), self.bias)
        return linear(inputs, self.int8.weights(self.bias, self.exact_rows))

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        refuse("saved")

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        refuse("given other weights")

    def _apply(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        if not convert(torch.empty(0, device="cpu")).is_cpu:
            refuse("moved off the CPU")
        return super()._apply(convert, recurse)


class Int8Linear(Int8Layer, nn.Linear):  # type: ignore[misc, override]
    pass


class Int8Conv1D(Int8Layer, Conv1D):
    pass


class _ReadOnlyWeight(Tensor):
    """Some models ask a layer's weight for its dtype, or multiply by it. Only the latter costs."""

    _matrix: Int8Weight
    _transposed: bool
    __torch_function__ = NO_TORCH_FUNCTION

    def __new__(cls, matrix: Int8Weight, transposed: bool, dtype: torch.dtype) -> "_ReadOnlyWeight":
        shape = matrix.shape[::-1] if transposed else matrix.shape
        weight = wrapper_tensor(cls, shape, dtype=dtype, device=torch.device("cpu"))
        weight._matrix, weight._transposed = matrix, transposed
        return weight

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if operation is torch.ops.aten.detach.default:  # as in `.data`, through which edits go
            return cls(args[0]._matrix, args[0]._transposed, args[0].dtype)
        if writes_in_place(operation) and isinstance(args[0], cls):
            refuse("edited")
        args, kwargs = tree_map_only(cls, cls._dequantize, (args, kwargs or {}))
        return operation(*args, **kwargs)

    def _dequantize(self) -> Tensor:
        weight = self._matrix.dequantize().to(self.dtype)
        return weight.T.contiguous() if self._transposed else weight


def int8_layers(model: nn.Module) -> list[Any]:
    return layers_of(model, "int8")
