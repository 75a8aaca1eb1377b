"""Builds a model's architecture again: tiny, in fp32 and with random weights.

A trial on it is cheap however large the model is, and no rounding hides a small difference.
"""

import copy
from typing import Any

import torch

from hf_ahsd.support.compat import attention_back_end, set_attention_back_end

_MOST_LAYERS = 6  # a whole period of Gemma 3's sliding and full layers
_HEADS, _WINDOW, _SIZE = 2, 4, 64
_DEPTHS = ("num_hidden_layers", "n_layer", "encoder_layers", "decoder_layers")
_WIDTHS = ("hidden_size", "n_embd", "d_model", "word_embed_proj_dim")
_HEAD_COUNTS = "num_attention_heads n_head encoder_attention_heads decoder_attention_heads".split()
_SIZES = "vocab_size intermediate_size n_inner ffn_dim encoder_ffn_dim decoder_ffn_dim".split()
_BY_LAYER = ("layer_types", "no_rope_layers")


def replica_of(model: Any) -> Any:
    with torch.device("meta"):  # so that nothing is drawn from torch's random stream
        replica = type(model)(_shrunk(model.config))
    replica = replica.to_empty(device="cpu").float().eval()
    generator = torch.Generator().manual_seed(0)
    for name, weight in replica.named_parameters():
        is_gain = weight.dim() == 1 and name.endswith("weight")
        weight.data.normal_(is_gain, max(weight.shape[-1], 25) ** -0.5, generator=generator)
    for name, buffer in replica.named_buffers():
        buffer.copy_(model.get_buffer(name))
    return replica


def _shrunk(original: Any) -> Any:
    config = copy.deepcopy(original)
    # Heads keep their size, so that RoPE's buffers fit.
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    changes = {"num_key_value_heads": 1, "sliding_window": _WINDOW}
    changes |= dict.fromkeys(_WIDTHS, _HEADS * size) | dict.fromkeys(_HEAD_COUNTS, _HEADS)
    changes |= dict.fromkeys(_SIZES, _SIZE)
    settings = vars(config)
    for name, value in settings.items():
        if value and name in changes:
            settings[name] = changes[name]
        elif value and name in _DEPTHS:
            settings[name] = min(value, _MOST_LAYERS)
        elif value and name.endswith(("_positions", "_position_embeddings")):
            settings[name] = max(value, _SIZE)  # room for a trial
        elif value and name in _BY_LAYER:
            settings[name] = value[:_MOST_LAYERS]
        elif value and name.endswith("_token_id"):
            settings[name] = 0
    if attention_back_end(config) != "sdpa":  # others may need a GPU
        set_attention_back_end(config, "eager")
    return config
