"""Writes tiny models as llama.cpp's converter would."""

import re

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from tests import families, tiny

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_key_value_heads": 2, "vocab_size": 258}
SIZES |= {"tie_word_embeddings": False, "initializer_range": 0.1}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 32.0,
    "original_max_position_embeddings": 16,
}
LONG = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [3.0] * 8}
DELTA = families.DELTA | {"linear_num_value_heads": 4, "head_dim": 32, "full_attention_interval": 2}
DELTA |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
DELTA["rope_parameters"] = families.QWEN3_5["rope_parameters"] | {"mrope_interleaved": True}
GEMMA = {
    "head_dim": 32,
    "query_pre_attn_scalar": 32,
    "tie_word_embeddings": True,
    "layer_types": None,
}
GEMMA4 = {"head_dim": 16, "global_head_dim": 32, "vocab_size_per_layer_input": 258}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.7, "logits_scaling": 2.0}
GRANITE |= {"attention_multiplier": 0.1}
#: By llama.cpp's architecture, and perhaps a remark: transformers' type, and its settings.
ARCHITECTURES = {
    "llama": ("llama", {"tie_word_embeddings": True, "attention_bias": True}),
    "llama:3": (
        "llama",
        {"rope_parameters": LLAMA3, "head_dim": 32, "max_position_embeddings": 2**17},
    ),
    "llama:mixtral": ("mixtral", {}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "granite": ("granite", GRANITE),
    "granitemoe": ("granitemoe", GRANITE | {"num_local_experts": 4}),
    "mistral3": (
        "ministral3",
        {
            "head_dim": 16,
            "rope_parameters": YARN
            | {"llama_4_scaling_beta": 0.1, "mscale": 1.0, "mscale_all_dim": 1.0},
        },
    ),
    "qwen2": ("qwen2", {"use_sliding_window": False, "layer_types": None}),
    "qwen2moe": ("qwen2_moe", EXPERTS | {"shared_expert_intermediate_size": 64}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "qwen35": ("qwen3_5_text", DELTA),
    "qwen35moe": ("qwen3_5_moe_text", DELTA | EXPERTS | {"shared_expert_intermediate_size": 32}),
    "phi3": (
        "phi3",
        {"sliding_window": None, "rope_parameters": LONG, "original_max_position_embeddings": 256},
    ),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 50.0}),
    "gemma3": (
        "gemma3_text",
        GEMMA | {"num_hidden_layers": 6, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gemma4": (
        "gemma4_text",
        families.GEMMA4
        | GEMMA4
        | {
            "hidden_size_per_layer_input": 32,
            "use_double_wide_mlp": True,
            "final_logit_softcapping": 30.0,
        },
    ),
    "gemma4:experts": (
        "gemma4_text",
        families.GEMMA4_LARGE | GEMMA4 | EXPERTS | {"enable_moe_block": True, "top_k_experts": 2},
    ),
    "gpt-oss": (
        "gpt_oss",
        {
            "head_dim": 16,
            "num_local_experts": 5,
            "sliding_window": 6,
            "rope_parameters": YARN | {"truncate": False},
        },
    ),
    "lfm2": (
        "lfm2",
        {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    ),
    "gpt2": (
        "gpt2",
        {"tie_word_embeddings": True, "max_position_embeddings": 1024, "num_key_value_heads": 4},
    ),
}
_KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "attention.sliding_window": "sliding_window",
    "attention.scale": "attention_multiplier",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_local_experts num_experts",
    "expert_used_count": "top_k_experts num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "shortconv.l_cache": "conv_L_cache",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_RENAMED = {
    r"(mlp.gate|router|router.proj).weight": "ffn_gate_inp.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "dt_bias": "ssm_dt.bias",
    "A_log": "ssm_a",
    "experts.down_proj": "ffn_down_exps.weight",
    "experts.down_proj_bias": "ffn_down_exps.bias",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
}


def build(name):
    kind, settings = ARCHITECTURES[name]
    model, generator = tiny.build(kind, **SIZES | settings), torch.Generator().manual_seed(0)
    for key, weight in model.state_dict().items():
        if weight.dim() == 1 or key.endswith("bias"):  # as they start, they would hide mistakes
            weight += 0.2 * torch.randn(weight.shape, generator=generator)
    return model


def write(path, name, model, kind=Type.F32, change=lambda metadata, tensors: None, **options):
    """Matrices are rounded to `kind`. `change` may edit what is about to be written."""
    architecture = name.partition(":")[0]
    metadata, tensors = _metadata(architecture, model), _tensors(architecture, model)
    change(metadata, tensors)
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in metadata.items():
        add = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
        add.get(type(value), writer.add_array)(f"{architecture}.{key}", value)
    vocabulary = tiny.byte_tokenizer().get_vocab()
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(["<|im_end|>", *sorted(vocabulary, key=vocabulary.get)[1:], "ab"])
    writer.add_token_types([3, *[1] * 257])
    writer.add_token_merges(["a b"])
    writer.add_eos_token_id(256)
    for key, values in tensors.items():
        is_matrix = values.dim() > 1 and key.endswith("weight") and values.shape[-1] % 32 == 0
        own = kind if is_matrix and not re.search("gate_inp|position", key) else Type.F32
        writer.add_tensor(key, gguf.quantize(np.ascontiguousarray(values), own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _metadata(architecture, model):
    config = vars(model.config) | {k: getattr(model.config, k) for k in model.config.attribute_map}
    found = {}
    for key, names in _KEYS.items():
        if values := [config[each] for each in names.split() if config.get(each) is not None]:
            found[key] = values[0]
    ropes, kinds = config.get("rope_parameters") or {}, config.get("layer_types") or ()
    rope, size = ropes.get("full_attention", ropes), config.get("head_dim") or 16
    found["rope.dimension_count"] = int(size * rope.get("partial_rotary_factor", 1))
    found["rope.freq_base"] = float(rope.get("rope_theta", 1e4))
    if rope.get("rope_type") in ("linear", "yarn"):
        found |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if context := rope.get("original_max_position_embeddings"):
        found["rope.scaling.original_context_length"] = context
    if architecture == "phi3":
        found["rope.scaling.attn_factor"] = model.model.rotary_emb.attention_scaling
    if architecture == "mistral3":
        found |= {"attention.temperature_scale": 0.1, "rope.scaling.yarn_log_multiplier": 1.0}
    if architecture == "gpt-oss":
        found["expert_feed_forward_length"] = config["intermediate_size"]
    if architecture == "gpt2":
        found["feed_forward_length"] = 4 * config["n_embd"]
    if architecture == "lfm2":
        found["attention.head_count_kv"] = [2 * (each != "conv") for each in kinds]
    if architecture.startswith("qwen35"):
        found |= {"ssm.inner_size": 64, "full_attention_interval": 2}
        found["rope.dimension_sections"] = [*rope["mrope_section"], 0]
    if architecture == "gemma4":
        layers = model.model.layers
        found |= dict.fromkeys(
            ("attention.key_length", "attention.value_length", "rope.dimension_count"), 32
        )
        found |= dict.fromkeys(
            ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"),
            16,
        )
        found["attention.sliding_window_pattern"] = [x == "sliding_attention" for x in kinds]
        found["attention.head_count_kv"] = [4 // x.self_attn.num_key_value_groups for x in layers]
        found["feed_forward_length"] = [x.mlp.up_proj.out_features for x in layers]
    return found


def _tensors(architecture, model):
    numbers = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    table, found = gguf.get_tensor_name_map(numbers[architecture], 6), _ropes(architecture, model)
    for key, values in model.state_dict().items():
        if key == "lm_head.weight" and model.config.tie_word_embeddings:
            continue
        name = table.get_name(key, (".weight", ".bias"))
        for pattern, renamed in _RENAMED.items():
            if layer := re.search(rf"\.(\d+)\..*{pattern}$", key):
                name = f"blk.{layer[1]}.{renamed}"
        name += ".weight" * name.endswith(("sinks", "output_scale"))
        values = _rewritten(architecture, name, values, model.config)
        if "gate_up" in name and architecture != "gemma4":
            halves = (
                (values[:, ::2], values[:, 1::2])
                if architecture == "gpt-oss"
                else values.chunk(2, 1)
            )
            found |= {
                name.replace("gate_up", x): y for x, y in zip(("gate", "up"), halves, strict=True)
            }
        else:
            found[name] = values
    return found


def _ropes(architecture, model):
    rope = getattr(model.config, "rope_parameters", None) or {}
    if architecture == "gemma4":
        return {"rope_freqs.weight": torch.tensor([1.0] * 4 + [1e30] * 12)}
    if rope.get("rope_type") == "llama3":
        plain = rope["rope_theta"] ** (-torch.arange(16) / 16)
        return {"rope_freqs.weight": plain / model.model.rotary_emb.inv_freq}
    factors = ("long", "short") if rope.get("rope_type") == "longrope" else ()
    return {f"rope_factors_{x}.weight": torch.tensor(rope[f"{x}_factor"]) for x in factors}


def _rewritten(architecture, name, values, config):
    is_llama = architecture in ("llama", "smollm3", "granite", "granitemoe", "mistral3")
    if is_llama and (part := re.search(r"attn_([qk])\.", name)):
        heads = config.num_attention_heads if part[1] == "q" else config.num_key_value_heads
        return values.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
    if name.endswith("norm.weight") and "ssm" not in name:
        return values + (architecture in ("gemma2", "gemma3", "qwen35", "qwen35moe"))
    if architecture == "gpt-oss" and name.endswith("exps.weight"):
        return values.mT
    if architecture == "gpt2" and name.startswith("blk") and values.dim() == 2:
        return values.T
    values = values.squeeze() if re.search("conv1d|shortconv.conv|inp_shexp", name) else values
    return _with_tiled_heads(name, values) if architecture.startswith("qwen35") else values


def _with_tiled_heads(name, values):
    def tiled(rows):
        return rows.unflatten(0, (2, 2, -1)).transpose(0, 1).flatten(0, 2)

    if re.search("attn_qkv|conv1d", name):
        return torch.cat([values[:64], tiled(values[64:])])
    if "ssm_out" in name:
        return tiled(values.T).T
    values = -values.exp() if name.endswith("ssm_a") else values
    return tiled(values) if re.search("attn_gate|ssm_(a|beta|dt)", name) else values
