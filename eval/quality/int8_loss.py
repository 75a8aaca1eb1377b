"""What int8 weights lose against the fp32 model, on each instruction set that this CPU has.

The int8 target writes the texts. Then every build reads them, and the fp32 model judges the token
that it would have chosen at each position.
"""

import functools
import os
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_ahsd
from eval.common import Tally, parser, spec_bench
from hf_ahsd.forward.choice import best_forward
from hf_ahsd.kernels.library import runnable_builds
from hf_ahsd.kernels.targets import REFERENCE
from hf_ahsd.runner.base import ForwardRequest
from hf_ahsd.runner.slots import SlotRunner
from hf_ahsd.runner.tree import DraftTree

GROUPS = ("chat", "math_reasoning", "qa", "translation")
FEWEST_TOKENS, MOST_PER_ANSWER = 2000, 256


def choices(model: Any, prompt: list[int], text: list[int]) -> torch.Tensor:
    tree = DraftTree()
    request = ForwardRequest(0, prompt, tree, tree.add_chain(text[:-1]))
    return SlotRunner(best_forward(model), slots=1).forward([request])[0].argmax(-1, keepdim=True)


@torch.no_grad()
def main() -> None:
    options = parser(__doc__).parse_args()
    groups = spec_bench(options.data, AutoTokenizer.from_pretrained(options.model))
    prompts = [each for turn in zip(*map(groups.get, GROUPS), strict=False) for each in turn]
    load = functools.partial(AutoModelForCausalLM.from_pretrained, options.model)
    model = load(dtype=options.dtype, quantization_config=hf_ahsd.Int8Config())
    judge = load(dtype="float32")
    builds, tally = [name for name in runnable_builds() if name != REFERENCE], Tally(options)

    def total(build: str, key: str) -> float:
        return sum(case[build][key] for case in tally.results.values())

    for prompt in prompts[len(tally.results) :]:
        if total(builds[0], "tokens") >= FEWEST_TOKENS:
            break
        os.environ["HF_AHSD_ISA"] = builds[0]
        arguments = {"max_divergence": 0, "max_new_tokens": MOST_PER_ANSWER, "progress": False}
        [answer] = hf_ahsd.generate_batch(model, [prompt], **arguments)
        text, case = answer.tokens, {}
        logits = judge(torch.tensor([prompt + text[:-1]]), logits_to_keep=len(text)).logits[0]
        for build in builds:
            os.environ["HF_AHSD_ISA"] = build
            # A pass gives the same bits however it is cut, so the writer need not read again.
            chosen = (
                torch.tensor(text)[:, None] if build == builds[0] else choices(model, prompt, text)
            )
            regrets = logits.amax(-1) - logits.gather(1, chosen)[:, 0]
            counts = {"diverged": int(regrets.count_nonzero()), "regret": float(regrets.sum())}
            case[build] = {"tokens": len(text), **counts}
        tally.results[f"prompt {len(tally.results) + 1}"] = case
        tally.save()
    for build in builds:
        tokens, diverged, regret = (total(build, key) for key in ("tokens", "diverged", "regret"))
        print(f"{build}: {tokens} tokens, {diverged / tokens:.2%}, regret {regret / tokens:.4f}")


if __name__ == "__main__":
    main()
