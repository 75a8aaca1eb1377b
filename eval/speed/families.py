"""Prefill and decoding in int8 for the core's other kinds of layer, each against its yardstick.

`hybrid` compares a Qwen3.5 shape with a Qwen3 of as many weights, both random.
`adapter` compares a model with and without a LoRA adapter of rank 16.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import peft
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import hf_ahsd
from eval.common import Tally, parser, rotated, spec_bench
from hf_ahsd.support.workload import Workload

#: From a prompt and a limit, to the seconds of prefill and of decoding, and the tokens decoded.
Contender = Callable[[list[int], int], tuple[float, float, int]]

GROUPS, NEW_TOKENS, LONGEST_PROMPT = ("summarization", "rag", "chat", "math_reasoning"), 96, 512
_SHAPE = {"vocab_size": 248_320, "hidden_size": 1024, "num_hidden_layers": 24}
#: Qwen3.5-0.8B's sizes, and Qwen3-0.6B's heads with an MLP that makes up the difference.
_HYBRID = {"intermediate_size": 3584, "num_attention_heads": 8, "num_key_value_heads": 2}
_HYBRID |= {"head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 16}
_DENSE = {"intermediate_size": 4608, "num_attention_heads": 16, "num_key_value_heads": 8}
_DENSE |= {"head_dim": 128}


def ours(model: Any) -> Contender:
    def run(prompt: list[int], limit: int) -> tuple[float, float, int]:
        ids, start = torch.tensor([prompt]), time.perf_counter()
        arguments = {"max_new_tokens": limit, "do_sample": False, "use_cache": False}
        stats = hf_ahsd.generate(
            model,
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            ahsd_config={"lookup": False},
            return_dict_in_generate=True,
            **arguments,
        ).ahsd_stats
        if stats.core_unused:
            raise SystemExit(f"The core forward is not used, because {stats.core_unused}.")
        decoding = time.perf_counter() - start - stats.prefill_seconds
        return stats.prefill_seconds, decoding, stats.new_tokens - 1

    return run


def in_int8(options: argparse.Namespace) -> Any:
    config = hf_ahsd.Int8Config()
    return AutoModelForCausalLM.from_pretrained(
        options.model, dtype=options.dtype, quantization_config=config
    )


def hybrid(_: argparse.Namespace) -> dict[str, Contender]:
    contenders = {}
    for kind, sizes in (("qwen3", _DENSE), ("qwen3_5_text", _HYBRID)):
        torch.manual_seed(0)
        config = AutoConfig.for_model(kind, **_SHAPE, **sizes, tie_word_embeddings=True)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        hf_ahsd.pack_weights(model, precision="int8")
        contenders[f"{kind}, {Workload.of(model).weights / 1e6:.0f}M"] = ours(model)
    return contenders


def adapter(options: argparse.Namespace) -> dict[str, Contender]:
    """The adapter is on every linear layer, and is zero, so that both write the same text."""
    config = peft.LoraConfig(r=16, target_modules="all-linear")
    adapted = peft.get_peft_model(in_int8(options), config).eval()
    return {"base model": ours(in_int8(options)), "with the adapter": ours(adapted)}


def main() -> None:
    arguments = parser(__doc__)
    cases: dict[str, Any] = {each.__name__: each for each in (hybrid, adapter)}
    arguments.add_argument("case", choices=cases)
    options = arguments.parse_args()
    tally = Tally(options)
    groups = spec_bench(options.data, AutoTokenizer.from_pretrained(options.model))
    prompts = [groups[name][at][-LONGEST_PROMPT:] for at in range(2) for name in GROUPS]
    contenders = cases[options.case](options)
    for run in contenders.values():
        run(groups["qa"][-1], 8)
    for turn, prompt in enumerate(prompts):
        for name in rotated(list(contenders), turn):
            prefill, decoding = (
                tally.results[phase].setdefault(name, {"tokens": [], "seconds": []})
                for phase in ("prefill", "decoding")
            )
            if len(prefill["tokens"]) > turn:
                continue
            reading, writing, written = contenders[name](prompt, NEW_TOKENS)
            prefill["tokens"].append(len(prompt))
            prefill["seconds"].append(reading)
            decoding["tokens"].append(written)
            decoding["seconds"].append(writing)
            tally.save()
    tally.report()


if __name__ == "__main__":
    main()
