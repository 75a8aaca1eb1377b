"""`hf-ahsd generate --data`: a whole data set, written as it goes."""

import argparse
import dataclasses
import sys
import textwrap
from collections.abc import Iterator
from typing import Any

from tqdm.auto import tqdm

from hf_ahsd.bulk.generate_batch import BatchJob, Numbered
from hf_ahsd.cli.shared import ahsd_arguments, budget_asked, printable, read_json_schema
from hf_ahsd.config import spread_seed
from hf_ahsd.data.journal import Journal, join_processes, shortened
from hf_ahsd.data.pair import Pair
from hf_ahsd.data.reader import Example, Examples, Source, fingerprint, read_examples
from hf_ahsd.data.setup import Setup

_DEFAULT_BATCH_SIZE = 8
_OUTCOME = ("text", "tokens", "stats", "error")
_OWN_FIELDS = ("index", "sample", "prompt", "process", *_OUTCOME)
_SHOWN_CHARACTERS = 400


def run(options: argparse.Namespace) -> int:
    setup, samples = Setup.from_options(vars(options)), options.n or 1
    if samples > 1 and not setup.temperature:
        raise ValueError("-n needs --temperature above 0, or every answer would be the same.")
    examples = read_examples(Source.from_options(vars(options)))
    ahsd, state = ahsd_arguments(options), join_processes(options.device)
    journal = Journal(
        options.output,
        "hf-ahsd-generations",
        _settings(options, setup, ahsd, examples),
        state,
        key=lambda entry: entry["index"] * samples + entry.get("sample", 0),
    )
    with journal.open():
        if state.is_main_process:
            print(_describe(examples), file=sys.stderr)
        numbers = range(len(examples) * samples)
        if todo := journal.share_of([at for at in numbers if at not in journal.entries]):
            pair = Pair.load(setup, str(state.device))
            _generate(options, pair, ahsd, examples, todo, journal, state)
    if state.is_main_process:
        failed = sum(entry["error"] is not None for entry in journal.entries.values())
        summary = f"{options.output}: {len(journal.entries)} rows, {failed} with an error."
        print(summary, file=sys.stderr)
    state.destroy_process_group()
    return 0


def _describe(examples: Examples) -> str:
    first = str(next((each.prompt for each in examples if not each.error), ""))
    shown = first[:_SHOWN_CHARACTERS] + " ..." * (len(first) > _SHOWN_CHARACTERS)
    columns = " and ".join(map(repr, examples.columns))
    return printable(
        f"{len(examples)} prompts from {columns}. The first:\n{textwrap.indent(shown, '  ')}"
    )


def _settings(
    options: argparse.Namespace, setup: Setup, ahsd: dict[str, Any], examples: list[Example]
) -> dict[str, Any]:
    """What a resumed run must keep. Batch size, device and process count may change."""
    profile, budget = ahsd["profile"], ahsd["max_divergence"]
    if budget is None:
        budget = budget_asked(options) or 0
    described = {name: value for name, value in setup.described().items() if name != "device"}
    return described | {
        "limit": options.limit,
        "n": options.n if options.n != 1 else None,
        "seed": setup.seed or 0,
        "max_divergence": budget,
        "max_regret": options.max_regret,
        "profile": profile and dataclasses.asdict(profile),
        "json_schema": read_json_schema(options),
        "keep_columns": options.keep_columns,
        "data": fingerprint(examples),
    }


def _generate(
    options: argparse.Namespace,
    pair: Pair,
    ahsd: dict[str, Any],
    examples: list[Example],
    todo: list[int],
    journal: Journal,
    state: Any,
) -> None:
    arguments = {**pair.draft_arguments, **ahsd, **pair.decoding_arguments}
    if schema := read_json_schema(options):
        arguments |= {"json_schema": schema, "tokenizer": pair.tokenizer}
    job = BatchJob(pair.model, options.batch_size or _DEFAULT_BATCH_SIZE, arguments)
    progress = tqdm(total=len(todo), unit="row", disable=not state.is_local_main_process)
    samples = options.n or 1

    def record(number: int, **outcome: Any) -> None:
        index, sample = divmod(number, samples)
        example = examples[index]
        row: dict[str, Any] = {"index": index} | ({"sample": sample} if samples > 1 else {})
        row |= {f"input_{k}" if k in _OWN_FIELDS else k: v for k, v in example.kept.items()}
        row["prompt"] = shortened(example.prompt) if "error" in outcome else example.prompt
        journal.add(row | {"process": state.process_index} | dict.fromkeys(_OUTCOME) | outcome)
        progress.update()

    def good_prompts() -> Iterator[Numbered]:
        for number in todo:
            try:
                if (example := examples[number // samples]).error:
                    raise ValueError(example.error)
                tokens = job.checked(pair.encode(example.prompt), "The prompt")
            except ValueError as error:
                record(number, error=str(error))
            else:
                yield number, tokens

    with progress:
        for number, result in job.run(good_prompts(), seed=spread_seed(options.seed)):
            text = pair.decode(result.tokens)
            record(number, text=text, tokens=result.tokens, stats=result.stats.to_dict())
