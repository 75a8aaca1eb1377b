"""The formats of block heads: z-lab's, DeepSpec's, LiquidAI's and that of `speculators`.

Where they differ, a mistake raises no error and only ruins the guesses.
"""

import re
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from hf_ahsd.drafts.heads.checkpoint import layer_config
from hf_ahsd.support.aliases import Json

# Settings that change the arithmetic in ways that we have had no reference for.
_UNKNOWN_SETTINGS = ("use_swa", "attention_value_scale", "attention_sink_bias")
_TURNED_WEIGHTS = re.compile(r"\.self_attn\.[qk]_(proj|norm)\.")


def read_block_config(given: Json) -> PreTrainedConfig:
    settings = given | (given.get("dflash_config") or {})
    for name in _UNKNOWN_SETTINGS:
        if settings.get(name):
            raise ValueError(f"hf_ahsd cannot run a block head that sets `{name}`.")
    if (projector := settings.get("projector_type")) not in (None, "dspark"):
        raise ValueError(f"hf_ahsd cannot run a block head of the kind {projector}.")

    config = layer_config(given)
    if config.rope_parameters["rope_type"] == "default":  # the references turn all channels
        config.rope_parameters["partial_rotary_factor"] = 1.0
    config.block_size = _required(settings, "block_size")
    config.mask_token = _required(settings, "mask_token_id")
    config.target_depth = settings.get("num_target_layers")
    config.selector_top_k = settings.get("selector_top_k")
    config.interleaves_rope = False in map(settings.get, ("rope_is_neox_style", "is_neox_style"))
    if "speculators_model_type" in given:
        _add_speculators_settings(config, settings)
    else:
        _add_authors_settings(config, settings)
    if config.block_size - config.first_slot < 1:
        raise ValueError(f"A block of {config.block_size} leaves this head nothing to guess.")
    return config


def _add_speculators_settings(config: PreTrainedConfig, settings: Json) -> None:
    kind = settings["speculators_model_type"]
    config.feature_layers = _required(settings, "aux_hidden_state_layer_ids")
    config.first_slot = 0 if settings.get("sample_from_anchor", kind == "dspark") else 1
    sees_both_ways = settings.get("sliding_window_non_causal", kind == "dflash2")
    config.causal_layers = [slides and not sees_both_ways for slides in _sliding_layers(config)]
    config.window_ends_at_anchor = True
    config.embedding_scale, config.takes_targets_scale = 1.0, False


def _add_authors_settings(config: PreTrainedConfig, settings: Json) -> None:
    outputs = settings.get("target_layer_ids")
    if outputs is None:
        outputs = _evenly_spread(config.num_hidden_layers, _required(settings, "num_target_layers"))
    config.feature_layers = [layer + 1 for layer in outputs]
    # DeepSpec's DFlash heads are DSpark's with fewer parts, and predict from slot 0 as well.
    is_dspark = (
        "dspark" in f"{settings.get('architectures')} {settings.get('projector_type')}".lower()
    )
    config.first_slot = 0 if settings.get("sample_from_anchor", is_dspark) else 1
    config.causal_layers = _sliding_layers(config)
    for name in ("dflash_query_causal", "causal", "is_causal"):
        if settings.get(name) is not None:
            config.causal_layers = [bool(settings[name])] * config.num_hidden_layers
    config.window_ends_at_anchor = False
    config.embedding_scale = settings.get("input_embedding_scale", 1.0)
    config.takes_targets_scale = True
    config.logit_scale = settings.get("output_multiplier", 1.0)
    config.logit_cap = settings.get("final_logit_softcapping")


def _required(settings: Json, name: str) -> Any:
    if settings.get(name) is None:
        raise ValueError(f"This block head's config lacks `{name}`.")
    return settings[name]


def _sliding_layers(config: PreTrainedConfig) -> list[bool]:
    kinds = getattr(config, "layer_types", None) or [None] * config.num_hidden_layers
    slides = [kind == "sliding_attention" for kind in kinds]
    if any(slides) and not getattr(config, "sliding_window", None):
        raise ValueError(
            "This block head has sliding layers, and its config lacks `sliding_window`."
        )
    return slides


def _evenly_spread(count: int, target_depth: int) -> list[int]:
    """z-lab's default, with one of the target's layers for each of the head's."""
    if count == 1:
        return [target_depth // 2]
    return [round(1 + at * (target_depth - 4) / (count - 1)) for at in range(count)]


def with_halves_paired(weights: dict[str, Tensor], head_size: int) -> dict[str, Tensor]:
    """Reorders the channels of queries and keys, for weights whose RoPE turns neighbours."""
    order = torch.cat([torch.arange(0, head_size, 2), torch.arange(1, head_size, 2)])
    reordered = {
        key: value.unflatten(0, (-1, head_size))[:, order].flatten(0, 1)
        for key, value in weights.items()
        if _TURNED_WEIGHTS.search(key)
    }
    return weights | reordered
