"""Builds a model from stored tensors: in the core's formats, or else as floats."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import logging

from hf_ahsd.quantize.checks import check_finite
from hf_ahsd.quantize.embeddings import is_plain_table
from hf_ahsd.quantize.imported.stored import Stored
from hf_ahsd.quantize.quantizing import (
    finish_quantizing,
    head_of,
    holds_transposed,
    quantizable_weights,
    quantize_weight_of,
)
from hf_ahsd.quantize.registration import mark_as_quantized
from hf_ahsd.support.compat import own_parameters
from hf_ahsd.support.memory import return_freed_memory


def empty_model(kind: Any, config: PreTrainedConfig, dtype: torch.dtype, **code: Any) -> Any:
    """Its parameters take no memory. Its buffers, such as RoPE's, are real."""
    from accelerate import init_empty_weights  # which an exported folder may not have

    config = copy.deepcopy(config)
    for each in (config, config.get_text_config(decoder=True)):
        vars(each).pop("quantization_config", None)
    with init_empty_weights(include_buffers=False):
        return kind.from_config(config, dtype=dtype, **code).eval()


def fill_with_floats(model: Any, tensors: Mapping[str, Stored], device: torch.device) -> None:
    tensors, ties = _without_tied(model, tensors)
    for name, stored in _progress(tensors):
        _set(model, name, _floats(model, name, stored).to(device, _empty(model, name).dtype))
    for name, source in ties.items():
        _set(model, name, model.get_parameter(source))
    model.to(device)


def fill_quantized(model: Any, tensors: Mapping[str, Stored], keeps_blocks: bool) -> None:
    """A token table or a head that the checkpoint has as floats is treated as in an int8 model."""
    tensors, ties = _without_tied(model, tensors)
    linear, head = set(quantizable_weights(model)), head_of(model)
    tokens = len(model.get_input_embeddings().weight)
    for name, stored in _progress(tensors):
        layer = _layer_of(model, name)
        is_table = is_plain_table(layer) and layer.num_embeddings == tokens
        is_upright = stored.has_outputs_first or not holds_transposed(layer)
        if name in linear and is_upright and (stored.is_quantized or layer is not head):
            _check_shape(model, name, stored)
            quantize_weight_of(model, name, stored.panels(keeps_blocks), has_exact_rows=False)
        elif is_table and stored.is_quantized:
            _check_shape(model, name, stored)
            quantize_weight_of(model, name, stored.panels(keeps_blocks=False))
        elif name in linear:
            quantize_weight_of(model, name, _floats(model, name, stored))
        else:
            _set(model, name, _floats(model, name, stored))
    for name, source in ties.items():
        weight = getattr(_layer_of(model, source), source.rpartition(".")[2])
        if hasattr(weight, "source"):  # it is quantized, and the two share its bytes
            quantize_weight_of(model, name, weight, has_exact_rows=False)
            continue
        _set(model, name, weight)
        if name in linear:
            quantize_weight_of(model, name)
    finish_quantizing(model)
    mark_as_quantized(model, "imported", [])
    return_freed_memory()


def _without_tied(
    model: PreTrainedModel, tensors: Mapping[str, Stored]
) -> tuple[dict[str, Stored], dict[str, str]]:
    """The tensors that the model has places for, and the source of each of its other weights."""
    wanted, ties = model.state_dict().keys(), dict(model.all_tied_weights_keys)
    placed = {name: each for name, each in tensors.items() if name in wanted}
    for name, source in ties.items():
        if name in placed and source in placed and not _are_equal(placed[name], placed[source]):
            ties = model.all_tied_weights_keys = {}
            for config in (model.config, model.config.get_text_config(decoder=True)):
                config.tie_word_embeddings = False
    for name in ties.keys() & placed.keys():
        placed.setdefault(ties[name], placed.pop(name))
    if missing := sorted(wanted - placed.keys() - ties.keys()):
        raise ValueError(
            f"The checkpoint lacks the tensor {missing[0]}, which would be random numbers."
        )
    return placed, ties


def _are_equal(first: Stored, second: Stored) -> bool:
    return first.shape == second.shape and first.floats().equal(second.floats())


def _progress(tensors: Mapping[str, Stored]) -> Any:
    return tqdm(tensors.items(), "Loading weights", disable=not logging.is_progress_bar_enabled())


def _layer_of(model: PreTrainedModel, name: str) -> Any:
    return model.get_submodule(name.rpartition(".")[0])


def _empty(model: PreTrainedModel, name: str) -> Tensor:
    return getattr(_layer_of(model, name), name.rpartition(".")[2])


def _is_turned(model: PreTrainedModel, name: str, stored: Stored) -> bool:
    is_matrix = len(stored.shape) > 1 and not name.endswith("bias")
    return is_matrix and stored.has_outputs_first and holds_transposed(_layer_of(model, name))


def _check_shape(model: PreTrainedModel, name: str, stored: Stored) -> None:
    empty = _empty(model, name)
    wanted = (empty.mT if _is_turned(model, name, stored) else empty).shape
    # Files leave dimensions of size 1 out.
    if [size for size in wanted if size != 1] != [size for size in stored.shape if size != 1]:
        raise ValueError(
            f"The tensor {stored.name} has the shape {list(stored.shape)}, and the model's config "
            f"asks for {list(wanted)}."
        )


def _floats(model: PreTrainedModel, name: str, stored: Stored) -> Tensor:
    _check_shape(model, name, stored)
    empty = _empty(model, name)
    # A vector that was saved in fp32, such as a layer's decay rates, may need all its bits.
    keeps_dtype = len(stored.shape) < 2 and not stored.is_quantized
    values = stored.floats(None if keeps_dtype else empty.dtype)
    check_finite(stored.name, values)
    return (
        (values.mT if _is_turned(model, name, stored) else values).reshape(empty.shape).contiguous()
    )


def _set(model: PreTrainedModel, name: str, values: Tensor) -> None:
    layer, attribute = _layer_of(model, name), name.rpartition(".")[2]
    if attribute in own_parameters(layer) and not isinstance(values, nn.Parameter):
        values = nn.Parameter(values, values.is_floating_point())
    setattr(layer, attribute, values)
