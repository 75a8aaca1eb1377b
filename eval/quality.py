"""Task scores of the int8 target at several budgets, paired with plain greedy on the untouched one.

Plain's scores have a file of their own, so that they are taken once. Both files resume.
"""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from common import Tally, load, parser

import hf_ahsd
from hf_ahsd.bulk.collator import left_pad
from hf_ahsd.data.reader import Source
from hf_ahsd.evaluation.metrics import TaskScorer
from hf_ahsd.evaluation.suites import SUITES, read_suite
from hf_ahsd.evaluation.summary import compare_task
from hf_ahsd.tokens import as_token_set, up_to_end

#: The examples, the most new tokens, the score, and the budgets.
TASKS = {
    "gsm8k": (200, 256, "accuracy", (0, 0.02, 0.1)),
    "translation": (40, 96, "chrf", (0, 0.02)),
    "summarization": (40, 96, "rougeL", (0, 0.02)),
}
SAVED_TOGETHER = 40
PLAIN_BATCH_CELLS = 20_000  # of the cache, which is 4 GB for the 1.7B model
COUNTS = ("target_passes", "bypassed", "diverged", "regret")

#: For each prompt, the new tokens and the counts to keep.
Answers = list[tuple[list[int], dict[str, float]]]
#: A list for each kind of figure, with an entry for each example.
Columns = dict[str, list[float]]


def plain(model: Any, end: int, prompts: list[list[int]], limit: int) -> Answers:
    """It is not timed, so it takes batches as large as fit."""
    size, rows = PLAIN_BATCH_CELLS // (max(map(len, prompts)) + limit), []
    for start in range(0, len(prompts), size):
        ids, mask = (part.to(model.device) for part in left_pad(prompts[start : start + size], end))
        cache = {"cache_implementation": "static", "disable_compile": True}
        output = model.generate(
            ids, attention_mask=mask, max_new_tokens=limit, do_sample=False, **cache
        )
        rows += output[:, ids.shape[1] :].tolist()
    return [(up_to_end(row, as_token_set(end)), {}) for row in rows]


def ahsd(model: Any, draft: Any, budget: float, prompts: list[list[int]], limit: int) -> Answers:
    arguments = {"assistant_model": draft, "max_divergence": budget, "max_new_tokens": limit}
    results = hf_ahsd.generate_batch(model, prompts, progress=False, do_sample=False, **arguments)
    return [(each.tokens, {key: getattr(each.stats, key) for key in COUNTS}) for each in results]


def report(task: str, baseline: Columns, contenders: dict[str, Columns]) -> None:
    for name, columns in contenders.items():
        pairs = enumerate(zip(columns["score"], baseline["score"], strict=True))
        entries = [
            {"index": at, "outputs": {name: {"scores": {task: a}}, "plain": {"scores": {task: b}}}}
            for at, (a, b) in pairs
        ]
        figure, tokens = compare_task(task, name, entries), sum(columns["tokens"])
        low, high = figure["interval"]
        print(
            f"{task} at {name}: {figure['value']:.3f} [{low:+.3f}, {high:+.3f}],",
            f"plain {figure['plain']:.3f}, {tokens / sum(columns['target_passes']):.2f} a pass,",
            ", ".join(f"{key} {sum(columns[key]) / tokens:.4f}" for key in COUNTS[1:]),
        )


def main() -> None:
    arguments = parser(__doc__, data="GSM8K's test.jsonl, or Spec-Bench's question.jsonl")
    arguments.add_argument("task", choices=TASKS)
    arguments.add_argument(
        "--baseline", required=True, type=Path, help="the file of plain's scores"
    )
    options = arguments.parse_args()
    task = vars(options).pop("task")
    count, limit, score, budgets = TASKS[task]
    model, draft, tokenizer = load(options)
    examples = read_suite(task, Source(str(options.data), limit=count))
    chats = [[{"role": "user", "content": example.prompt}] for example in examples]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    order = sorted(range(count), key=lambda at: len(prompts[at]))
    scorer = TaskScorer(SUITES[task].metrics, ())

    def complete(tally: Tally, name: str, answer: Callable[..., Answers]) -> Columns:
        columns = tally.results[task].setdefault(name, {"example": []})
        while todo := order[len(columns["example"]) :][:SAVED_TOGETHER]:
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
    baseline = complete(kept, "plain", functools.partial(plain, model, tokenizer.eos_token_id))
    hf_ahsd.pack_weights(model, precision="int8")
    tally = Tally(options)
    for budget in budgets:
        complete(tally, f"{budget:g}", functools.partial(ahsd, model, draft, budget))
    report(task, baseline, tally.results[task])


if __name__ == "__main__":
    main()
