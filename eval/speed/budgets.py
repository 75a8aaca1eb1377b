"""What each budget buys on chat and writing prompts at batch 1, and what it does to the text.

Speeds leave out the reading of the prompt. The budgets were tuned on Spec-Bench, so the
benchmark runs on chat_prompts.txt, which is model-written.
"""

import time
from typing import Any

import numpy as np

import hf_ahsd
from eval.common import Tally, load, parser, rotated, speed_line
from hf_ahsd.evaluation.results.intervals import paired_interval

SAMPLING = {"do_sample": True, "temperature": 0.8, "top_k": 0}
#: Each with the contender that it is compared with, and its arguments.
CONTENDERS: dict[str, tuple[str, dict[str, Any]]] = {
    "exact": ("exact", {}),
    "0.1": ("exact", {"max_divergence": 0.1}),
    "balanced": ("exact", {"max_divergence": "balanced"}),
    "1": ("exact", {"max_divergence": 1}),
    "sampled, top_p 0.95": ("exact", SAMPLING | {"top_p": 0.95}),
    "sampled, exact": ("sampled, exact", SAMPLING),
    "sampled, balanced": ("sampled, exact", SAMPLING | {"max_divergence": "balanced"}),
}
SEEDS = 4  # for each prompt where both sides sample, since their likelihoods vary widely
COUNTS = ("target_passes", "bypassed", "diverged", "regret")


def repeats(tokens: list[int]) -> int:
    """How many of its 4-grams the text has had before."""
    ngrams = list(zip(tokens, tokens[1:], tokens[2:], tokens[3:], strict=False))
    return len(ngrams) - len(set(ngrams))


def report(results: dict[str, dict[str, list[float]]]) -> None:
    for name, runs in results.items():
        baseline, tokens = results[CONTENDERS[name][0]], sum(runs["tokens"])
        figures = [f"{tokens / sum(runs['target_passes']):.2f} a pass"]
        figures += [f"{key} {sum(runs[key]) / tokens:.4f}" for key in COUNTS[1:]]
        for key in ("logprob", "repeats"):
            columns = [np.array(each[k]) for each in (runs, baseline) for k in (key, "tokens")]
            low, high = paired_interval(lambda a, b, c, d: a / b - c / d, columns)
            figures.append(f"{key} {sum(runs[key]) / tokens:.3f} [{low:+.3f}, {high:+.3f}]")
        print(f"{name:<20}{speed_line(runs, baseline)}, {', '.join(figures)}")


def main() -> None:
    arguments = parser(__doc__, data="a text file with one prompt on each line")
    arguments.add_argument("--max-new-tokens", type=int, default=160)
    arguments.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    options = arguments.parse_args()
    model, draft, tokenizer = load(options)
    hf_ahsd.pack_weights(model, precision="int8")
    lines = options.data.read_text(encoding="utf-8").splitlines()
    chats = [[{"role": "user", "content": line}] for line in lines]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]

    def answer(prompt: list[int], **settings: Any) -> dict[str, float]:
        settings |= {"assistant_model": draft, "logprobs": True, "progress": False}
        start = time.perf_counter()
        [result] = hf_ahsd.generate_batch(model, [prompt], **settings)
        return {
            "tokens": len(result.tokens),
            "seconds": time.perf_counter() - start - result.stats.prefill_seconds,
            "logprob": sum(result.logprobs or ()),
            "repeats": repeats(result.tokens),
            **{key: getattr(result.stats, key) for key in COUNTS},
        }

    answer(prompts[0][-8:], max_new_tokens=16)
    tally = Tally(options)
    results = tally.results["chat"]
    for turn, prompt in enumerate(prompts * SEEDS):
        for name in rotated(options.only, turn):
            if turn >= len(prompts) and CONTENDERS[name][0] == "exact":
                continue
            if len(results.setdefault(name, {"tokens": []})["tokens"]) <= turn:
                settings = CONTENDERS[name][1] | {"max_new_tokens": options.max_new_tokens}
                for key, value in answer(prompt, seed=turn, **settings).items():
                    results[name].setdefault(key, []).append(round(value, 3))
                tally.save()
    report(results)


if __name__ == "__main__":
    main()
