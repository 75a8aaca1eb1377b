"""Attention over slots, with no copy of their keys and values."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from hf_ahsd.executor.kv.dense import Run
from hf_ahsd.support.compat import (
    COMPILED_FROM,
    attention_back_end,
    compiled_call,
    set_attention_back_end,
)
from hf_ahsd.support.model_copies import shallow_copy

# One name for each copy of this module, since two exported folders may be loaded at once.
_IMPLEMENTATION = f"slots {id(Run)}"
_WIDEST_FOLDED = 72  # past this, repeating the mask costs more than repeating the keys


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    runs: Sequence[Run] = (),
    scale: float | None = None,
) -> Tensor:
    """[rows, heads, width, size] to [rows, width, heads, size]. With no mask it is causal.

    With several `runs`, the keys hold other rows' slots between those of these rows.
    """
    if mask is not None and len(runs) > 1:
        pieces = [attend(queries[r], keys[s], values[s], mask[r], scale=scale) for r, s in runs]
        return torch.cat(pieces)
    rows, heads, width, size = queries.shape
    groups = heads // keys.shape[1]
    if mask is None and width > 1:
        return functional.scaled_dot_product_attention(
            queries, keys, values, is_causal=True, scale=scale, enable_gqa=groups > 1
        ).transpose(1, 2)
    # Heads that share a key head become extra queries, so keys are never repeated.
    if mask is not None and mask.shape[2] < groups * width:
        mask = mask.repeat(1, 1, groups, 1)
    queries = queries.reshape(rows, keys.shape[1], -1, size)
    attended = functional.scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
    return attended.unflatten(2, (-1, width)).permute(0, 3, 1, 2, 4).flatten(2, 3)


def with_our_attention(model: PreTrainedModel) -> tuple[PreTrainedModel, list[PreTrainedConfig]]:
    """An uncompiled shallow copy with `attend` for SDPA, and its attention layers' configs."""
    if has_foreign_forward(model):
        return model, []  # such a `forward` is bound to the original, so a copy would not run
    copied = shallow_copy(model, lambda part: _uses_sdpa(part) or compiled_call(part))
    vars(copied).pop("forward", None)
    configs: dict[int, Any] = {}
    for layer in list(filter(_uses_sdpa, copied.modules())):
        layer.config = configs.setdefault(id(layer.config), copy.copy(layer.config))
        set_attention_back_end(layer.config, _IMPLEMENTATION)
    return copied, list(configs.values())


def _uses_sdpa(module: nn.Module) -> bool:
    config = vars(module).get("config")
    is_attention = type(module).__name__.endswith("Attention")
    return (
        is_attention
        and isinstance(config, PreTrainedConfig)
        and attention_back_end(config) == "sdpa"
    )


def has_foreign_forward(model: nn.Module) -> bool:
    """Whether other code, such as accelerate's, has put a `forward` on one of its modules."""
    wrapped = [each for each in model.modules() if "forward" in vars(each)]
    return bool(wrapped) and not (wrapped == [model] and _has_compiled_forward(model))


def compiled_parts(model: nn.Module) -> list[Any]:
    """The functions that `torch.compile` has made of its `forward` or of its modules."""
    own = [vars(model)["forward"]] if _has_compiled_forward(model) else []
    return own + list(filter(None, map(compiled_call, model.modules())))


def _has_compiled_forward(model: nn.Module) -> bool:
    """After `model.forward = torch.compile(model.forward)`."""
    original = getattr(vars(model).get("forward"), COMPILED_FROM, None)
    return getattr(original, "__func__", None) is type(model).forward


def _attention_forward(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    # A compiled pass covers all the slots.
    runs = () if torch.compiler.is_compiling() else module.config.slot_runs
    is_plain = not options.get("dropout") and options.get("position_bias") is None
    is_plain &= options.get("softcap") is None and options.get("s_aux") is None
    if is_plain and attention_mask is not None and query.shape[2] <= _WIDEST_FOLDED:
        attended = attend(query, key, value, attention_mask, runs, options.get("scaling"))
        return attended.contiguous(), None
    if len(runs) > 1:
        key, value = (torch.cat([each[slots] for _, slots in runs]) for each in (key, value))
    return sdpa_attention_forward(module, query, key, value, attention_mask, **options)


AttentionInterface.register(_IMPLEMENTATION, _attention_forward)
