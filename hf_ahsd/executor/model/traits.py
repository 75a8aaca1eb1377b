"""What a model's configuration says about its attention and its positions."""

import sys
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedModel

from hf_ahsd.kernels.cache_specs import KeyValues, Recurrent

UNBOUNDED = sys.maxsize

#: Architectures that the test suite compares with plain decoding. A tiny replica stands in for
#: them in their trial, where others are tried themselves.
TESTED_ARCHITECTURES = frozenset(
    "llama mistral mixtral qwen2 qwen3 gemma2 gemma3_text phi3 gpt2 gpt_neox opt whisper".split()
)
_ONE_WINDOW_FOR_ALL_LAYERS = frozenset({"ministral3", "mistral", "mixtral", "phi3"})
_RECURRENT_LAYERS = ("linear_attention", "mamba", "conv")
_CONTEXTS = ("max_position_embeddings", "max_target_positions")
_LIMITING_WORDS = ("window", "attention_chunk", "topk")


@dataclass(frozen=True)
class Traits:
    vocabulary: int
    #: How many positions the model has.
    context: int
    #: The attention window by layer type. A model that takes a single mask has the key None.
    windows: dict[str | None, int | None]
    #: Past this many tokens, the states depend on how the text was split into passes, or the
    #: model attends in a way that the masks here do not express.
    exact_length: int
    exact_length_cause: str
    #: Lengths of the text at which even the model's own cache needs a pass for each token.
    stepwise: range


def is_tested(model: PreTrainedModel) -> bool:
    """Whether the model runs transformers' own code for a tested architecture."""
    module = type(model.base_model).__module__
    return model.config.model_type in TESTED_ARCHITECTURES and module.startswith("transformers.")


def read_traits(model: PreTrainedModel) -> Traits:
    config = model.config.get_text_config(decoder=True)
    positions = next(filter(None, (getattr(config, n, None) for n in _CONTEXTS)), UNBOUNDED)
    context = positions
    limits = [(UNBOUNDED, "")]

    for rope in _rope_settings(config):
        kind = rope.get("rope_type", "default")
        original = rope.get("original_max_position_embeddings") or positions
        # These count the scaled positions already, where others may count the original ones.
        if kind != "llama3" and not config.model_type.startswith("gemma3"):
            context = max(context, int(original * (rope.get("factor") or 1)))
        if "dynamic" in kind:
            context = UNBOUNDED
            limits.append((positions - 1, "dynamic RoPE scaling"))
        elif kind == "longrope":
            limits.append((original, "longrope scaling"))
    if config.model_type == "phi3":  # it drops its cache at this length, whatever its RoPE type
        limits.append((config.original_max_position_embeddings, "Phi-3's cache reset"))

    # RoPE that has switched once, and the cache that Phi-3 then rebuilds, stay as they are.
    switch = min(limits)[0]
    settled = max(limit for limit, _ in limits[1:] or limits) + 2
    stepwise = range(switch + 1, UNBOUNDED if context == UNBOUNDED else settled)

    window = getattr(config, "sliding_window", None)
    windows: dict[str | None, int | None] = {None: None}
    masked = {"max_window_layers", "sliding_window_pattern"}
    if layer_types := getattr(config, "layer_types", None):
        # Models look the full mask up even where no layer uses it.
        kinds = {"full_attention", *layer_types}
        windows = {kind: window if kind == "sliding_attention" else None for kind in kinds}
        masked.add("sliding_window")
    elif config.model_type in _ONE_WINDOW_FOR_ALL_LAYERS:
        windows = {None: window}
        masked.add("sliding_window")
    for name, value in vars(config).items():
        if name.lstrip("_") not in masked and type(value) is int and value > 0:
            if any(word in name for word in _LIMITING_WORDS) and "group" not in name:
                limits.append((value, f"`{name}`"))

    return Traits(config.vocab_size, context, windows, *min(limits), stepwise)


def read_cache_specs(model: PreTrainedModel) -> list[KeyValues]:
    """What each attention layer keeps, as far as the configuration tells."""
    config, windows = model.config.get_text_config(decoder=True), read_traits(model).windows
    count = getattr(config, "decoder_layers", None) or config.num_hidden_layers
    kinds = getattr(config, "layer_types", None) or [None] * count
    specs = []
    # The last layers may use the keys of earlier ones.
    for index, kind in enumerate(
        kinds[: count - (getattr(config, "num_kv_shared_layers", 0) or 0)]
    ):
        own = config.per_layer_config[index] if config.is_heterogeneous else config
        heads = getattr(own, "num_attention_heads", None)
        if heads and kind not in _RECURRENT_LAYERS:
            size = getattr(own, "head_dim", None) or own.hidden_size // heads
            key_heads = getattr(own, "num_key_value_heads", None) or heads
            specs.append(KeyValues(key_heads, size, windows.get(kind)))
    return specs


def read_recurrent_specs(model: PreTrainedModel) -> list[Recurrent]:
    """What each layer with the delta rule or a short convolution keeps."""
    config, specs = model.config.get_text_config(decoder=True), []
    for kind in getattr(config, "layer_types", None) or ():
        if kind == "conv" and hasattr(config, "conv_L_cache"):
            specs.append(Recurrent(config.hidden_size, config.conv_L_cache))
        elif kind == "linear_attention" and hasattr(config, "linear_num_value_heads"):
            heads = config.linear_num_key_heads, config.linear_num_value_heads
            sizes = config.linear_key_head_dim, config.linear_value_head_dim
            channels = 2 * heads[0] * sizes[0] + heads[1] * sizes[1]
            specs.append(Recurrent(channels, config.linear_conv_kernel_dim, *heads, *sizes))
    return specs


def without_router_loss(model: Any) -> dict[str, bool]:
    """Arguments for a pass. A config from training may ask for a loss that no cached pass has."""
    config = model.config.get_text_config(decoder=True)
    return {"output_router_logits": False} if getattr(config, "output_router_logits", False) else {}


def _rope_settings(config: Any) -> list[dict[str, Any]]:
    settings = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [value for value in settings.values() if isinstance(value, dict)]
    return by_layer_type or [settings]
