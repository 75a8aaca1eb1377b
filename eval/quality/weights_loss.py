"""What quantized weights lose against the fp32 model.

The int8 target writes the texts. Then every contender reads them, and the fp32 model judges its
prediction at each position. Int8 reads on each instruction set that this CPU has, unless there
are other weights to compare it with.
"""

import argparse
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_ahsd
from eval.common import Tally, parser, spec_bench
from hf_ahsd.executor.forward.selection import best_forward
from hf_ahsd.executor.runners.base import ForwardRequest
from hf_ahsd.executor.runners.slots import SlotRunner
from hf_ahsd.executor.tree import DraftTree
from hf_ahsd.kernels.library import core_name, runnable_builds
from hf_ahsd.kernels.targets import REFERENCE

GROUPS = ("chat", "math_reasoning", "qa", "translation")
FEWEST_TOKENS, MOST_PER_ANSWER, PROMPTS_AT_ONCE = 2000, 256, 18

#: From a prompt and a text, to the logits before each token of that text.
Reader = Callable[[list[int], list[int]], Tensor]


def on_core(model: Any, build: str, prompt: list[int], text: list[int]) -> Tensor:
    fastest, os.environ["HF_AHSD_ISA"] = core_name(), build
    tree = DraftTree()
    request = ForwardRequest(0, prompt, tree, tree.add_chain(text[:-1]))
    [logits] = SlotRunner(best_forward(model), slots=1).forward([request])
    os.environ["HF_AHSD_ISA"] = fastest
    return logits


def in_floats(model: Any, prompt: list[int], text: list[int]) -> Tensor:
    return model(torch.tensor([prompt + text[:-1]]), logits_to_keep=len(text)).logits[0]


def readers(options: argparse.Namespace, int8: Any) -> dict[str, Reader]:
    builds = [name for name in runnable_builds() if name != REFERENCE]
    if options.int4 or options.gguf:
        builds = builds[:1]
    models = {(f"int8 on {name}", name): int8 for name in builds}
    if options.int4:
        models["int4", builds[0]] = AutoModelForCausalLM.from_pretrained(options.int4)
    if options.gguf:
        models[options.gguf.stem, builds[0]] = hf_ahsd.load(options.gguf)[0]
    return {name: functools.partial(on_core, each, build) for (name, build), each in models.items()}


def losses(truth: Tensor, logits: Tensor) -> dict[str, float]:
    regrets = truth.amax(-1) - truth.gather(1, logits.argmax(-1, keepdim=True))[:, 0]
    return {
        "tokens": len(truth),
        "diverged": int(regrets.count_nonzero()),
        "regret": float(regrets.sum()),
        "KL": float((truth.exp() * (truth - logits.log_softmax(-1))).sum()),
    }


@torch.no_grad()
def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--int4", type=Path, help="the model's int4 folder")
    arguments.add_argument("--gguf", type=Path, help="the model as a file of llama.cpp")
    options = arguments.parse_args()
    groups = spec_bench(options.data, AutoTokenizer.from_pretrained(options.model))
    prompts = [each for turn in zip(*map(groups.get, GROUPS), strict=False) for each in turn]
    load = functools.partial(AutoModelForCausalLM.from_pretrained, options.model)
    int8 = load(dtype=options.dtype, quantization_config=hf_ahsd.Int8Config())
    judge, contenders, tally = load(dtype="float32"), readers(options, int8), Tally(options)

    def total(name: str, key: str) -> float:
        return sum(case[name][key] for case in tally.results.values())

    def has_enough() -> bool:
        return total(next(iter(contenders)), "tokens") >= FEWEST_TOKENS

    while not has_enough() and (batch := prompts[len(tally.results) :][:PROMPTS_AT_ONCE]):
        answers = hf_ahsd.generate_batch(
            int8, batch, max_new_tokens=MOST_PER_ANSWER, do_sample=False
        )
        for prompt, answer in zip(batch, answers, strict=True):
            truth = in_floats(judge, prompt, answer.tokens).log_softmax(-1)
            case = {n: losses(truth, read(prompt, answer.tokens)) for n, read in contenders.items()}
            tally.results[f"prompt {len(tally.results) + 1}"] = case
            tally.save()
            if has_enough():
                break
    for name in contenders:
        tokens = total(name, "tokens")
        means = (f"{key} {total(name, key) / tokens:.4f}" for key in ("diverged", "regret", "KL"))
        print(f"{name}: {tokens} tokens, {', '.join(means)}")


if __name__ == "__main__":
    main()
