"""What running a GGUF file on the core loses against that same file in fp32."""

from pathlib import Path

import torch

import hf_ahsd
from eval.common import Tally, parser, spec_bench
from eval.quality.weights_loss import GROUPS, in_floats, losses, on_core
from hf_ahsd.kernels.library import core_name

PER_GROUP, MOST_PER_ANSWER = 2, 128


@torch.no_grad()
def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--gguf", required=True, type=Path, help="the file")
    tally = Tally(options := arguments.parse_args())
    model, tokenizer = hf_ahsd.load(options.gguf)
    groups = spec_bench(options.data, tokenizer)
    prompts = [each for name in GROUPS for each in groups[name][:PER_GROUP]]
    answers = hf_ahsd.generate_batch(model, prompts, max_new_tokens=MOST_PER_ANSWER)
    floats, _ = hf_ahsd.load(options.gguf, dtype="float32")
    cases = []
    for prompt, answer in zip(prompts, answers, strict=True):
        truth = in_floats(floats, prompt, answer.tokens).log_softmax(-1)
        cases.append(losses(truth, on_core(model, core_name(), prompt, answer.tokens)))
    tokens = sum(case["tokens"] for case in cases)
    means = {
        key: round(sum(x[key] for x in cases) / tokens, 5) for key in ("diverged", "regret", "KL")
    }
    tally.results["for each token"] = {"tokens": tokens, **means}
    tally.save()
    tally.report()


if __name__ == "__main__":
    main()
