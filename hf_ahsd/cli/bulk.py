"""`hf-ahsd generate --data`: a whole data set, written as it goes."""

import argparse
import dataclasses
import sys
from collections.abc import Iterator
from typing import Any

from tqdm.auto import tqdm

from hf_ahsd.bulk.generate_batch import BatchJob, Numbered
from hf_ahsd.cli.shared import (
    ahsd_arguments,
    decoding_arguments,
    load_pair,
    new_processors,
    read_json_schema,
)
from hf_ahsd.config import DEFAULT_MAX_DIVERGENCE
from hf_ahsd.data.journal import Journal, join_processes
from hf_ahsd.data.reader import Example, Source, fingerprint, read_examples

_DEFAULT_BATCH_SIZE = 8


def run(options: argparse.Namespace) -> int:
    examples = read_examples(Source.from_options(vars(options)))
    ahsd = ahsd_arguments(options)
    state = join_processes(options.device)
    journal = Journal(
        options.output, "hf-ahsd-generations", _settings(options, ahsd, examples), state
    )
    with journal.open():
        todo = journal.share_of([at for at in range(len(examples)) if at not in journal.entries])
        if todo:
            _generate(options, ahsd, examples, todo, journal, state)
    if state.is_main_process:
        failed = sum(entry["error"] is not None for entry in journal.entries.values())
        print(
            f"{options.output}: {len(journal.entries)} rows, {failed} with an error.",
            file=sys.stderr,
        )
    state.destroy_process_group()
    return 0


def _settings(
    options: argparse.Namespace, ahsd: dict[str, Any], examples: list[Example]
) -> dict[str, Any]:
    """What a resumed run must keep. Batch size, device and process count may change."""
    names = (
        "model",
        "draft",
        "dtype",
        "no_chat_template",
        "max_new_tokens",
        "temperature",
        "top_p",
        "limit",
        "max_regret",
        "target_precision",
    )
    profile, budget = ahsd["profile"], ahsd["max_divergence"]
    if budget is None:
        budget = profile.max_divergence if profile else DEFAULT_MAX_DIVERGENCE
    return {name: getattr(options, name) for name in names} | {
        "seed": options.seed or 0,
        "max_divergence": budget,
        "profile": profile and dataclasses.asdict(profile),
        "json_schema": read_json_schema(options),
        "data": fingerprint(examples),
    }


def _generate(
    options: argparse.Namespace,
    ahsd: dict[str, Any],
    examples: list[Example],
    todo: list[int],
    journal: Journal,
    state: Any,
) -> None:
    pair = load_pair(options, str(state.device))
    arguments = {**pair.draft_arguments, **ahsd, **decoding_arguments(options)}
    arguments["logits_processor"] = new_processors(read_json_schema(options), pair)
    job = BatchJob(pair.model, options.batch_size or _DEFAULT_BATCH_SIZE, arguments)
    progress = tqdm(total=len(todo), unit="row", disable=not state.is_local_main_process)

    def record(index: int, **outcome: Any) -> None:
        blank = dict.fromkeys(("text", "tokens", "stats", "error"))
        row = {"index": index, "prompt": examples[index].prompt, "process": state.process_index}
        journal.add(row | blank | outcome)
        progress.update()

    def good_prompts() -> Iterator[Numbered]:
        for index in todo:
            try:
                if examples[index].error:
                    raise ValueError(examples[index].error)
                tokens = job.checked(pair.encode(examples[index].prompt), "The prompt")
            except ValueError as error:
                record(index, error=str(error))
            else:
                yield index, tokens

    with progress:
        for index, result in job.run(good_prompts(), seed=(options.seed or 0) % 2**30 << 32):
            text = pair.decode(result.tokens)
            record(index, text=text, tokens=result.tokens, stats=result.stats.to_dict())
