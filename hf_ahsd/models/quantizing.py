"""Turns a model's linear layers to int8: in place, or in a copy that shares all else."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from hf_ahsd.kernels.structs import FLOATS
from hf_ahsd.models.int8_layers import Int8Layer, Int8Weight, int8_layers
from hf_ahsd.models.packed_layers import is_packed, packed_layers, weight_shape

# A layer with this many inputs to an output is a router or an adapter: small, and sensitive.
_NARROW_LAYER = 16
_MOST_WIDENED = 0.1  # of the int8 weights; past it, fp32 for the rest would undo the saving
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")


def quantizable_layers(model: nn.Module) -> list[Any]:
    def qualifies(layer: Any) -> bool:
        if not is_packed(layer):
            if type(layer) not in (nn.Linear, Conv1D) or "forward" in vars(layer):
                return False
            if type(layer.weight) is not nn.Parameter or layer.weight.dtype not in FLOATS:
                return False
        outputs, inputs = weight_shape(layer)
        return inputs < _NARROW_LAYER * outputs

    return [layer for layer in model.modules() if qualifies(layer)]


def check_quantizable(model: nn.Module) -> None:
    if places := {str(weight.device) for weight in model.parameters() if not weight.is_cpu}:
        raise ValueError(f"Int8 is for CPU models, and this one has weights on {places}.")
    if not quantizable_layers(model):
        raise ValueError("Int8 needs unquantized linear layers in fp32, bf16 or fp16.")


def quantize(model: Any) -> None:
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    tied = {table.weight.data_ptr() for table in tables}

    for layer in quantizable_layers(model):
        weight = layer.weight.detach()  # this unpacks a packed layer
        weight = (weight.T if isinstance(layer, Conv1D) else weight).contiguous()
        exact_rows = weight if layer is head else None
        if exact_rows is not None and exact_rows.data_ptr() not in tied:
            exact_rows = exact_rows.to(torch.bfloat16, copy=True)
        Int8Layer.take_over(layer, Int8Weight(weight), exact_rows)
    with torch.inference_mode(False):
        _widen_the_rest(model, tables)


def int8_copy(model: Any) -> Any:
    """It has none of the model's hooks, and no change to it reaches the model."""
    check_quantizable(model)
    twin = _copy_modules(model, {})
    quantize(twin.eval())
    return twin


def _copy_modules(module: Any, copies: dict[nn.Module, Any]) -> Any:
    if module is not None and module not in copies:
        twin = copies[module] = copy.copy(module)
        state = vars(twin)
        for name in ("forward", "generate"):  # left by other code, and bound to the original
            state.pop(name, None)
        state.update({k: v.copy() for k, v in state.items() if isinstance(v, dict | set)})
        state.update({name: type(state[name])() for name in _HOOKS})
        for name, child in module._modules.items():
            twin._modules[name] = _copy_modules(child, copies)
    return copies.get(module)


def _widen_the_rest(model: Any, tables: list[Any]) -> None:
    """Run all else in fp32, which on a CPU is faster than 16 bits, and rounds less."""
    rest = [
        (module, name, weight)
        for module in model.modules()
        for name, weight in module.named_parameters(recurse=False)
        if not (module in tables and name == "weight")
    ]
    quantized = sum(layer.int8.shape.numel() for layer in int8_layers(model))
    widens = sum(weight.numel() for *_, weight in rest) <= _MOST_WIDENED * quantized
    widens &= not packed_layers(model)
    for module, name, weight in rest:
        if type(weight) is nn.Parameter and weight.is_floating_point():
            values = weight.detach().float() if widens else weight.detach()
            module._parameters[name] = nn.Parameter(values, requires_grad=False)
    for table in tables:
        weight = table._parameters.pop("weight").detach()
        if not widens or weight.dtype == torch.float32:
            table.weight = nn.Parameter(weight, requires_grad=False)
            continue
        # Too large to widen as a whole. transformers takes a model's dtype from its first
        # parameter, so the table becomes a buffer, and an empty parameter takes its place.
        table.register_buffer("weight", weight)
        table.output_like = nn.Parameter(weight.new_empty(0, dtype=torch.float32), False)
        table.register_forward_hook(widen_embedding)


def widen_embedding(table: Any, inputs: Any, output: Tensor) -> Tensor:
    return output.to(table.output_like.dtype)
