"""The config of a GGUF model.

transformers' tables give the usual sizes. They leave out much else, such as Llama 3's RoPE and the
sizes of experts, so that is added here for the families that the core runs.
"""

from collections.abc import Callable

import torch
from transformers import AutoConfig, PreTrainedConfig
from transformers.integrations import GGUF_CONFIG_MAPPING
from transformers.integrations.gguf import GGUF_CONFIG_ARCHS, get_gguf_config
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from hf_ahsd.quantize.imported.gguf.reading import GgufModel
from hf_ahsd.support.aliases import Json

_LLAMA3_ROPE = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LLAMA3_CONTEXT = 8192
_LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}  # whose scores are scaled otherwise
_YARN = {
    "original_context_length": "original_max_position_embeddings",
    "yarn_attn_factor": "attention_factor",
}
_YARN |= {f"yarn_beta_{each}": f"beta_{each}" for each in ("fast", "slow")}


def read_config(file: GgufModel) -> PreTrainedConfig:
    try:
        if file.architecture in GGUF_CONFIG_ARCHS:
            return AutoConfig.for_model(**get_gguf_config(file.metadata, tuple(file.tensors)))
        if file.architecture not in _FAMILIES:
            first = file.files[0].absolute()
            return AutoConfig.from_pretrained(first.parent, gguf_file=first.name)
        usual = _usual(file)
        config = AutoConfig.for_model(**usual | _FAMILIES[file.architecture](file, usual))
    except KeyError as error:
        raise ValueError(f"{file.files[0]} lacks {error.args[0]}.") from None
    if config.rope_parameters.get("rope_type") == "llama3":
        _check_llama3_rope(file, config)
    return config


def _usual(file: GgufModel) -> Json:
    names = GGUF_CONFIG_MAPPING["llama"] | {"attention.key_length": "head_dim"}
    found = {
        name: file.setting(key) for key, name in names.items() if file.setting(key) is not None
    }
    for key in ("block_count", "embedding_length", "attention.head_count"):
        _needed(file, key)
    for key, name in GGUF_CONFIG_MAPPING["tokenizer"].items():
        found[name] = file.metadata.get(f"tokenizer.{key}")
    found.setdefault("num_key_value_heads", found["num_attention_heads"])
    found.setdefault("head_dim", found["hidden_size"] // found["num_attention_heads"])
    theta = found.pop("rope_theta", 1e4)
    return found | {
        "model_type": file.architecture,
        "vocab_size": file.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "rope_parameters": _rope(file, theta),
    }


def _needed(file: GgufModel, key: str) -> int:
    return file.metadata[f"{file.architecture}.{key}"]


def _rope(file: GgufModel, theta: float) -> Json:
    rope: Json = {"rope_type": "default", "rope_theta": theta}
    if (kind := file.setting("rope.scaling.type")) not in (
        None,
        "none",
        "linear",
        "yarn",
        "longrope",
    ):
        raise ValueError(f"{file.files[0]} scales its RoPE by {kind}, which hf_ahsd cannot read.")
    if kind in ("linear", "yarn"):
        rope |= {"rope_type": kind, "factor": _needed(file, "rope.scaling.factor")}
    if kind == "yarn":
        given = {name: file.setting(f"rope.scaling.{key}") for key, name in _YARN.items()}
        rope |= {name: value for name, value in given.items() if value}
    return rope


def _llama(file: GgufModel, usual: Json) -> Json:
    own: Json = {"attention_bias": "blk.0.attn_q.bias" in file.tensors}
    own["mlp_bias"] = "blk.0.ffn_up.bias" in file.tensors
    if "rope_freqs.weight" in file.tensors:  # the file has only what the settings come to
        factor = round(float(file.tensors["rope_freqs.weight"].floats().max()), 3)
        own["rope_parameters"] = (
            usual["rope_parameters"]
            | _LLAMA3_ROPE
            | {
                "rope_type": "llama3",
                "factor": factor,
                "original_max_position_embeddings": _LLAMA3_CONTEXT,
            }
        )
    if file.architecture == "llama" and file.setting("expert_count"):
        own = {"model_type": "mixtral", **_experts(file, "num_local_experts")}
    return own


def _check_llama3_rope(file: GgufModel, config: PreTrainedConfig) -> None:
    ours, _ = ROPE_INIT_FUNCTIONS["llama3"](config)
    plain = config.rope_parameters["rope_theta"] ** (-torch.arange(len(ours)) / len(ours))
    if not torch.allclose(plain / file.tensors["rope_freqs.weight"].floats(), ours, 1e-3, 0):
        raise ValueError("The tensor rope_freqs.weight scales RoPE in another way than Llama 3's.")


def _experts(file: GgufModel, count: str = "num_experts") -> Json:
    active = _needed(file, "expert_used_count")
    return {count: _needed(file, "expert_count"), "num_experts_per_tok": active}


def _width(file: GgufModel, matrix: str) -> int:
    """Older files do not say how wide their experts are."""
    return next(
        (x.shape[-1] for name, x in file.tensors.items() if name.endswith(f"{matrix}.weight")), 0
    )


def _qwen_moe(file: GgufModel, usual: Json) -> Json:
    is_qwen3, layers = file.architecture == "qwen3moe", range(usual["num_hidden_layers"])
    return _experts(file) | {
        "model_type": "qwen3_moe" if is_qwen3 else "qwen2_moe",
        "moe_intermediate_size": _width(file, "ffn_down_exps"),
        "norm_topk_prob": is_qwen3,
        "mlp_only_layers": [at for at in layers if f"blk.{at}.ffn_up.weight" in file.tensors],
        **({} if is_qwen3 else {"shared_expert_intermediate_size": _width(file, "ffn_down_shexp")}),
    }


def _gpt_oss(file: GgufModel, usual: Json) -> Json:
    return _experts(file, "num_local_experts") | {
        "model_type": "gpt_oss",
        "intermediate_size": _width(file, "ffn_down_exps"),
        "sliding_window": _needed(file, "attention.sliding_window"),
        "rope_parameters": usual["rope_parameters"] | {"truncate": False},
    }


def _phi3(file: GgufModel, usual: Json) -> Json:
    size = file.setting(
        "attention.key_length", usual["hidden_size"] // usual["num_attention_heads"]
    )
    context = file.setting("rope.scaling.original_context_length", usual["max_position_embeddings"])
    rope = usual["rope_parameters"] | {
        "partial_rotary_factor": file.setting("rope.dimension_count", size) / size
    }
    if "rope_factors_long.weight" in file.tensors:
        rope |= {
            "rope_type": "longrope",
            "attention_factor": file.setting("rope.scaling.attn_factor"),
        }
        for each in ("long", "short"):
            rope[f"{each}_factor"] = file.tensors[f"rope_factors_{each}.weight"].floats().tolist()
    return {
        "head_dim": size,
        "original_max_position_embeddings": context,
        "sliding_window": file.setting("attention.sliding_window") or None,
        "rope_parameters": rope,
    }


def _gemma(file: GgufModel, usual: Json) -> Json:
    is_27b = usual["num_hidden_layers"] == _LAYERS_OF_27B[file.architecture]
    divisor = usual["hidden_size"] // usual["num_attention_heads"] if is_27b else usual["head_dim"]
    own = {
        "query_pre_attn_scalar": divisor,
        "sliding_window": _needed(file, "attention.sliding_window"),
        "attn_logit_softcapping": file.setting("attn_logit_softcapping"),
        "final_logit_softcapping": file.setting("final_logit_softcapping"),
    }
    if file.architecture == "gemma2":
        return own
    return own | {
        "model_type": "gemma3_text",
        "rope_parameters": _ropes(file, usual["rope_parameters"]),
    }


def _ropes(file: GgufModel, full: Json) -> Json:
    sliding = {"rope_type": "default", "rope_theta": file.setting("rope.freq_base_swa", 1e4)}
    return {"full_attention": full, "sliding_attention": sliding}


def _gemma4(file: GgufModel, usual: Json) -> Json:
    slides = list(file.metadata["gemma4.attention.sliding_window_pattern"])  # a flag for each layer
    names = "num_key_value_heads", "intermediate_size"
    heads, widths = (
        x if isinstance(x := usual[name], list) else [x] * len(slides) for name in names
    )
    # The pairs that do not turn have their frequencies divided by a huge number.
    turning = float((file.tensors["rope_freqs.weight"].floats() < 1e20).float().mean())
    rope = usual["rope_parameters"] | {
        "rope_type": "proportional",
        "partial_rotary_factor": turning,
    }
    first_full, tokens = slides.index(False), file.tensors.get("per_layer_token_embd.weight")
    return {
        "model_type": "gemma4_text",
        "layer_types": ["sliding_attention" if each else "full_attention" for each in slides],
        "sliding_window": _needed(file, "attention.sliding_window"),
        "head_dim": _needed(file, "attention.key_length_swa"),
        "global_head_dim": usual["head_dim"],
        "num_key_value_heads": heads[0],
        "num_global_key_value_heads": heads[first_full],
        "attention_k_eq_v": f"blk.{first_full}.attn_v.weight" not in file.tensors,
        "num_kv_shared_layers": file.setting("attention.shared_kv_layers", 0),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] > widths[0],
        "hidden_size_per_layer_input": file.setting("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": tokens.shape[0] if tokens else usual["vocab_size"],
        "enable_moe_block": bool(file.setting("expert_count")),
        "num_experts": file.setting("expert_count"),
        "top_k_experts": file.setting("expert_used_count"),
        "moe_intermediate_size": _width(file, "ffn_down_exps") or None,
        "final_logit_softcapping": file.setting("final_logit_softcapping"),
        "rope_parameters": _ropes(file, rope),
    }


def _granite(file: GgufModel, usual: Json) -> Json:
    own = {
        "embedding_multiplier": file.setting("embedding_scale", 1.0),
        "residual_multiplier": file.setting("residual_scale", 1.0),
        "attention_multiplier": file.setting("attention.scale", usual["head_dim"] ** -0.5),
        "logits_scaling": file.setting("logit_scale", 1.0),
    }
    return own | (_experts(file, "num_local_experts") if file.architecture == "granitemoe" else {})


def _mistral3(file: GgufModel, usual: Json) -> Json:
    rope = {"original_max_position_embeddings": usual["max_position_embeddings"]}
    rope |= {"llama_4_scaling_beta": file.setting("attention.temperature_scale", 0.0)}
    if multiplier := file.setting("rope.scaling.yarn_log_multiplier"):
        rope |= {"mscale": 1.0, "mscale_all_dim": multiplier}
    return {"model_type": "ministral3", "rope_parameters": rope | usual["rope_parameters"]}


#: By the file's architecture: what its config has beside the usual settings.
_FAMILIES: dict[str, Callable[[GgufModel, Json], Json]] = {
    "gemma2": _gemma,
    "gemma3": _gemma,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    "granite": _granite,
    "granitemoe": _granite,
    "llama": _llama,
    "mistral3": _mistral3,
    "phi3": _phi3,
    "qwen2": lambda *_: {},
    "qwen2moe": _qwen_moe,
    "qwen3": lambda *_: {},
    "qwen3moe": _qwen_moe,
    "smollm3": _llama,
}
