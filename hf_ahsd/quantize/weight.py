"""A weight that has been quantized, and the read-only float tensor that stands for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional

from hf_ahsd.kernels.binding import Weights
from hf_ahsd.kernels.formats import FORMATS, format_named
from hf_ahsd.kernels.int8_format import read_rows
from hf_ahsd.kernels.products import empty_weights, linear, quantize_weight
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
        f"A quantized model cannot be {action}: it does not have its original weights. "
        "Load the model again without quantizing it, or call `model.dequantize()` first."
    )


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """An immutable matrix of the shape [outputs, inputs], or [experts, outputs, inputs]."""

    panels: Tensor
    shape: torch.Size
    format: str = "int8"

    def __post_init__(self) -> None:
        if (found := tuple(self.panels.shape)) != (wanted := stored_shape(self.shape, self.format)):
            raise ValueError(
                f"{self.format} weights of {tuple(self.shape)} are stored as {wanted}, not {found}."
            )

    @classmethod
    def of(
        cls, floats: Tensor, format: str = "int8", tokens: Tensor | None = None
    ) -> "QuantizedWeight":
        return cls(quantize_weight(floats, format_named(format), tokens), floats.shape, format)

    @classmethod
    def stored_as(cls, panels: Tensor, shape: Sequence[int]) -> "QuantizedWeight":
        """A weight from bytes that stand for floats of this `shape`."""
        return cls(panels.detach(), torch.Size(shape), format_of(panels.shape, shape))

    def weights(self, bias: Tensor | None = None, exact_rows: Tensor | None = None) -> Weights:
        *_, outputs, inputs = self.shape
        return Weights(self.panels, outputs, inputs, bias, exact_rows, (), FORMATS[self.format])

    def copied(self) -> "QuantizedWeight":
        """Into memory of its own, which starts on a cache line and gets huge pages."""
        panels = empty_weights(self.panels.shape, torch.uint8).copy_(self.panels)
        return QuantizedWeight(panels, self.shape, self.format)

    def expert(self, index: int) -> "QuantizedWeight":
        return QuantizedWeight(self.panels[index], self.shape[1:], self.format)

    def dequantize(self) -> Tensor:
        if len(self.shape) == 2:
            return FORMATS[self.format].dequantize(self.panels, *self.shape)
        return torch.stack([self.expert(at).dequantize() for at in range(self.shape[0])])

    def rows(self, ids: Tensor) -> Tensor:
        """Some rows of an int8 matrix, without dequantizing the others."""
        if ids.numel() and not 0 <= ids.min() <= ids.max() < self.shape[0]:
            raise IndexError(f"An index is outside a table of {self.shape[0]} rows.")
        return read_rows(self.panels, ids, self.shape[1])

    def multiply(
        self, inputs: Tensor, bias: Tensor | None = None, exact_rows: Tensor | None = None
    ) -> Tensor:
        if (torch.is_grad_enabled() and inputs.requires_grad) or not inputs.numel():
            return functional.linear(inputs, self.dequantize().to(inputs.dtype), bias)
        return linear(inputs, self.weights(bias, exact_rows))


def stored_shape(shape: Sequence[int], format: str) -> tuple[int, ...]:
    return *shape[:-2], *format_named(format).shape(shape[-2], shape[-1])


def format_of(stored: Sequence[int], shape: Sequence[int]) -> str:
    """The shape of the bytes tells, since no two formats give them the same one."""
    shapes = {stored_shape(shape, name): name for name in FORMATS}
    if tuple(stored) not in shapes:
        wanted = " or ".join(f"{each} in {name}" for each, name in shapes.items())
        raise ValueError(f"Weights of {tuple(shape)} are stored as {wanted}, not {tuple(stored)}.")
    return shapes[tuple(stored)]


class ReadOnlyWeight(Tensor):
    """What other code gets as `.weight`. It takes memory only while an operation reads it.

    Writing to it, or to any view of it, raises: the edit would be lost.
    """

    source: QuantizedWeight | Tensor
    is_transposed: bool
    #: It takes new `.data`, where the layer allows that.
    replace: Callable[[Tensor], None] | None = None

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
        if self.replace is None:
            refuse("edited")
        self.replace(value)

    @property
    def is_table(self) -> bool:
        """Whether single rows can be read from it."""
        source = self.source
        is_int8 = isinstance(source, QuantizedWeight) and source.format == "int8"
        return is_int8 and len(source.shape) == 2 and not self.is_transposed

    def floats(self) -> Tensor:
        if isinstance(self.source, Tensor):
            return self.source
        values = self.source.dequantize().to(self.dtype)
        return values.mT.contiguous() if self.is_transposed else values

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Experts are multiplied by their weights directly, and get our product here."""
        if (function is functional.linear or function in _MATMULS) and len(args) > 1 and not kwargs:
            inputs, weight, *bias = args
            if type(inputs) is Tensor and isinstance(
                source := getattr(weight, "source", None), QuantizedWeight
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
        if operation is torch.ops.aten.embedding.default and args[0].is_table:
            return args[0].source.rows(args[1]).to(args[0].dtype)
        args, kwargs = tree_map_only(cls, cls.floats, (args, kwargs or {}))
        result = operation(*args, **kwargs)
        if not operation.is_view:
            return result
        return tree_map_only(Tensor, lambda view: cls(view, view.dtype), result)
