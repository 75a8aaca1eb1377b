"""Turns a model's linear layers to int8: in place, or in a copy that shares all else."""

from typing import Any

import torch
from torch import Tensor, nn

from hf_ahsd.compat import forward_hooks, own_parameters
from hf_ahsd.introspect.twins import twin_of
from hf_ahsd.quantize.int8_layers import Int8Layer, Int8Weight, int8_layers
from hf_ahsd.quantize.packed_layers import float_layers, matrix_of

# A layer with this many inputs to an output is a router or an adapter: small, and sensitive.
_NARROW_LAYER = 16
_MOST_UPCAST = 0.1  # of the int8 weights; past it, fp32 for the rest would undo the saving


def quantizable_layers(model: nn.Module) -> list[Any]:
    shapes = {layer: matrix_of(layer).shape for layer in float_layers(model)}
    return [each for each, (outputs, inputs) in shapes.items() if inputs < _NARROW_LAYER * outputs]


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
        weight = matrix_of(layer).detach().contiguous()
        exact_rows = weight if layer is head else None
        if exact_rows is not None and exact_rows.data_ptr() not in tied:
            exact_rows = exact_rows.to(torch.bfloat16, copy=True)
        Int8Layer.take_over(layer, Int8Weight(weight), exact_rows)
    with torch.inference_mode(False):
        _upcast_the_rest(model, tables)


def int8_copy(model: Any) -> Any:
    """It has none of the model's hooks, and no change to it reaches the model."""
    check_quantizable(model)
    twin = twin_of(model, lambda _: True)
    for module in twin.modules():
        vars(module).pop("forward", None)  # left by other code, and bound to the original
        for hooks in forward_hooks(module):
            hooks.clear()
    quantize(twin.eval())
    return twin


def _upcast_the_rest(model: Any, tables: list[Any]) -> None:
    """Run all else in fp32, which on a CPU is faster than 16 bits, and rounds less."""
    rest = [
        (module, name, weight)
        for module in model.modules()
        for name, weight in module.named_parameters(recurse=False)
        if not (module in tables and name == "weight")
    ]
    quantized = sum(layer.int8.shape.numel() for layer in int8_layers(model))
    upcasts = sum(weight.numel() for *_, weight in rest) <= _MOST_UPCAST * quantized
    for module, name, weight in rest:
        if type(weight) is nn.Parameter and weight.is_floating_point():
            values = weight.detach().float() if upcasts else weight.detach()
            own_parameters(module)[name] = nn.Parameter(values, requires_grad=False)
    for table in tables:
        weight = own_parameters(table).pop("weight").detach()
        if not upcasts or weight.dtype == torch.float32:
            table.weight = nn.Parameter(weight, requires_grad=False)
            continue
        # Too large to upcast as a whole. transformers takes a model's dtype from its first
        # parameter, so the table becomes a buffer, and an empty parameter takes its place.
        table.register_buffer("weight", weight)
        table.output_like = nn.Parameter(weight.new_empty(0, dtype=torch.float32), False)
        table.register_forward_hook(upcast_embedding)


def upcast_embedding(table: Any, inputs: Any, output: Tensor) -> Tensor:
    return output.to(table.output_like.dtype)
