"""The published drafts that `auto` knows."""

from typing import NamedTuple


class Family(NamedTuple):
    """The targets that share a tokenizer, under whatever name they were saved."""

    #: The start of their `model_type`.
    model_type: str
    vocabulary_sizes: tuple[int, ...]


class Known(NamedTuple):
    name: str
    #: A sibling's family, or the name of the one model that an EAGLE-3 head was trained for.
    serves: Family | str
    million_weights: int
    layers: int
    #: Whether we have run it. The sizes in the other rows are unchecked estimates.
    was_run: bool = False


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
    Known("AngelSlim/Qwen3-1.7B_eagle3", "Qwen3-1.7B", 140, 1),
    Known("AngelSlim/Qwen3-4B_eagle3", "Qwen3-4B", 220, 1),
    Known("AngelSlim/Qwen3-8B_eagle3", "Qwen3-8B", 400, 1),
    Known("AngelSlim/Qwen3-14B_eagle3", "Qwen3-14B", 610, 1),
    Known("AngelSlim/Qwen3-32B_eagle3", "Qwen3-32B", 780, 1),
    Known("yuhuili/EAGLE3-LLaMA3.1-Instruct-8B", "Llama-3.1-8B-Instruct", 425, 1),
)
