"""Builds a model's architecture again: tiny, in fp32 and with random weights.

A trial on it is cheap however large the model is, and no rounding hides a small difference.
"""

import copy
from collections.abc import Sequence

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from hf_ahsd.support.compat import attention_back_end, set_attention_back_end
from hf_ahsd.support.model_kinds import is_multimodal

_MOST_LAYERS = 6  # a whole period of Gemma 3's sliding and full layers
_HEADS, _SIZE = 2, 64
_DEPTHS = ("num_hidden_layers", "n_layer", "encoder_layers", "decoder_layers")
_WIDTHS = ("hidden_size", "n_embd", "d_model", "word_embed_proj_dim")
_BY_LAYER = ("layer_types", "layers_block_type", "no_rope_layers")
_NEW_VALUES = {
    _HEADS: "num_attention_heads n_head encoder_attention_heads decoder_attention_heads "
    "num_experts_per_tok top_k_experts linear_num_key_heads mamba_n_groups n_groups",
    _SIZE: "vocab_size intermediate_size n_inner ffn_dim encoder_ffn_dim decoder_ffn_dim "
    "moe_intermediate_size shared_expert_intermediate_size vocab_size_per_layer_input "
    "shared_intermediate_size moe_shared_expert_intermediate_size",
    1: "num_key_value_heads n_group topk_group",
    4: "sliding_window num_experts num_local_experts n_routed_experts linear_num_value_heads "
    "mamba_n_heads mamba_num_heads",
    16: "linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input mamba_d_state "
    "ssm_state_size mamba_head_dim mamba_chunk_size chunk_size",
}
_SHRUNK = {name: value for value, names in _NEW_VALUES.items() for name in names.split()}


def replica_of(model: PreTrainedModel) -> PreTrainedModel:
    """A multimodal model's has only its text tower."""
    config = copy.deepcopy(model.config)
    _shrink(config.get_text_config(decoder=True) if is_multimodal(model) else config)
    if attention_back_end(config) != "sdpa":  # others may need a GPU
        set_attention_back_end(config, "eager")
    with torch.device("meta"):  # so that nothing is drawn from torch's random stream
        replica = type(model)(config)
    for name, part in list(replica.base_model.named_children()) if is_multimodal(model) else ():
        if part is not replica.get_decoder():
            setattr(replica.base_model, name, nn.Identity())
    replica = replica.to_empty(device="cpu").float().eval()
    generator = torch.Generator().manual_seed(0)
    for name, weight in replica.named_parameters():
        is_gain = weight.dim() == 1 and name.endswith(("weight", "scale"))
        weight.data.normal_(is_gain, max(weight.shape[-1], 25) ** -0.5, generator=generator)
    for name, buffer in replica.named_buffers():
        if ".layers." in name and "bias" in name:  # a router's, which has fewer experts now
            buffer.normal_(0, 0.1, generator=generator)
        else:
            buffer.copy_(model.get_buffer(name))
    return replica


def _shrink(config: PreTrainedConfig) -> None:
    settings, layers = vars(config), _kept_layers(config)
    own_sizes = {}
    if config.is_heterogeneous:
        own_sizes = {new: config.per_layer_config[old].head_dim for new, old in enumerate(layers)}
        config.per_layer_config = None
    # Heads keep their size, so that RoPE's buffers fit.
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    changes = _SHRUNK | dict.fromkeys(_WIDTHS, _HEADS * size)
    changes["mamba_d_head"] = (
        settings.get("mamba_expand", 0) * _HEADS * size // _SHRUNK["mamba_n_heads"]
    )
    if shared := settings.get("num_kv_shared_layers"):
        first_shared = config.num_hidden_layers - shared
        changes["num_kv_shared_layers"] = sum(layer >= first_shared for layer in layers)
    for name, value in settings.items():
        if value and name in changes:
            settings[name] = changes[name]
        elif value and name in _DEPTHS:
            settings[name] = min(value, len(layers))
        elif value and name.endswith(("_positions", "_position_embeddings")):
            settings[name] = max(value, _SIZE)  # room for a trial
        elif value and name in _BY_LAYER:
            settings[name] = [value[layer] for layer in layers if layer < len(value)]
        elif value and name.endswith("_token_id"):
            settings[name] = 0
    if own_sizes:
        config.per_layer_config = {at: {"head_dim": each} for at, each in own_sizes.items()}


def _kept_layers(config: PreTrainedConfig) -> Sequence[int]:
    """The first few. Where those would leave out some sort of layer, the first of each sort."""
    shared = getattr(config, "num_kv_shared_layers", 0)
    kinds = list(getattr(config, "layer_types", None) or ())
    if not (shared or config.is_heterogeneous or set(kinds) - set(kinds[:_MOST_LAYERS])):
        return range(_MOST_LAYERS)
    first_shared = config.num_hidden_layers - shared
    sorts = [(kind, at >= first_shared) for at, kind in enumerate(kinds)]
    return [sorts.index(sort) for sort in dict.fromkeys(sorts)]
