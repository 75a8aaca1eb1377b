"""Linear layers with int8 weights, for any architecture."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only
from transformers.pytorch_utils import Conv1D

from hf_ahsd.models.int8 import Int8Matrix

_RESCORED = 8  # tokens; int8 rounding does not lift a ninth to the top


def refuse(action: str) -> NoReturn:
    raise RuntimeError(
        f"A model packed to int8 cannot be {action}: its original weights have been freed. "
        "Load the model again for that."
    )


class Int8Layer(nn.Module):
    int8: Int8Matrix
    bias: Tensor | None
    #: For an output head: its weights as they were, with which the best tokens are scored again.
    #: Nothing after the head averages its rounding out, and it would cause a third of the flips.
    exact_rows: Tensor | None

    @staticmethod
    def take_over(layer: Any, matrix: Int8Matrix, exact_rows: Tensor | None) -> None:
        # An empty parameter stays, and follows the model's dtype.
        stand_in = nn.Parameter(layer.weight.new_empty(0), requires_grad=False)
        vars(layer).update(int8=matrix, exact_rows=exact_rows)
        layer.__class__ = _Int8Conv1D if isinstance(layer, Conv1D) else _Int8Linear
        layer._parameters["weight"] = stand_in

    @property
    def weight(self) -> Any:
        stand_in: Any = self._parameters["weight"]
        return _ReadOnlyWeight(self.int8, isinstance(self, Conv1D), stand_in.dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        if torch.is_grad_enabled() and self.training:
            refuse("trained")
        if (torch.is_grad_enabled() and inputs.requires_grad) or not inputs.numel():
            return functional.linear(inputs, self.int8.dequantize().to(inputs.dtype), self.bias)
        if torch.is_autocast_enabled("cpu"):
            with torch.autocast("cpu", enabled=False):
                return self.forward(inputs)
        tokens = inputs.reshape(-1, inputs.shape[-1]).float()
        outputs = self.int8(tokens)
        if self.exact_rows is not None:
            best = outputs if self.bias is None else outputs + self.bias
            best = best.topk(min(_RESCORED, outputs.shape[1]), sorted=False).indices
            outputs.scatter_(1, best, (self.exact_rows[best] * tokens[:, None]).sum(-1))
        if self.bias is not None:
            outputs += self.bias
        return outputs.view(*inputs.shape[:-1], -1).to(inputs.dtype)

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        refuse("saved")

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        refuse("given other weights")

    def _apply(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        if not convert(torch.empty(0, device="cpu")).is_cpu:
            refuse("moved off the CPU")
        return super()._apply(convert, recurse)


class _Int8Linear(Int8Layer, nn.Linear):  # type: ignore[misc, override]
    pass


class _Int8Conv1D(Int8Layer, Conv1D):
    pass


class _ReadOnlyWeight(Tensor):
    """Some models ask a layer's weight for its dtype, or multiply by it. Only the latter costs."""

    _matrix: Int8Matrix
    _transposed: bool
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, matrix: Int8Matrix, transposed: bool, dtype: torch.dtype) -> "_ReadOnlyWeight":
        shape = matrix.shape[::-1] if transposed else matrix.shape
        weight = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))
        weight._matrix, weight._transposed = matrix, transposed
        return weight

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if operation is torch.ops.aten.detach.default:  # as in `.data`, through which edits go
            return cls(args[0]._matrix, args[0]._transposed, args[0].dtype)
        if operation._schema.is_mutable and isinstance(args[0], cls):
            refuse("edited")
        args, kwargs = tree_map_only(cls, cls._dequantize, (args, kwargs or {}))
        return operation(*args, **kwargs)

    def _dequantize(self) -> Tensor:
        weight = self._matrix.dequantize().to(self.dtype)
        return weight.T.contiguous() if self._transposed else weight


def int8_layers(model: nn.Module) -> list[Any]:
    # Not by class, since an exported folder has classes of its own.
    return [layer for layer in model.modules() if "exact_rows" in vars(layer)]
