"""Reads the modules that all families share: linear layers with their adapters, and experts."""

from typing import Any

import torch
from torch import nn

from hf_ahsd.executor.model.stock_code import is_lora_layer
from hf_ahsd.kernels.binding import LoRA, Weights, is_readable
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
        adapters.append(lora := _lora(layer, name, is_active=True))
        if (own := layer.lora_B[name].bias) is not None:
            bias = lora.scale * own if bias is None else torch.add(bias, own, alpha=lora.scale)
    inactive = (name for name in layer.lora_A if name not in layer.active_adapters)
    adapters += [_lora(layer, name, is_active=False) for name in inactive if can_pick(layer, name)]
    return weights._replace(bias=bias, adapters=adapters)


def _lora(layer: Any, name: str, is_active: bool) -> LoRA:
    down, up = linear(layer.lora_A[name]), linear(layer.lora_B[name])
    return LoRA(down.data, up.data, float(layer.scaling[name]), name, is_active)


def can_pick(layer: Any, name: str) -> bool:
    """Whether the core can switch this adapter of a LoRA layer on and off token by token."""
    down, up = layer.lora_A[name], layer.lora_B[name]
    return (
        name not in layer.lora_variant
        and up.bias is None
        and is_readable(down.weight)
        and is_readable(up.weight, [down.weight.dtype])
        and getattr(layer.base_layer, "exact_rows", None) is None
    )
