"""What the hand-written forward passes for Llama and its kin have in common."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from hf_ahsd.models.traits import is_tested, read_traits

_FAMILIES = frozenset({"llama", "mistral", "qwen2", "qwen3"})
_STOCK_PACKAGES = (
    "torch.nn.modules.",
    "transformers.activations",
    "transformers.models.",
    "transformers.pytorch_utils",
)


def is_llama_family(model: Any) -> bool:
    config = model.config
    return config.model_type in _FAMILIES and is_tested(model) and config.hidden_act == "silu"


def has_stock_code(module: nn.Module) -> bool:
    return type(module).__module__.startswith(_STOCK_PACKAGES) and "forward" not in vars(module)


def foreign_hooks(module: nn.Module) -> Iterable[Any]:
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    # transformers leaves its own idle hooks behind after a call with `output_hidden_states`.
    return [h for h in hooks if not getattr(h, "__module__", "").startswith("transformers.")]


def layer_windows(model: Any) -> list[int | None]:
    windows, layers = read_traits(model).windows, len(model.model.layers)
    kinds = getattr(model.config, "layer_types", None) or [None] * layers
    return [windows[kind] for kind in kinds[:layers]]
