"""The layers of an int8 model: linear layers, a head that is tied, and fused experts."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from hf_ahsd.kernels.binding import Weights
from hf_ahsd.quantize.int8_weight import Int8Weight, ReadOnlyWeight, refuse, stored_shape
from hf_ahsd.quantize.packed_layers import layers_of
from hf_ahsd.support.compat import edit_count, own_buffers, own_parameters, tree_map_only


class Int8Layer(nn.Module):
    """In a state dict its `weight` is the int8 panels. Floats that it is given are quantized."""

    storage = "int8"
    int8: Int8Weight
    bias: Any

    def weights(self) -> Weights:
        # A head also has its weights in 16 bits, with which its best tokens are scored again.
        # Nothing after the head averages its rounding out, and it would cause a third of the flips.
        return self.int8.weights(self.bias, getattr(self, "exact_rows", None))

    def forward(self, inputs: Tensor) -> Tensor:
        if torch.is_grad_enabled() and self.training:
            refuse("trained")
        weights = self.weights()
        return self.int8.multiply(inputs, weights.bias, weights.exact_rows)


class _Int8Only(Int8Layer):
    """It has no float weight. An empty parameter stays in that place, and follows the dtype."""

    is_transposed = False

    @property
    def weight(self) -> Any:
        return ReadOnlyWeight(self.int8, own_parameters(self)["weight"].dtype, self.is_transposed)

    def take(self, weight: Any, shape: Sequence[int]) -> None:
        """`weight` is floats or panels. `shape` is that of the floats, with the outputs first."""
        if isinstance(source := getattr(weight, "source", None), Int8Weight):
            weight = source.panels
        elif weight.is_meta:  # its panels have yet to be loaded
            weight = weight.new_empty(stored_shape(shape), dtype=torch.uint8)
        elif weight.is_floating_point():
            weight = weight.detach().mT if self.is_transposed else weight.detach()
            if weight.shape != shape:
                raise ValueError(
                    f"This layer takes weights of {tuple(shape)}, not {tuple(weight.shape)}."
                )
            if hasattr(self, "exact_rows"):
                dtype = weight.dtype if weight.itemsize == 2 else torch.bfloat16
                self.exact_rows = weight.to("cpu", dtype, copy=True).contiguous()
        self.int8 = Int8Weight.of(weight, shape)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Stored pickles give every layer this entry, where today only a head has it.
        super().__setstate__({k: v for k, v in state.items() if k != "exact_rows" or v is not None})

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            self.take(value, self.int8.shape)
        else:
            super().__setattr__(name, value)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight"] = self.int8.panels

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *others: Any) -> None:
        if (weight := state_dict.get(key := f"{prefix}weight")) is not None:
            self.take(weight.to("cpu", copy=not weight.is_floating_point()), self.int8.shape)
            own = {prefix + name: value for name, value in own_buffers(self).items()}
            state_dict = own | state_dict | {key: own_parameters(self)["weight"]}
        super()._load_from_state_dict(state_dict, prefix, *others)

    def _apply(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        _refuse_a_move(convert)
        return super()._apply(convert, recurse)


class Int8Linear(_Int8Only, nn.Linear):  # type: ignore[override]
    pass


class Int8Conv1D(_Int8Only, Conv1D):
    is_transposed = True


class Int8Experts(_Int8Only):
    """Takes the place of a parameter with all experts' weights, and is used as that was."""

    def __init__(self, dtype: torch.dtype, is_transposed: bool) -> None:
        super().__init__()
        self.is_transposed, self.bias = is_transposed, None
        own_parameters(self)["weight"] = empty_parameter(dtype)

    @property
    def dtype(self) -> torch.dtype:
        return own_parameters(self)["weight"].dtype

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.weight.shape)

    def __getitem__(self, index: Any) -> Tensor:
        if isinstance(index, int) or (isinstance(index, Tensor) and index.dim() == 0):
            return ReadOnlyWeight(self.int8.expert(int(index)), self.dtype, self.is_transposed)
        return self.weight[index]

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.bmm and isinstance(args[1], cls):
            return torch.stack([inputs @ args[1][at] for at, inputs in enumerate(args[0])])
        return function(*tree_map_only(cls, lambda each: each.weight, args), **(kwargs or {}))


class _Watched(nn.Parameter):
    """Edits through its `.data` are counted too, where torch would hide them."""

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]


class Int8TiedHead(Int8Layer, nn.Linear):
    """Its weight stays the embedding table itself. It is quantized again whenever that changes."""

    _quantized: object = None

    def weights(self) -> Weights:
        table = self.weight
        if self._quantized != (state := (table.data_ptr(), table.shape, edit_count(table))):
            table.__class__ = _Watched
            self.int8, self._quantized = Int8Weight.of(table), state
            self._held = table.detach()  # so that no other table gets its address
        return self.int8.weights(self.bias, self._held)


class Int8Guard(nn.Module):
    """An int8 model's first module. So it is the first to see a move, and gives the dtype."""

    storage = "guard"

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.like = empty_parameter(dtype)

    def _apply(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        _refuse_a_move(convert)
        return super()._apply(convert, recurse)

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        pass

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        pass


def empty_parameter(dtype: torch.dtype) -> nn.Parameter:
    return nn.Parameter(torch.empty(0, dtype=dtype, device="cpu"), requires_grad=False)


def int8_layers(model: nn.Module) -> list[Any]:
    return layers_of(model, "int8")


def _refuse_a_move(convert: Callable[[Tensor], Tensor]) -> None:
    if not convert(torch.empty(0, device="cpu")).is_cpu:
        refuse("moved off the CPU")
