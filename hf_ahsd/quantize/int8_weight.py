"""A weight that has been rounded to int8, and the read-only float tensor that stands for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional

from hf_ahsd.kernels.binding import Weights
from hf_ahsd.kernels.int8_format import dequantize, panels_shape
from hf_ahsd.kernels.products import linear, quantize_weight
from hf_ahsd.support.compat import (
    NO_TORCH_FUNCTION,
    mark_as_parameter,
    mark_loaded,
    tree_leaves,
    tree_map_only,
    wrapper_tensor,
    written_arguments,
)

_MATMULS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)


def refuse(action: str) -> NoReturn:
    raise RuntimeError(
        f"An int8 model cannot be {action}: it does not have its original weights. "
        "Load the model again without int8 for that."
    )


@dataclass(frozen=True, eq=False)
class Int8Weight:
    """It never changes. Its shape is [outputs, inputs], or [experts, outputs, inputs]."""

    panels: Tensor
    shape: torch.Size

    def __post_init__(self) -> None:
        if (found := tuple(self.panels.shape)) != (wanted := stored_shape(self.shape)):
            raise ValueError(
                f"Int8 weights of {tuple(self.shape)} are stored as {wanted}, not {found}."
            )

    @classmethod
    def of(cls, weight: Tensor, shape: Sequence[int] | None = None) -> "Int8Weight":
        """From floats, or from panels that stand for floats of this `shape`."""
        size = torch.Size(shape or weight.shape)
        return cls(
            weight.detach() if weight.dtype == torch.uint8 else quantize_weight(weight), size
        )

    def weights(self, bias: Tensor | None = None, exact_rows: Tensor | None = None) -> Weights:
        return Weights(self.panels, self.shape[0], self.shape[1], bias, exact_rows)

    def expert(self, index: int) -> "Int8Weight":
        return Int8Weight(self.panels[index], self.shape[1:])

    def dequantize(self) -> Tensor:
        if len(self.shape) == 2:
            return dequantize(self.panels, *self.shape)
        return torch.stack([self.expert(at).dequantize() for at in range(self.shape[0])])

    def multiply(
        self, inputs: Tensor, bias: Tensor | None = None, exact_rows: Tensor | None = None
    ) -> Tensor:
        if (torch.is_grad_enabled() and inputs.requires_grad) or not inputs.numel():
            return functional.linear(inputs, self.dequantize().to(inputs.dtype), bias)
        return linear(inputs, self.weights(bias, exact_rows))


def stored_shape(shape: Sequence[int]) -> tuple[int, ...]:
    return *shape[:-2], *panels_shape(shape[-2], shape[-1])


class ReadOnlyWeight(Tensor):
    """What other code gets as `.weight`. It takes memory only while an operation reads it.

    Writing to it, or to any view of it, raises: the edit would be lost.
    """

    source: Int8Weight | Tensor
    is_transposed: bool

    def __new__(cls, source: Any, dtype: torch.dtype, transposed: bool = False) -> "ReadOnlyWeight":
        shape = (*source.shape[:-2], *source.shape[:-3:-1]) if transposed else source.shape
        weight = wrapper_tensor(cls, shape, dtype=dtype, device=torch.device("cpu"))
        weight.source, weight.is_transposed = source, transposed
        mark_loaded(weight)
        mark_as_parameter(weight)
        return weight

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        refuse("edited")

    def floats(self) -> Tensor:
        if isinstance(self.source, Tensor):
            return self.source
        values = self.source.dequantize().to(self.dtype)
        return values.mT.contiguous() if self.is_transposed else values

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Experts are multiplied by their weights directly, and get the int8 product here."""
        if (function is functional.linear or function in _MATMULS) and len(args) > 1 and not kwargs:
            inputs, weight, *bias = args
            if type(inputs) is Tensor and isinstance(
                source := getattr(weight, "source", None), Int8Weight
            ):
                if len(source.shape) == 2 and weight.is_transposed == (function in _MATMULS):
                    return source.multiply(inputs, *bias)
        return NO_TORCH_FUNCTION(function, types, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        written = tree_leaves(written_arguments(operation, args, kwargs or {}))
        if any(isinstance(each, cls) for each in written):
            refuse("edited")
        if operation is torch.ops.aten.detach.default:
            return cls(args[0].source, args[0].dtype, args[0].is_transposed)
        args, kwargs = tree_map_only(cls, cls.floats, (args, kwargs or {}))
        result = operation(*args, **kwargs)
        if not operation.is_view:
            return result
        return tree_map_only(Tensor, lambda view: cls(view, view.dtype), result)
