"""What we know about a model without running it."""

import functools
import sys
from dataclasses import dataclass

from transformers import PreTrainedConfig, PreTrainedModel

from hf_ahsd.kernels.cache_specs import KeyValues, Recurrent
from hf_ahsd.support.aliases import Json
from hf_ahsd.support.memo import Memo

UNBOUNDED = sys.maxsize

#: Architectures that the test suite compares with plain decoding. A tiny replica stands in for
#: them in their trial, where others are tried themselves.
TESTED_ARCHITECTURES = frozenset(
    "llama mistral mixtral qwen2 qwen3 gemma2 gemma3_text phi3 gpt2 gpt_neox opt whisper".split()
)
_ONE_WINDOW_FOR_ALL_LAYERS = frozenset({"ministral3", "mistral", "mixtral", "phi3"})
_WITHOUT_KEYS = ("linear_attention", "mamba", "conv", "mlp", "moe")
#: A config's names for Mamba-2's kernel size, groups, heads, state size and head size.
_MAMBA2_SIZES = {
    "granitemoehybrid": "mamba_d_conv mamba_n_groups mamba_n_heads mamba_d_state mamba_d_head",
    "nemotron_h": "conv_kernel n_groups mamba_num_heads ssm_state_size mamba_head_dim",
}
_CONTEXTS = ("max_position_embeddings", "max_target_positions")
_LIMITING_WORDS = ("window", "attention_chunk", "topk")


@dataclass(frozen=True)
class ModelInfo:
    """What a model's config says about its sizes, its attention and its positions."""

    #: The config of the part that writes text.
    config: PreTrainedConfig
    #: Whether it runs transformers' own code for a tested architecture.
    is_tested: bool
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

    @property
    def layers(self) -> int:
        return int(getattr(self.config, "decoder_layers", None) or self.config.num_hidden_layers)

    @functools.cached_property
    def key_values(self) -> list[KeyValues]:
        """What each attention layer keeps."""
        config, specs = self.config, []
        kinds = getattr(config, "layer_types", None) or [None] * self.layers
        # The last layers may use the keys of earlier ones.
        with_own_keys = self.layers - (getattr(config, "num_kv_shared_layers", 0) or 0)
        for index, kind in enumerate(kinds[:with_own_keys]):
            own = config.per_layer_config[index] if config.is_heterogeneous else config
            heads = getattr(own, "num_attention_heads", None)
            if heads and kind not in _WITHOUT_KEYS:
                size = getattr(own, "head_dim", None) or own.hidden_size // heads
                key_heads = getattr(own, "num_key_value_heads", None) or heads
                specs.append(KeyValues(key_heads, size, self.windows.get(kind)))
        return specs

    @functools.cached_property
    def recurrent(self) -> list[Recurrent]:
        """What each layer with the delta rule, Mamba-2 or a short convolution keeps."""
        config, specs = self.config, []
        for kind in getattr(config, "layer_types", None) or ():
            if kind == "conv" and hasattr(config, "conv_L_cache"):
                specs.append(Recurrent(config.hidden_size, config.conv_L_cache))
            elif kind == "linear_attention" and hasattr(config, "linear_num_value_heads"):
                heads = config.linear_num_key_heads, config.linear_num_value_heads
                sizes = config.linear_key_head_dim, config.linear_value_head_dim
                channels = 2 * heads[0] * sizes[0] + heads[1] * sizes[1]
                specs.append(Recurrent(channels, config.linear_conv_kernel_dim, *heads, *sizes))
            elif kind == "linear_attention" and config.model_type in _MAMBA2_SIZES:
                names = _MAMBA2_SIZES[config.model_type].split()
                kernel, groups, count, state, size = (getattr(config, name) for name in names)
                channels = 2 * groups * state + count * size
                specs.append(Recurrent(channels, kernel, groups, count, state, size, True))
        return specs

    @property
    def without_router_loss(self) -> dict[str, bool]:
        """Arguments for a pass. A config from training may ask for a loss that no pass has."""
        asks = getattr(self.config, "output_router_logits", False)
        return {"output_router_logits": False} if asks else {}


_INFO = Memo[ModelInfo]()


def model_info(model: PreTrainedModel) -> ModelInfo:
    """The model's record, which is read again whenever its config has changed."""
    config = model.config.get_text_config(decoder=True)
    is_stock = type(getattr(model, "base_model", model)).__module__.startswith("transformers.")
    is_tested = is_stock and model.config.model_type in TESTED_ARCHITECTURES
    state = is_tested, repr(vars(config))
    return _INFO.get(model, lambda: _read(config, is_tested), state)


def _read(config: PreTrainedConfig, is_tested: bool) -> ModelInfo:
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

    return ModelInfo(config, is_tested, config.vocab_size, context, windows, *min(limits), stepwise)


def _rope_settings(config: PreTrainedConfig) -> list[Json]:
    settings = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [value for value in settings.values() if isinstance(value, dict)]
    return by_layer_type or [settings]
