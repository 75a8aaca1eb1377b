"""Task scores of a quantized target, paired with plain greedy on the original and with exact mode.

Plain's scores have a file of their own, so that they are taken once. Both files resume.
"""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from scipy.stats import ttest_rel
from transformers import AutoModelForCausalLM, DynamicCache

import hf_ahsd
from eval.common import Tally, load, parser
from hf_ahsd.config import BALANCED, Divergence
from hf_ahsd.evaluation.contenders import build_variant
from hf_ahsd.evaluation.metrics import TaskScorer
from hf_ahsd.evaluation.suites import SUITES, read_suite
from hf_ahsd.evaluation.summary import compare_task
from hf_ahsd.executor.profile import Profile
from hf_ahsd.io.data.reader import Source
from hf_ahsd.kernels.timings.curves import Costs, PassCost
from hf_ahsd.kernels.timings.float_products import takes_our_products
from hf_ahsd.support.tokens import as_token_set, left_pad, up_to_end


class Task(NamedTuple):
    examples: int
    #: How many are saved together. They are one batch for plain, whose cache has to fit.
    piece: int
    max_new_tokens: int
    score: str
    #: How many of them plain and int4 answer, which takes longer.
    plain_examples: int


TASKS = {
    "gsm8k": Task(300, 40, 256, "accuracy", 200),
    "translation": Task(40, 40, 96, "chrf", 40),
    "summarization": Task(40, 10, 96, "rougeL", 40),
}
# A batch drafts less, and then spends less of its budget. So blocks are sized by fixed costs, which
# give each of 8 rows the blocks that the default pair in int8 has alone on two cores.
COSTS = Costs(PassCost((1, 48, 64, 128), (72, 73, 82, 145)), PassCost((1, 32, 64), (9, 9.5, 11)))
EXACT_ROWS, TOKENS_PER_STAGE = 20, 16
COUNTS = ("target_passes", "bypassed", "diverged", "regret")

#: For each prompt, the new tokens and the counts to keep.
Answers = list[tuple[list[int], dict[str, float]]]
#: A list for each kind of figure, with an entry for each example.
Columns = dict[str, list[float]]


@functools.cache
def quickened(model: Any) -> Any:
    """The same bf16 weights and fp32 sums, on faster kernels."""
    return (
        build_variant(build_variant(model, "packed"), "widened")
        if takes_our_products(model)
        else model
    )


def plain(model: Any, end: int, prompts: list[list[int]], limit: int) -> Answers:
    """Stock `generate` as one batch. It is not timed, so finished rows leave between stages."""
    ids, mask = (part.to(model.device) for part in left_pad(prompts, end))
    rows, cache = torch.arange(len(prompts), device=model.device), DynamicCache()
    answers: list[list[int]] = [[] for _ in prompts]
    for written in range(0, limit, TOKENS_PER_STAGE):
        stage = {"max_new_tokens": min(TOKENS_PER_STAGE, limit - written), "do_sample": False}
        ids = quickened(model).generate(ids, attention_mask=mask, cache=cache, **stage)
        new = ids[:, mask.shape[1] :]
        for row, tokens in zip(rows.tolist(), new.tolist(), strict=True):
            answers[row] += up_to_end(tokens, as_token_set(end))
        if not len(going := (new != end).all(1).nonzero()[:, 0]):
            break
        mask = torch.cat([mask, torch.ones_like(new)], 1)
        rows, ids, mask = rows[going], ids[going], mask[going]
        cache.batch_select_indices(going)
    return [(tokens, {}) for tokens in answers]


def ahsd(
    model: Any, draft: Any, budget: Divergence, prompts: list[list[int]], limit: int
) -> Answers:
    arguments: dict[str, Any] = {"max_new_tokens": limit}
    if budget:
        arguments |= {"assistant_model": draft, "profile": Profile(COSTS, budget, acceptance=0.75)}
    else:  # exact mode writes the same however it guesses, so it takes the quickest way
        arguments["batch_size"] = EXACT_ROWS
    results = hf_ahsd.generate_batch(model, prompts, progress=False, do_sample=False, **arguments)
    return [(each.tokens, {key: getattr(each.stats, key) for key in COUNTS}) for each in results]


def report(task: str, name: str, columns: Columns, baselines: dict[str, Columns]) -> None:
    tokens, ours = (
        sum(columns["tokens"]),
        dict(zip(columns["example"], columns["score"], strict=True)),
    )
    print(f"{task} at {name}:", ", ".join(f"{k} {sum(columns[k]) / tokens:.4f}" for k in COUNTS))
    for other, baseline in baselines.items():
        pairs = [
            (ours[at], score)
            for at, score in zip(baseline["example"], baseline["score"], strict=True)
        ]
        entries = [
            {"index": at, "outputs": {name: {"scores": {task: a}}, "plain": {"scores": {task: b}}}}
            for at, (a, b) in enumerate(pairs)
        ]
        figure = compare_task(task, name, entries)
        low, high = figure["interval"]
        drop = ttest_rel(*zip(*pairs, strict=True), alternative="less").pvalue
        print(
            f"  {figure['value']:.3f} [{low:+.3f}, {high:+.3f}] against {figure['plain']:.3f} for",
            f"{other}, on {len(pairs)} examples. A one-sided paired t-test gives p = {drop:.2f}.",
        )


def main() -> None:
    arguments = parser(__doc__, data="GSM8K's test.jsonl, or Spec-Bench's question.jsonl")
    arguments.add_argument("task", choices=TASKS)
    arguments.add_argument(
        "--baseline", required=True, type=Path, help="the file of plain's scores"
    )
    arguments.add_argument("--int4", type=Path, help="an int4 folder, to score in place of int8")
    options = arguments.parse_args()
    task = vars(options).pop("task")
    count, piece, limit, score, plain_count = TASKS[task]
    model, draft, tokenizer = load(options)
    examples = read_suite(task, Source(str(options.data), limit=count))
    chats = [[{"role": "user", "content": example.prompt}] for example in examples]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    order = sorted(range(count), key=lambda at: len(prompts[at]))
    scorer = TaskScorer(SUITES[task].metrics, ())

    def complete(tally: Tally, name: str, answer: Callable[..., Answers], count: int) -> Columns:
        columns = tally.results[task].setdefault(name, {"example": []})
        while todo := [at for at in order if at < count and at not in columns["example"]][:piece]:
            answers = answer([prompts[at] for at in todo], limit)
            for at, (tokens, counts) in zip(todo, answers, strict=True):
                text = tokenizer.decode(tokens, skip_special_tokens=True)
                value = scorer(text, examples[at].references)[score]
                for key, each in dict(counts, example=at, score=value, tokens=len(tokens)).items():
                    columns.setdefault(key, []).append(round(each, 4))
            tally.save()
            print(f"{task}, {name}: {len(columns['example'])} of {count}", flush=True)
        return columns

    kept = Tally(argparse.Namespace(**vars(options) | {"output": options.baseline}), timed=False)
    answer = functools.partial(plain, model, tokenizer.eos_token_id)
    baselines = {"plain": complete(kept, "plain", answer, plain_count)}
    quickened.cache_clear()
    budgets: tuple[Divergence, ...] = (0, BALANCED, 1)
    if options.int4:
        model, budgets, count = (
            AutoModelForCausalLM.from_pretrained(options.int4),
            (0,),
            plain_count,
        )
    else:
        hf_ahsd.pack_weights(model, precision="int8")
    tally = Tally(options, timed=False)
    for budget in budgets:
        columns = complete(tally, str(budget), functools.partial(ahsd, model, draft, budget), count)
        report(task, str(budget), columns, baselines)
        baselines.setdefault("exact mode", columns)


if __name__ == "__main__":
    main()
