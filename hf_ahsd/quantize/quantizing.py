"""Which weights of a model become int8, and how one does. Packing and loading both use this."""

import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hf_ahsd.kernels.structs import FLOATS
from hf_ahsd.quantize.counting import start_counting
from hf_ahsd.quantize.layers import (
    QuantizedConv1D,
    QuantizedEmbedding,
    QuantizedExperts,
    QuantizedGuard,
    QuantizedLinear,
    TiedHead,
    empty_parameter,
    is_quantized,
    quantized_layers,
)
from hf_ahsd.quantize.packed_layers import float_layers, matrix_of, swap_class
from hf_ahsd.support.compat import forward_hooks, own_parameters, submodules, with_eager_experts
from hf_ahsd.support.model_copies import shallow_copy

# A layer with this many inputs to an output is small and sensitive, as routers and adapters are.
_NARROW_LAYER = 16
_STAYS = re.compile(r"(^|\.)(\w*router|gate|gating|shared_expert_gate|lora_\w+)\.")
_MOST_UPCAST = 0.1  # of the int8 weights; past it, fp32 for the rest would undo the saving


def quantizable_weights(model: nn.Module) -> list[str]:
    """Their names. Routers are left out, since one flip there changes a token's experts."""
    linear, names = set(float_layers(model)), []
    for path, module in model.named_modules():
        prefix = f"{path}." if path else ""
        if module in linear:
            outputs, inputs = matrix_of(module).shape
            names += [f"{prefix}weight"] * (inputs < _NARROW_LAYER * outputs)
        elif type(module).__name__.endswith("Experts"):
            own = module.named_parameters(recurse=False)
            names += [
                prefix + name for name, each in own if each.dim() == 3 and each.dtype in FLOATS
            ]
    return [name for name in names if not _STAYS.search(name)]


def check_quantizable(model: nn.Module) -> None:
    if places := {str(weight.device) for weight in model.parameters() if not weight.is_cpu}:
        raise ValueError(f"Quantizing is for CPU models, and this one has weights on {places}.")
    if not quantizable_weights(model):
        raise ValueError("Quantizing needs linear layers in fp32, bf16 or fp16.")


@torch.inference_mode(False)
def quantize_weight_of(
    model: PreTrainedModel, name: str, values: Tensor | None = None, has_exact_rows: bool = True
) -> Any:
    """Put a quantized layer in a weight's place, from `values` (floats or bytes) or its own."""
    path, _, attribute = name.rpartition(".")
    layer = model.get_submodule(path)
    own = own_parameters(layer)[attribute]
    if own.dim() == 3:
        del own_parameters(layer)[attribute]
        if hasattr(layer, "config"):
            layer.config = with_eager_experts(layer.config)
        layer.add_module(attribute, experts := QuantizedExperts(own.dtype, holds_transposed(layer)))
        layer = experts
    elif isinstance(layer, nn.Embedding):
        vars(layer)["float_class"], layer.__class__ = type(layer), QuantizedEmbedding
        own_parameters(layer)["weight"] = empty_parameter(own.dtype)
    else:
        if layer is head_of(model) and has_exact_rows:
            if values is None and any(
                own.data_ptr() == t.weight.data_ptr() for t in embedding_tables(model)
            ):
                layer.__class__ = TiedHead
                return layer
            layer.register_buffer("exact_rows", torch.empty_like(own, device="meta"))
        swap_class(layer, QuantizedLinear, QuantizedConv1D)
        own_parameters(layer)["weight"] = empty_parameter(own.dtype)
    layer.take(own if values is None else values, (own.mT if layer.is_transposed else own).shape)
    return layer


def holds_transposed(layer: nn.Module) -> bool:
    """Whether its matrices have their inputs first. Llama 4's experts do not say so themselves."""
    is_known = isinstance(layer, Conv1D) or type(layer).__name__ == "Llama4TextExperts"
    return bool(getattr(layer, "is_transposed", is_known))


@torch.inference_mode(False)
def finish_quantizing(model: PreTrainedModel) -> None:
    """All else is frozen, and runs in fp32, which on a CPU is faster and rounds less."""
    heads = [layer for layer in model.modules() if isinstance(layer, TiedHead)]
    tables = [table for table in embedding_tables(model) if not is_quantized(table)]
    frozen: dict[Tensor, nn.Parameter] = {}
    kept = {table.weight.data_ptr() for table in tables}  # too large to upcast as a whole
    rest = [each for each in model.parameters() if each.data_ptr() not in kept or not each.numel()]
    products = [each for each in quantized_layers(model) if not isinstance(each, nn.Embedding)]
    quantized = sum(each.weight.numel() for each in products)
    upcasts = sum(each.numel() for each in rest) <= _MOST_UPCAST * quantized
    for module in model.modules():
        for name, weight in own_parameters(module).items():
            if type(weight) is nn.Parameter and weight.is_floating_point():
                is_kept = not upcasts or (weight.numel() and weight.data_ptr() in kept)
                values = weight.detach() if is_kept else weight.detach().float()
                values = values.clone() if values.is_inference() else values
                # One for each old parameter, so that tied weights stay tied.
                new = frozen.setdefault(weight, nn.Parameter(values, requires_grad=False))
                own_parameters(module)[name] = new
    for table in tables if upcasts else ():
        if table.weight.dtype != torch.float32:
            like = torch.empty(0, dtype=torch.float32, device="cpu")
            table.register_buffer("output_like", like, persistent=False)
            table.register_forward_hook(upcast_embedding)
    for head in heads:
        head.weights()
    for part in [each for each in model.modules() if isinstance(each, PreTrainedModel)]:
        guard, children = (
            QuantizedGuard(torch.float32 if upcasts else part.dtype),
            dict(submodules(part)),
        )
        submodules(part).clear()
        submodules(part).update(quantized_guard=guard, **children)
        start_counting(part)


def upcast_embedding(table: Any, inputs: object, output: Tensor) -> Tensor:
    return output.to(table.output_like.dtype)


def stop_upcasting(table: nn.Module) -> None:
    hooks, _ = forward_hooks(table)
    for key in [key for key, hook in hooks.items() if hook is upcast_embedding]:
        del hooks[key], table.output_like


def int8_copy(model: PreTrainedModel) -> PreTrainedModel:
    check_quantizable(model)
    copied = bare_copy(model)
    for name in quantizable_weights(copied):
        quantize_weight_of(copied, name)
    finish_quantizing(copied)
    return copied


def bare_copy(model: PreTrainedModel) -> PreTrainedModel:
    """A shallow copy that has none of the user's hooks. No change to it reaches the model."""
    copied = shallow_copy(model, lambda _: True).eval()
    for module in copied.modules():
        vars(module).pop("forward", None)  # left by other code, and bound to the original
        for hooks in forward_hooks(module):
            for key in [key for key, hook in hooks.items() if hook is not upcast_embedding]:
                del hooks[key]
    return copied


def head_of(model: PreTrainedModel) -> Any:
    return model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None


def embedding_tables(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, nn.Embedding)]
