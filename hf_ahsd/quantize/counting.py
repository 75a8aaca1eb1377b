"""Lets `num_parameters` and `get_memory_footprint` see quantized weights."""

import functools

from torch import nn
from transformers import PreTrainedModel

from hf_ahsd.quantize.layers import QuantizedEmbedding, TiedHead, quantized_layers
from hf_ahsd.support.compat import module_with_contents_of


def start_counting(model: PreTrainedModel) -> None:
    # Methods that were bound to the model itself would keep it in memory after its last use.
    contents = module_with_contents_of(model)
    model.num_parameters = functools.partial(_num_parameters, contents)
    model.get_memory_footprint = functools.partial(_memory_footprint, contents)


def stop_counting(model: nn.Module) -> None:
    for name in ("num_parameters", "get_memory_footprint"):
        vars(model).pop(name, None)


def _num_parameters(
    model: PreTrainedModel, only_trainable: bool = False, exclude_embeddings: bool = False
) -> int:
    floats: int = PreTrainedModel.num_parameters(model, only_trainable, exclude_embeddings)
    if only_trainable:
        return floats
    layers = [each for each in quantized_layers(model) if not isinstance(each, TiedHead)]
    weights = {each.quantized for each in layers}
    if exclude_embeddings:
        weights -= {each.quantized for each in layers if isinstance(each, QuantizedEmbedding)}
    return floats + sum(each.shape.numel() for each in weights)


def _memory_footprint(model: PreTrainedModel, return_buffers: bool = True) -> int:
    floats: int = PreTrainedModel.get_memory_footprint(model, return_buffers)
    weights = {each.quantized for each in quantized_layers(model)}
    return floats + sum(each.panels.nbytes for each in weights)
