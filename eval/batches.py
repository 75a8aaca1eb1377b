"""AHSD in exact mode against plain `generate`: on single batches, and on a whole data set."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

from common import Tally, load, parser, spec_bench
from transformers import ContinuousBatchingConfig, GenerationConfig

import hf_ahsd
from hf_ahsd.bulk.collator import left_pad
from hf_ahsd.evaluation.contenders import build_twin
from hf_ahsd.models.widening import can_widen

Prompts = list[list[int]]
SHORT_GROUPS = ("chat", "translation", "qa", "math_reasoning")
BATCH_SIZE = 8
PER_GROUP = 8


class Contenders:
    """Each method returns how many tokens it wrote, padding aside."""

    def __init__(self, model: Any, draft: Any, tokenizer: Any, max_new_tokens: int) -> None:
        self.model, self.tokenizer = model, tokenizer
        self.greedy = {"max_new_tokens": max_new_tokens, "do_sample": False}
        self.exact = {"assistant_model": draft, "max_divergence": 0}

    def plain(self, prompts: Prompts) -> int:
        return self._one_batch(self.model.generate, prompts)

    def widened(self, prompts: Prompts) -> int:
        return self._one_batch(build_twin(self.model, "widened").generate, prompts)

    def ahsd(self, prompts: Prompts) -> int:
        return self._one_batch(
            functools.partial(hf_ahsd.generate, self.model, **self.exact), prompts
        )

    def bulk(self, prompts: Prompts, **options: Any) -> int:
        arguments = self.exact | self.greedy | options
        results = hf_ahsd.generate_batch(
            self.model, prompts, batch_size=BATCH_SIZE, progress=False, **arguments
        )
        return sum(len(result.tokens) for result in results)

    def continuous(self, prompts: Prompts) -> int:
        # On a CPU the default sizes its cache from all free memory, and that set-up dominates.
        sizes = ContinuousBatchingConfig(
            num_blocks=64, max_batch_tokens=256, max_requests_per_batch=BATCH_SIZE
        )
        config = GenerationConfig(**self.greedy, eos_token_id=self.tokenizer.eos_token_id)
        outputs = self.model.generate_batch(
            prompts, config, continuous_batching_config=sizes, progress_bar=False
        )
        return sum(len(output.generated_tokens) for output in outputs.values())

    def _one_batch(self, generate: Callable[..., Any], prompts: Prompts) -> int:
        end = self.tokenizer.eos_token_id
        ids, mask = (part.to(self.model.device) for part in left_pad(prompts, end))
        rows = generate(input_ids=ids, attention_mask=mask, **self.greedy)[
            :, ids.shape[1] :
        ].tolist()
        return sum(row.index(end) + 1 if end in row else len(row) for row in rows)


def single_batches(run: Contenders, groups: dict[str, Prompts], tally: Tally) -> None:
    mixed = zip(*(groups[name] for name in SHORT_GROUPS), strict=False)
    prompts = itertools.chain.from_iterable(mixed)
    contenders = [("plain", run.plain), ("AHSD", run.ahsd)]
    if can_widen(run.model):
        contenders.append(("plain widened", run.widened))
    for rows in (8, 16, 32):
        batch = list(itertools.islice(prompts, rows))
        for name, contender in contenders:
            tally.time(f"{rows} rows", name, functools.partial(contender, batch))


def data_set(run: Contenders, groups: dict[str, Prompts], tally: Tally) -> None:
    prompts = [prompt for group in groups.values() for prompt in group[:PER_GROUP]]
    by_length = sorted(prompts, key=len)
    case = f"{len(prompts)} prompts"
    for start in range(0, len(prompts), BATCH_SIZE):
        for name, order in (("plain, file order", prompts), ("plain, sorted by length", by_length)):
            tally.time(case, name, functools.partial(run.plain, order[start : start + BATCH_SIZE]))
        if can_widen(run.model):
            batch = by_length[start : start + BATCH_SIZE]
            tally.time(case, "plain widened, sorted", functools.partial(run.widened, batch))
        if start == BATCH_SIZE:  # it cannot be split, so it goes between the plain batches
            tally.time(case, "hf_ahsd.generate_batch", functools.partial(run.bulk, prompts))
    tally.time(case, "transformers generate_batch", functools.partial(run.continuous, prompts))


def ablation(run: Contenders, groups: dict[str, Prompts], tally: Tally) -> None:
    # In file order the prompts are nearly sorted already, so here the groups alternate.
    prompts = [group[at] for at in range(PER_GROUP) for group in groups.values()]
    variants: dict[str, dict[str, Any]] = {
        "hf_ahsd.generate_batch": {},
        "without length buckets": {"sort_by_length": False},
        "without block buckets": {"ahsd_config": hf_ahsd.AHSDConfig(block_buckets=False)},
    }
    for name, options in variants.items():
        tally.time(f"{len(prompts)} prompts", name, functools.partial(run.bulk, prompts, **options))


def main() -> None:
    benchmarks = {"single": single_batches, "bulk": data_set, "ablation": ablation}
    arguments = parser(__doc__)
    arguments.add_argument("benchmark", choices=benchmarks)
    arguments.add_argument("--max-new-tokens", type=int, default=128)
    options = arguments.parse_args()
    model, draft, tokenizer = load(options)
    groups = spec_bench(options.data, tokenizer)

    warm_up = Contenders(model, draft, tokenizer, max_new_tokens=6)
    for contender in (warm_up.plain, warm_up.ahsd):
        contender(groups["qa"][-2:])
    tally = Tally(options)
    benchmarks[options.benchmark](
        Contenders(model, draft, tokenizer, options.max_new_tokens), groups, tally
    )
    tally.report()


if __name__ == "__main__":
    main()
