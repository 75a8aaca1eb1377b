"""The layers of a quantized model: linear layers, token tables, a tied head, and fused experts."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from hf_ahsd.kernels.binding import Weights
from hf_ahsd.quantize.weight import QuantizedWeight, ReadOnlyWeight, refuse
from hf_ahsd.support.aliases import Keywords
from hf_ahsd.support.compat import edit_count, own_buffers, own_parameters, tree_map_only


class QuantizedLayer(nn.Module):
    """A layer whose `weight` in a state dict is the stored bytes.

    Floats given to it become int8.
    """

    #: Folders that 0.3.0 exported know our layers by this word, whatever their format.
    storage = "int8"
    quantized: QuantizedWeight
    bias: Any

    def __setstate__(self, state: Keywords) -> None:
        # Stored pickles have another name for the weight, and give every layer exact rows.
        state = {k: v for k, v in state.items() if k != "exact_rows" or v is not None}
        super().__setstate__({"quantized" if k == "int8" else k: v for k, v in state.items()})

    def weights(self) -> Weights:
        # A head also has its weights in 16 bits, with which its best tokens are scored again.
        # Nothing after the head averages its rounding out, and it would cause a third of the flips.
        return self.quantized.weights(self.bias, getattr(self, "exact_rows", None))

    def forward(self, inputs: Tensor) -> Tensor:
        if torch.is_grad_enabled() and self.training:
            refuse("trained")
        weights = self.weights()
        return self.quantized.multiply(inputs, weights.bias, weights.exact_rows)


class _WithoutFloats(QuantizedLayer):
    """A layer with no float weight. An empty parameter keeps that place, and follows the dtype."""

    is_transposed = False

    @property
    def weight(self) -> Any:
        return ReadOnlyWeight(
            self.quantized, own_parameters(self)["weight"].dtype, self.is_transposed
        )

    def take(self, weight: Any, shape: Sequence[int]) -> None:
        """`weight` is floats or panels. `shape` is that of the floats, with the outputs first."""
        if isinstance(source := getattr(weight, "source", None), QuantizedWeight):
            is_same = source.shape == shape  # a tied layer then shares the very object
            self.quantized = source if is_same else QuantizedWeight.stored_as(source.panels, shape)
        elif weight.is_floating_point():
            self._quantize(weight.detach().mT if self.is_transposed else weight.detach(), shape)
        else:
            self.quantized = QuantizedWeight.stored_as(weight, shape)

    def _quantize(self, floats: Tensor, shape: Sequence[int]) -> None:
        if floats.shape != shape:
            raise ValueError(
                f"This layer takes weights of {tuple(shape)}, not {tuple(floats.shape)}."
            )
        if hasattr(self, "exact_rows"):
            dtype = floats.dtype if floats.itemsize == 2 else torch.bfloat16
            self.exact_rows = floats.to("cpu", dtype, copy=True).contiguous()
        self.quantized = QuantizedWeight.of(floats)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            self.take(value, self.quantized.shape)
        else:
            super().__setattr__(name, value)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight"] = self.quantized.panels

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *others: Any) -> None:
        if (weight := state_dict.get(key := f"{prefix}weight")) is not None:
            self.take(weight.cpu(), self.quantized.shape)
            if not weight.is_floating_point():
                self.quantized = self.quantized.copied()
            own = {prefix + name: value for name, value in own_buffers(self).items()}
            state_dict = own | state_dict | {key: own_parameters(self)["weight"]}
        super()._load_from_state_dict(state_dict, prefix, *others)

    def _apply(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        _refuse_a_move(convert)
        return super()._apply(convert, recurse)


class QuantizedLinear(_WithoutFloats, nn.Linear):  # type: ignore[override]
    pass


class QuantizedConv1D(_WithoutFloats, Conv1D):
    is_transposed = True


class QuantizedEmbedding(_WithoutFloats, nn.Embedding):
    """A token table in int8, whose bytes a tied head shares."""

    bias = None
    #: The class that it had, which may scale the rows.
    float_class: type[nn.Embedding]

    @property
    def scale(self) -> float:
        return float(getattr(self, "scalar_embed_scale", 1))

    @property
    def weight(self) -> Any:  # type: ignore[override]
        weight = super().weight
        weight.replace = self.become_floats  # which is how transformers resizes a table
        return weight

    def forward(self, inputs: Tensor) -> Tensor:
        return functional.embedding(inputs, self.weight) * self.scale

    def become_floats(self, values: Tensor) -> None:
        if "embed_scale" in own_buffers(self):  # which loading leaves empty in this class
            self.embed_scale = torch.tensor(self.scale, device="cpu")
        self.__class__ = vars(self).pop("float_class")
        del self.quantized
        is_shared = isinstance(values, nn.Parameter)
        own_parameters(self)["weight"] = values if is_shared else nn.Parameter(values, False)


class QuantizedExperts(_WithoutFloats):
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
            return ReadOnlyWeight(self.quantized.expert(int(index)), self.dtype, self.is_transposed)
        return self.weight[index]

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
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


class TiedHead(QuantizedLayer, nn.Linear):
    """A head whose weight stays the embedding table, and is quantized again when that changes."""

    _table_state: object = None

    def weights(self) -> Weights:
        table = self.weight
        if self._table_state != (state := (table.data_ptr(), table.shape, edit_count(table))):
            table.__class__ = _Watched
            self.quantized, self._table_state = QuantizedWeight.of(table), state
            self._held = table.detach()  # so that no other table gets its address
        return self.quantized.weights(self.bias, self._held)

    def forget_table(self) -> None:
        for name in ("_table_state", "_held"):
            vars(self).pop(name, None)


class QuantizedGuard(nn.Module):
    """A quantized model's first module. So it is the first to see a move, and gives the dtype."""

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


def is_quantized(layer: object) -> bool:
    return isinstance(layer, QuantizedLayer)


def quantized_layers(model: nn.Module) -> list[Any]:
    return [layer for layer in model.modules() if is_quantized(layer)]


def precision_of(model: nn.Module) -> str | None:
    """The coarsest format that it has, or None if it has only floats."""
    formats = {layer.quantized.format for layer in quantized_layers(model)}
    return max(formats - {"int8"} or formats, default=None)


def _refuse_a_move(convert: Callable[[Tensor], Tensor]) -> None:
    if not convert(torch.empty(0, device="cpu")).is_cpu:
        refuse("moved off the CPU")
