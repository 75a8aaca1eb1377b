"""Reads the modules that all families share: linear layers with their adapters, and experts."""

from typing import Any

import torch
from torch import nn

from hf_ahsd.executor.model.stock_code import is_lora_layer
from hf_ahsd.kernels.binding import LoRA, Weights
from hf_ahsd.kernels.specs import ActivationKind, ActivationSpec, ConvolutionSpec
from hf_ahsd.quantize.layers import is_quantized

_ACTIVATIONS = {
    "SiLU": ActivationKind.SILU,
    "SiLUActivation": ActivationKind.SILU,
    "ReLUSquaredActivation": ActivationKind.SQUARED_RELU,
    "GELUTanh": ActivationKind.GELU_TANH,
}


def require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise ValueError(f"The core has no kernel for {otherwise}.")


def linear(layer: Any) -> Weights:
    if is_lora_layer(layer):
        return _with_adapters(layer)
    require(isinstance(layer, nn.Linear), f"a {type(layer).__name__}")
    if is_quantized(layer):
        return layer.weights()
    return bare_matrix(layer)


def linears(module: nn.Module, *names: str) -> list[Weights]:
    return [linear(getattr(module, name)) for name in names]


def bare_matrix(module: Any) -> Weights:
    """The matrix of a module that multiplies by its own `weight`, as routers do."""
    outputs, inputs = module.weight.shape
    return Weights(module.weight, outputs, inputs, getattr(module, "bias", None))


def expert_stack(experts: Any, name: str) -> Weights:
    stack, bias = getattr(experts, name), getattr(experts, f"{name}_bias", None)
    if is_quantized(stack):
        return stack.quantized.weights(bias)
    stack = stack.mT if experts.is_transposed else stack
    return Weights(stack, stack.shape[1], stack.shape[2], bias)


def activation(module: nn.Module) -> ActivationSpec:
    name = type(module).__name__
    require(name in _ACTIVATIONS, f"the activation {name}")
    return ActivationSpec(_ACTIVATIONS[name])


def convolution(layer: Any) -> ConvolutionSpec:
    require(type(layer) is nn.Conv1d and layer.groups == layer.in_channels, "this convolution")
    return ConvolutionSpec(layer.weight[:, 0], layer.bias)


def _with_adapters(layer: Any) -> Weights:
    weights = linear(layer.base_layer)
    require(not (layer.disable_adapters and layer.merged), "adapters that are merged and disabled")
    if layer.disable_adapters or layer.merged:
        return weights
    adapters, bias = [], weights.bias
    for name in filter(layer.lora_A.__contains__, layer.active_adapters):
        require(name not in layer.lora_variant, "variants of LoRA, such as DoRA")
        dropout, scale = layer.lora_dropout[name], float(layer.scaling[name])
        require(type(dropout) is nn.Identity or not dropout.training, "dropout")
        down, up = linear(layer.lora_A[name]), linear(layer.lora_B[name])
        adapters.append(LoRA(down.data, up.data, scale))
        if up.bias is not None:
            bias = scale * up.bias if bias is None else torch.add(bias, up.bias, alpha=scale)
    return weights._replace(bias=bias, adapters=adapters)
