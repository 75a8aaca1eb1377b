"""Linear layers that multiply with our float products, so that plain decoding gains too."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from hf_ahsd.kernels.library import core_name
from hf_ahsd.kernels.products import empty_weights
from hf_ahsd.kernels.structs import FLOATS
from hf_ahsd.kernels.timings.float_products import FloatProducts
from hf_ahsd.support.workload import size_of

_products = functools.cache(lambda core, threads, size, dtype: FloatProducts(size, dtype))


class PackedLayer(nn.Module):
    """A layer whose weight is the same parameter, laid out as the kernels read it best."""

    #: Folders that 0.3.0 exported know our layers by this word.
    storage = "packed"
    bias: Tensor | None

    def forward(self, inputs: Tensor) -> Tensor:
        weight = matrix_of(self)
        machine = core_name(), torch.get_num_threads()
        products = _products(*machine, size_of(weight.numel()), weight.dtype)
        return products.linear(inputs, weight, self.bias)


class PackedLinear(PackedLayer, nn.Linear):  # type: ignore[misc]
    pass


class PackedConv1D(PackedLayer, Conv1D):
    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state, name = super().state_dict(*args, **kwargs), kwargs.get("prefix", "") + "weight"
        state[name] = state[name].contiguous()  # safetensors refuses a transposed view
        return state


def pack(layer: nn.Module) -> None:
    matrix = matrix_of(layer).detach()
    aligned = empty_weights(matrix.shape, matrix.dtype).copy_(matrix)
    layer.weight.data = aligned.T if isinstance(layer, Conv1D) else aligned
    swap_class(layer, PackedLinear, PackedConv1D)


def unpack(layer: Any) -> None:
    layer.weight.data = layer.weight.data.contiguous()
    swap_class(layer, nn.Linear, Conv1D)


def swap_class(layer: nn.Module, linear: type, transposed: type) -> None:
    """The layer stays the same object, so its hooks and all references to it keep working."""
    layer.__class__ = transposed if isinstance(layer, Conv1D) else linear


def matrix_of(layer: Any) -> Any:
    """A linear layer's weight as [outputs, inputs]. GPT-2's layers store it transposed."""
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


def packed_layers(model: nn.Module) -> list[PackedLayer]:
    return [layer for layer in model.modules() if isinstance(layer, PackedLayer)]


def float_layers(model: nn.Module) -> list[Any]:
    """The linear layers that hold plain float weights, and that no other library has wrapped."""
    stock: list[Any] = [layer for layer in model.modules() if type(layer) in (nn.Linear, Conv1D)]
    return [
        layer
        for layer in stock + packed_layers(model)
        if "forward" not in vars(layer)
        and type(layer.weight) is nn.Parameter
        and layer.weight.dtype in FLOATS
    ]
