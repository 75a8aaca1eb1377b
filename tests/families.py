"""Tiny random models of today's families, with the runner that each should get."""

import copy
import functools
import random
from typing import NamedTuple

import torch
import transformers
from transformers import AutoConfig

from tests import tiny

IMAGE = 45  # this id and the next two mark images, and prompts stay below them
SPECIAL = {"vocab_size": tiny.VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = SPECIAL | {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "tie_word_embeddings": False,
}
HEADS = {"head_dim": 8}
MIXED = HEADS | {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
THREE_AXES = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
QWEN3_5 = DELTA | {"head_dim": 32, "rope_parameters": THREE_AXES | {"partial_rotary_factor": 0.25}}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 4}
GRANITE4 = MAMBA | {"layer_types": DELTA["layer_types"], "shared_intermediate_size": 24}
NEMOTRON = HEADS | {
    "num_hidden_layers": 5,
    "layers_block_type": ["linear_attention", "mlp", "full_attention", "linear_attention", "moe"],
    "mamba_num_heads": 4,
    "mamba_head_dim": 6,
    "ssm_state_size": 4,
    "n_groups": 2,
    "chunk_size": 4,
    "n_routed_experts": 4,
    "moe_intermediate_size": 16,
    "moe_shared_expert_intermediate_size": 9,
}
LFM2_MOE = EXPERTS | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1}
GEMMA4 = MIXED | {
    "num_hidden_layers": 4,
    "layer_types": MIXED["layer_types"] * 2,
    "num_kv_shared_layers": 2,
    "global_head_dim": 16,
    "vocab_size_per_layer_input": tiny.VOCABULARY,
    "hidden_size_per_layer_input": 4,
}
GEMMA4_LARGE = MIXED | {
    "global_head_dim": 16,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
}
TOWER = {
    "hidden_size": 16,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
PATCHES = TOWER | {"image_size": 8, "patch_size": 4}
QWEN_TOWER = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 8,
    "num_heads": 2,
    "out_hidden_size": 32,
    "patch_size": 2,
    "temporal_patch_size": 1,
}
QWEN_MARKS = {"image_token_id": IMAGE, "video_token_id": 46, "vision_start_token_id": 47}
SEQ2SEQ = SPECIAL | {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 16,
    "decoder_ffn_dim": 48,
    "decoder_start_token_id": 1,
    "forced_eos_token_id": None,
    "init_std": 0.3,
    "tie_word_embeddings": False,
}
T5 = SPECIAL | {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
T5 |= {"decoder_start_token_id": 0, "feed_forward_proj": "gated-gelu"}
AUDIO = {"num_mel_bins": 8, "max_source_positions": 10, "begin_suppress_tokens": None}


class Family(NamedTuple):
    #: As the compatibility page shows it.
    title: str
    runner: str
    kind: str
    settings: dict
    auto_class: str = "AutoModelForCausalLM"
    is_recurrent: bool = False


def text(title, runner, kind, **settings):
    return Family(title, runner, kind, DECODER | settings)


def recurrent(title, kind, runner="chain", **settings):
    return text(title, runner, kind, **settings)._replace(is_recurrent=True)


def multimodal(title, runner, kind, decoder, tower, **settings):
    parts = {"text_config": DECODER | decoder, "vision_config": tower, "tie_word_embeddings": False}
    is_recurrent = "linear_key_head_dim" in decoder
    return Family(
        title, runner, kind, parts | settings, "AutoModelForImageTextToText", is_recurrent
    )


def seq2seq(title, kind, settings):
    return Family(title, "chain", kind, settings, "AutoModelForSeq2SeqLM")


def gemma4(title, decoder):
    tower = TOWER | HEADS | {"num_key_value_heads": 2, "position_embedding_size": 16}
    tower |= {"patch_size": 2, "pooling_kernel_size": 2}
    return multimodal(title, "slots", "gemma4", decoder, tower, image_token_id=IMAGE)


FAMILIES = {
    "gemma4_text": text("Gemma 4 (text)", "slots", "gemma4_text", **GEMMA4),
    "olmo2": text("OLMo 2", "slots", "olmo2"),
    "granite": text("Granite", "slots", "granite"),
    "cohere": text("Cohere", "slots", "cohere"),
    "qwen3_moe": text("Qwen3 MoE", "slots", "qwen3_moe", **EXPERTS),
    "smollm3": text("SmolLM3", "slots", "smollm3"),
    "granitemoe": text("Granite MoE", "slots", "granitemoe", num_local_experts=4),
    "gpt_oss": text("gpt-oss", "slots", "gpt_oss", **MIXED, num_local_experts=6),
    "olmo3": text("OLMo 3", "slots", "olmo3", **MIXED),
    "ministral3": text("Ministral 3", "slots", "ministral3", **HEADS),
    "llama4_text": text(
        "Llama 4",
        "chain",
        "llama4_text",
        **HEADS,
        intermediate_size_mlp=48,
        num_local_experts=2,
        no_rope_layers=[1, 0],
        attention_chunk_size=8,
        floor_scale=4,
    ),
    "bloom": text("BLOOM", "chain", "bloom"),
    "falcon": text("Falcon with ALiBi", "chain", "falcon", alibi=True),
    "mpt": text("MPT", "chain", "mpt"),
    "gpt_neo": text(
        "GPT-Neo", "chain", "gpt_neo", attention_types=[[["global", "local"], 1]], window_size=6
    ),
    "starcoder2": text("StarCoder2", "chain", "starcoder2", sliding_window=6),
    "qwen3_5_text": recurrent("Qwen3.5 (text)", "qwen3_5_text", "slots", **QWEN3_5),
    "qwen3_next": recurrent(
        "Qwen3-Next",
        "qwen3_next",
        "slots",
        **DELTA,
        **HEADS,
        **EXPERTS,
        shared_expert_intermediate_size=8,
    ),
    "lfm2": recurrent(
        "LFM2", "lfm2", "slots", layer_types=["conv", "full_attention"], block_multiple_of=8
    ),
    "lfm2_moe": recurrent("LFM2-MoE", "lfm2_moe", "slots", **LFM2_MOE),
    "granitemoehybrid": recurrent(
        "Granite 4.0", "granitemoehybrid", "slots", **GRANITE4, num_local_experts=3
    ),
    "nemotron_h": recurrent("Nemotron-H", "nemotron_h", "slots", **NEMOTRON),
    "mamba": recurrent("Mamba", "mamba", state_size=4),
    "mamba2": recurrent(
        "Mamba2", "mamba2", **HEADS, num_heads=8, state_size=4, n_groups=1, chunk_size=4
    ),
    "jamba": recurrent(
        "Jamba", "jamba", attn_layer_period=2, attn_layer_offset=1, num_experts=2, mamba_d_state=4
    ),
    "bamba": recurrent("Bamba", "bamba", **MAMBA, attn_layer_indices=[1]),
    "falcon_h1": recurrent("Falcon-H1", "falcon_h1", **MAMBA, **HEADS, mamba_d_ssm=64),
    "qwen3_5": multimodal("Qwen3.5", "slots", "qwen3_5", QWEN3_5, QWEN_TOWER, **QWEN_MARKS),
    "qwen3_5_moe": multimodal(
        "Qwen3.5 MoE", "slots", "qwen3_5_moe", QWEN3_5 | EXPERTS, QWEN_TOWER, **QWEN_MARKS
    ),
    "qwen2_5_vl": multimodal(
        "Qwen2.5-VL",
        "slots",
        "qwen2_5_vl",
        {"rope_parameters": THREE_AXES},
        QWEN_TOWER,
        **QWEN_MARKS,
    ),
    "qwen3_vl": multimodal(
        "Qwen3-VL",
        "slots",
        "qwen3_vl",
        HEADS | {"rope_parameters": THREE_AXES},
        QWEN_TOWER | {"deepstack_visual_indexes": [0]},
        **QWEN_MARKS,
    ),
    "qwen3_vl_moe": multimodal(
        "Qwen3-VL-MoE",
        "slots",
        "qwen3_vl_moe",
        HEADS | EXPERTS | {"rope_parameters": THREE_AXES},
        QWEN_TOWER | {"deepstack_visual_indexes": [0]},
        **QWEN_MARKS,
    ),
    "gemma3": multimodal(
        "Gemma 3", "slots", "gemma3", MIXED, PATCHES, mm_tokens_per_image=4, image_token_index=IMAGE
    ),
    "gemma4": gemma4("Gemma 4", GEMMA4),
    "gemma4_large": gemma4("Gemma 4 (the larger sizes)", GEMMA4_LARGE),
    "gemma4_unified": multimodal(
        "Gemma 4 12B",
        "slots",
        "gemma4_unified",
        {name: value for name, value in GEMMA4_LARGE.items() if "per_layer" not in name},
        {
            "patch_size": 1,
            "pooling_kernel_size": 2,
            "mm_embed_dim": 16,
            "output_proj_dims": 16,
            "mm_posemb_size": 8,
        },
        image_token_id=IMAGE,
    ),
    "mistral3": multimodal(
        "Mistral 3",
        "slots",
        "mistral3",
        HEADS | {"model_type": "mistral", "sliding_window": None},
        PATCHES | HEADS | {"model_type": "pixtral"},
        image_token_index=IMAGE,
        spatial_merge_size=1,
    ),
    "smolvlm": multimodal(
        "SmolVLM", "slots", "idefics3", {}, PATCHES, image_token_id=IMAGE, scale_factor=1
    ),
    "llava": multimodal(
        "LLaVA", "slots", "llava", {}, PATCHES, image_token_index=IMAGE, vision_feature_layer=-1
    ),
    "t5": seq2seq("T5", "t5", T5),
    "bart": seq2seq("BART", "bart", SEQ2SEQ),
    "pegasus": seq2seq("Pegasus", "pegasus", SEQ2SEQ),
    "whisper": Family("Whisper", "slots", "whisper", SEQ2SEQ | AUDIO, "AutoModelForSpeechSeq2Seq"),
}
_KINDS = {
    "AutoModelForCausalLM": "text",
    "AutoModelForImageTextToText": "multimodal",
    "AutoModelForSeq2SeqLM": "encoder-decoder",
    "AutoModelForSpeechSeq2Seq": "speech",
}
MULTIMODAL = [name for name, family in FAMILIES.items() if "vision_config" in family.settings]


def build(name, **overrides):
    family = FAMILIES[name]
    config = AutoConfig.for_model(family.kind, **copy.deepcopy(family.settings | overrides))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = getattr(transformers, family.auto_class).from_config(config).eval()
        if name == "t5":  # with a tied head it would repeat one token
            model.lm_head.weight = torch.nn.Parameter(torch.randn(model.lm_head.weight.shape))
    model.generation_config.eos_token_id, model.generation_config.pad_token_id = None, 0
    return model


@functools.cache
def pair(name, noise=0.05):
    """Shared between tests, so that each model has its trial once."""
    model = build(name) if noise == 0.05 else pair(name)[0]
    return model, tiny.noised(model, noise)


def inputs(name, lengths, seed=0):
    if name == "whisper":
        generator = torch.Generator().manual_seed(seed)
        return {"input_features": torch.randn(len(lengths), 8, 20, generator=generator)}
    rng = random.Random(seed)
    return tiny.pad([[rng.randrange(3, IMAGE) for _ in range(length)] for length in lengths])


def with_images(name, lengths, seed=0):
    """Each prompt has an image of four tokens before its last two."""
    prompts = tiny.unpadded(inputs(name, lengths, seed))
    batch = tiny.pad([[*p[:-2], 47, *[IMAGE] * 4, *p[-2:]] for p in prompts])
    rows, types = len(lengths), (batch["input_ids"] == IMAGE).long()
    pixels = functools.partial(torch.randn, generator=torch.Generator().manual_seed(seed))
    if name.startswith("qwen"):
        grid = torch.tensor([[1, 4, 4]] * rows)
        extra = {"pixel_values": pixels(rows * 16, 12), "image_grid_thw": grid}
        return batch | extra | {"mm_token_type_ids": types}
    if name.startswith("gemma4"):
        side = 2 if name.endswith("unified") else 4  # whose patches come merged
        places = torch.tensor([[[x, y] for y in range(side) for x in range(side)]] * rows)
        extra = {"pixel_values": pixels(rows, side**2, 12), "image_position_ids": places}
        return batch | extra | {"mm_token_type_ids": types}
    extra = {
        "gemma3": {"token_type_ids": types},
        "mistral3": {"image_sizes": torch.tensor([[8, 8]] * rows)},
        "smolvlm": {"pixel_values": pixels(rows, 1, 3, 8, 8)},
    }
    return batch | {"pixel_values": pixels(rows, 3, 8, 8)} | extra.get(name, {})


def table():
    """The compatibility page's list. `python -m tests.families` prints it."""
    groups = {(runner, kind): [] for kind in _KINDS.values() for runner in ("slots", "chain")}
    groups["slots", "text"] += tiny.TITLES.values()
    for family in FAMILIES.values():
        kind = "recurrent or hybrid" if family.is_recurrent else _KINDS[family.auto_class]
        title = family.title + " (with images)" * (
            family.is_recurrent and "vision_config" in family.settings
        )
        groups.setdefault((family.runner, kind), []).append(title)
    rows = [
        f"| {kind} | {runner} | {', '.join(titles)} |"
        for (runner, kind), titles in groups.items()
        if titles
    ]
    return "\n".join(["| kind | runner | families |", "| --- | --- | --- |", *rows])


if __name__ == "__main__":
    print(table())
