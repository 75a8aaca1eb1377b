"""AHSD in exact mode against plain `generate`: on batches of 8, and on a whole data set."""

import argparse
import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import hf_ahsd
from eval.common import Tally, load, parser, rotated, spec_bench
from eval.runtimes.contenders import Release
from hf_ahsd.evaluation.contenders import build_variant
from hf_ahsd.support.tokens import as_token_set, left_pad, up_to_end

Prompts = list[list[int]]
SHORT_GROUPS = ("chat", "translation", "qa", "math_reasoning")
BATCH_SIZE = 8
PER_GROUP = 3
GREEDY = {"max_new_tokens": 64, "do_sample": False}


def one_batch(generate: Callable[..., Any], model: Any, prompts: Prompts, **arguments: Any) -> int:
    """Returns how many tokens it wrote, padding aside."""
    end = model.generation_config.eos_token_id
    ids, mask = (part.to(model.device) for part in left_pad(prompts, end))
    output = generate(model, input_ids=ids, attention_mask=mask, **GREEDY | arguments)
    return sum(len(up_to_end(row, as_token_set(end))) for row in output[:, ids.shape[1] :].tolist())


def single(
    model: Any,
    exact: dict[str, Any],
    groups: dict[str, Prompts],
    tally: Tally,
    options: argparse.Namespace,
) -> None:
    ways = {"plain": type(model).generate, "exact": functools.partial(hf_ahsd.generate, **exact)}
    targets = {"": model}
    if model.device.type == "cpu":
        targets[":int8"] = build_variant(model, "int8")
    contenders = {
        way + variant: functools.partial(one_batch, generate, target)
        for variant, target in targets.items()
        for way, generate in ways.items()
    }
    contenders = {name: contenders[name] for name in options.contenders or contenders}
    if options.release:
        release = Release(options.release, options)
        contenders["release-exact:int8"] = functools.partial(
            one_batch, lambda _, **arguments: release.generate("int8", **arguments), model
        )
    for contender in contenders.values():
        contender(groups["qa"][-2:], max_new_tokens=6)
    rows = zip(*(groups[name] for name in SHORT_GROUPS), strict=False)
    prompts = itertools.chain.from_iterable(rows)
    for turn in range(options.batches):
        batch = list(itertools.islice(prompts, BATCH_SIZE))
        for name in rotated(list(contenders), turn):
            tally.time(f"{BATCH_SIZE} rows", name, functools.partial(contenders[name], batch))


def data_set(model: Any, exact: dict[str, Any], groups: dict[str, Prompts], tally: Tally) -> None:
    prompts = [group[at] for at in range(PER_GROUP) for group in groups.values()]
    by_length = sorted(prompts, key=len)

    def plain(prompts: Prompts) -> int:
        batches = (prompts[at : at + BATCH_SIZE] for at in range(0, len(prompts), BATCH_SIZE))
        return sum(one_batch(type(model).generate, model, batch) for batch in batches)

    def bulk(prompts: Prompts, **options: Any) -> int:
        arguments = {"batch_size": BATCH_SIZE, "progress": False, **exact, **GREEDY, **options}
        return sum(len(each.tokens) for each in hf_ahsd.generate_batch(model, prompts, **arguments))

    contenders = {
        "plain, sorted by length": functools.partial(plain, by_length),
        "generate_batch": functools.partial(bulk, prompts),
        "without length buckets": functools.partial(bulk, prompts, sort_by_length=False),
        "without block buckets": functools.partial(
            bulk, prompts, ahsd_config={"block_buckets": False}
        ),
    }
    for warm_up in (plain, bulk):
        warm_up(groups["qa"][-2:])
    for name, contender in contenders.items():
        tally.time(f"{len(prompts)} prompts", name, contender)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("benchmark", choices=("single", "data-set"))
    only = arguments.add_argument_group("for `single`")
    only.add_argument("--batches", type=int, default=2)
    only.add_argument(
        "--contenders", nargs="+", choices=("plain", "exact", "plain:int8", "exact:int8")
    )
    only.add_argument("--release", type=Path, help="a checkout whose int8 exact mode runs too")
    options = arguments.parse_args()
    model, draft, tokenizer = load(options)
    exact, tally = {"assistant_model": draft, "max_divergence": 0}, Tally(options)
    groups = spec_bench(options.data, tokenizer)
    if options.benchmark == "single":
        single(model, exact, groups, tally, options)
    else:
        data_set(model, exact, groups, tally)
    tally.report()


if __name__ == "__main__":
    main()
