"""The published drafts that `auto` knows."""

from typing import NamedTuple


class Family(NamedTuple):
    """The targets that share a tokenizer, under whatever name they were saved."""

    #: The start of their `model_type`.
    model_type: str
    vocabulary_sizes: tuple[int, ...]


class Kind(NamedTuple):
    description: str
    #: How often such a draft's first choice is usually the target's.
    acceptance: float


SIBLING = Kind("a small model of the same family", 0.75)
EAGLE3 = Kind("an EAGLE-3 head for this model", 0.65)
DFLASH = Kind("a DFlash head for this model", 0.72)
DSPARK = Kind("a DSpark head for this model", 0.77)
ASSISTANT = Kind("the assistant for this model", 0.75)


class Known(NamedTuple):
    name: str
    #: A sibling's family, or the name of the one model that a head was trained for.
    serves: Family | str
    #: A block head's leave out its embedding and its output layer.
    million_weights: int
    layers: int
    #: Whether we have run it. The sizes in the other rows are unchecked estimates.
    was_run: bool = False
    kind: Kind = SIBLING
    #: The tokens in one pass of a block head.
    block_size: int = 0


def _head(kind: Kind, name: str, serves: str, million_weights: int, block_size: int = 0) -> Known:
    layers = 5 if block_size else 4 if kind is ASSISTANT else 1
    return Known(name, serves, million_weights, layers, False, kind, block_size)


#: It also drafts for models of any other family, through its own tokenizer.
GENERAL = Known("HuggingFaceTB/SmolLM2-135M-Instruct", Family("llama", (49152,)), 135, 30, True)

KNOWN = (
    GENERAL,
    Known("distilbert/distilgpt2", Family("gpt2", (50257,)), 82, 6, True),
    Known("google/flan-t5-small", Family("t5", (32128,)), 77, 8, True),
    Known("openai/whisper-tiny", Family("whisper", (51865,)), 38, 4, True),
    Known("openai/whisper-tiny.en", Family("whisper", (51864,)), 38, 4),
    Known("EleutherAI/pythia-70m", Family("gpt_neox", (50304, 50432, 50688)), 70, 6, True),
    Known("meta-llama/Llama-3.2-1B-Instruct", Family("llama", (128256,)), 1236, 16),
    Known("Qwen/Qwen2.5-0.5B-Instruct", Family("qwen2", (151936, 152064)), 494, 24),
    Known("Qwen/Qwen3-0.6B", Family("qwen3", (151936,)), 596, 28),
    Known("google/gemma-3-270m-it", Family("gemma3", (262144, 262208)), 268, 18),
    _head(EAGLE3, "AngelSlim/Qwen3-1.7B_eagle3", "Qwen3-1.7B", 140),
    _head(EAGLE3, "AngelSlim/Qwen3-4B_eagle3", "Qwen3-4B", 220),
    _head(EAGLE3, "AngelSlim/Qwen3-8B_eagle3", "Qwen3-8B", 400),
    _head(EAGLE3, "AngelSlim/Qwen3-14B_eagle3", "Qwen3-14B", 610),
    _head(EAGLE3, "AngelSlim/Qwen3-32B_eagle3", "Qwen3-32B", 780),
    _head(EAGLE3, "yuhuili/EAGLE3-LLaMA3.1-Instruct-8B", "Llama-3.1-8B-Instruct", 425),
    _head(DSPARK, "deepseek-ai/dspark_qwen3_4b_block7", "Qwen3-4B", 620, 7),
    _head(DSPARK, "deepseek-ai/dspark_qwen3_8b_block7", "Qwen3-8B", 1130, 7),
    _head(DSPARK, "deepseek-ai/dspark_qwen3_14b_block7", "Qwen3-14B", 1860, 7),
    _head(DSPARK, "deepseek-ai/dspark_gemma4_12b_block7", "gemma-4-12B-it", 1400, 7),
    _head(DSPARK, "LiquidAI/LFM2.5-1.2B-Instruct-DSpark", "LFM2.5-1.2B-Instruct", 296, 9),
    _head(DSPARK, "LiquidAI/LFM2.5-2.6B-DSpark", "LFM2.5-2.6B", 328, 9),
    _head(DSPARK, "LiquidAI/LFM2.5-8B-A1B-DSpark", "LFM2.5-8B-A1B", 328, 9),
    _head(DSPARK, "RedHatAI/Qwen3.6-35B-A3B-speculator.dspark", "Qwen3.6-35B-A3B", 500, 8),
    _head(DFLASH, "z-lab/Qwen3-4B-DFlash-b16", "Qwen3-4B", 540, 16),
    _head(DFLASH, "z-lab/Qwen3-8B-DFlash-b16", "Qwen3-8B", 1050, 16),
    _head(DFLASH, "z-lab/Qwen3.5-4B-DFlash", "Qwen3.5-4B", 540, 16),
    _head(DFLASH, "z-lab/Qwen3.5-9B-DFlash", "Qwen3.5-9B", 1050, 16),
    _head(DFLASH, "z-lab/Qwen3.5-27B-DFlash", "Qwen3.5-27B", 1730, 16),
    _head(DFLASH, "z-lab/Qwen3.5-35B-A3B-DFlash", "Qwen3.5-35B-A3B", 470, 16),
    _head(DFLASH, "z-lab/Qwen3.5-122B-A10B-DFlash", "Qwen3.5-122B-A10B", 700, 16),
    _head(DFLASH, "z-lab/Qwen3.6-27B-DFlash", "Qwen3.6-27B", 1730, 16),
    _head(DFLASH, "z-lab/Qwen3.6-35B-A3B-DFlash", "Qwen3.6-35B-A3B", 470, 16),
    _head(DFLASH, "z-lab/Qwen3-Coder-Next-DFlash", "Qwen3-Coder-Next", 470, 16),
    _head(DFLASH, "z-lab/Qwen3-Coder-30B-A3B-DFlash", "Qwen3-Coder-30B-A3B-Instruct", 470, 16),
    _head(DFLASH, "z-lab/gpt-oss-20b-DFlash", "gpt-oss-20b", 800, 8),
    _head(DFLASH, "z-lab/gpt-oss-120b-DFlash", "gpt-oss-120b", 800, 10),
    _head(DFLASH, "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat", "Llama-3.1-8B-Instruct", 1050, 10),
    _head(DFLASH, "z-lab/Qwen3.8-27B-DFlash2", "Qwen3.8-27B", 1900, 8),
    _head(DFLASH, "z-lab/Muse-Glimmer-30B-DFlash2", "Muse-Glimmer-30B", 2700, 16),
    _head(DFLASH, "RedHatAI/Qwen3-30B-A3B-speculator.dflash", "Qwen3-30B-A3B", 500, 8),
    _head(
        DFLASH,
        "RedHatAI/Qwen3-30B-A3B-Instruct-2507-speculator.dflash",
        "Qwen3-30B-A3B-Instruct-2507",
        500,
        8,
    ),
    _head(DFLASH, "RedHatAI/gemma-4-31B-it-speculator.dflash", "gemma-4-31B-it", 2500, 8),
    _head(ASSISTANT, "google/gemma-4-E2B-it-assistant", "gemma-4-E2B-it", 79),
    _head(ASSISTANT, "google/gemma-4-E4B-it-assistant", "gemma-4-E4B-it", 79),
    _head(ASSISTANT, "google/gemma-4-12B-it-assistant", "gemma-4-12B-it", 420),
    _head(ASSISTANT, "google/gemma-4-26B-A4B-it-assistant", "gemma-4-26B-A4B-it", 420),
    _head(ASSISTANT, "google/gemma-4-31B-it-assistant", "gemma-4-31B-it", 470),
)
