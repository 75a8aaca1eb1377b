"""In an int4 model the token tables and the head are int8 alone, with no floats beside them."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

from hf_ahsd.quantize.layers import QuantizedLinear, TiedHead, empty_parameter
from hf_ahsd.quantize.quantizing import head_of, quantize_weight_of, stop_upcasting
from hf_ahsd.support.compat import own_buffers, own_parameters
from hf_ahsd.support.memory import drop_mapped_pages


def quantize_tables(model: PreTrainedModel) -> None:
    head, tokens = head_of(model), len(model.get_input_embeddings().weight)
    own_buffers(head).pop("exact_rows", None)
    for name, table in model.named_modules():
        if is_plain_table(table) and table.num_embeddings == tokens:
            floats = table.weight
            stop_upcasting(table)
            quantize_weight_of(model, f"{name}.weight")
            own_parameters(table)["weight"] = empty_parameter(model.dtype)
            if isinstance(head, TiedHead) and head.weight is floats:
                _share(head, table)
            drop_mapped_pages(floats)


def is_plain_table(table: nn.Module) -> bool:
    """Whether it only looks its rows up, and perhaps scales them."""
    kind = type(table)
    is_stock = kind.__module__.startswith("transformers.")
    is_scaled = is_stock and kind.__name__.endswith("ScaledWordEmbedding")
    is_known = kind is nn.Embedding or (is_scaled and hasattr(table, "scalar_embed_scale"))
    return is_known and table.max_norm is None


def _share(head: Any, table: Any) -> None:
    head.forget_table()
    head.__class__ = QuantizedLinear
    head.quantized = table.quantized
    own_parameters(head)["weight"] = empty_parameter(table.weight.dtype)
