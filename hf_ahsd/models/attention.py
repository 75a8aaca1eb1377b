"""Attention over lanes, with no copy of their keys and values."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from hf_ahsd.models.cache import Run

# One name for each copy of this module, since an exported folder may be loaded beside the package.
_IMPLEMENTATION = f"lanes {id(Run)}"
_WIDEST_FOLDED = 64  # past this, repeating the mask costs more than repeating the keys


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    runs: Sequence[Run] = (),
    scale: float | None = None,
) -> Tensor:
    """[rows, heads, width, size] to [rows, width, heads, size]. With no mask it is causal.

    With several `runs`, the keys hold other rows' lanes between those of these rows.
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


class AttentionTwin:
    """The model's own modules and weights, but with `attend` for SDPA, and not compiled.

    Only the attention layers and their parents are copied, and shallowly. The model is unchanged.
    """

    def __init__(self, model: Any) -> None:
        self._configs: dict[int, Any] = {}
        wrapped = [each for each in model.modules() if "forward" in vars(each)]
        # Such a `forward` is bound to the original, so a copy would change nothing.
        is_free = not wrapped or (wrapped == [model] and _has_compiled_forward(model))
        self.model = self._copy(model, always=True) if is_free else model
        if is_free:
            vars(self.model).pop("forward", None)

    @property
    def is_in_use(self) -> bool:
        return bool(self._configs)

    def set_runs(self, runs: Sequence[Run]) -> None:
        for config in self._configs.values():
            config.lane_runs = runs

    def _copy(self, module: Any, always: bool = False) -> Any:
        if module is None:
            return None
        children = {name: self._copy(child) for name, child in module._modules.items()}
        back_end = getattr(vars(module).get("config"), "_attn_implementation", None)
        attends = back_end == "sdpa" and type(module).__name__.endswith("Attention")
        if not (always or attends or module._compiled_call_impl or children != module._modules):
            return module
        twin = copy.copy(module)  # which leaves out what `module.compile()` has set
        twin._modules = children
        if attends:
            if id(module.config) not in self._configs:
                config = self._configs[id(module.config)] = copy.copy(module.config)
                vars(config).update(_attn_implementation_internal=_IMPLEMENTATION, lane_runs=())
            twin.config = self._configs[id(module.config)]
        return twin


def is_compiled(model: nn.Module) -> bool:
    return _has_compiled_forward(model) or any(m._compiled_call_impl for m in model.modules())


def _has_compiled_forward(model: nn.Module) -> bool:
    """After `model.forward = torch.compile(model.forward)`."""
    original = getattr(vars(model).get("forward"), "_torchdynamo_orig_callable", None)
    return getattr(original, "__func__", None) is type(model).forward


def _attention_forward(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    runs = module.config.lane_runs
    is_plain = not options.get("dropout") and options.get("position_bias") is None
    is_plain &= options.get("softcap") is None and options.get("s_aux") is None
    if is_plain and attention_mask is not None and query.shape[2] <= _WIDEST_FOLDED:
        attended = attend(query, key, value, attention_mask, runs, options.get("scaling"))
        return attended.contiguous(), None
    if len(runs) > 1:
        key, value = (torch.cat([each[slots] for _, slots in runs]) for each in (key, value))
    return sdpa_attention_forward(module, query, key, value, attention_mask, **options)


AttentionInterface.register(_IMPLEMENTATION, _attention_forward)
