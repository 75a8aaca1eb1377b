"""`hf-ahsd generate --data`: a whole data set, written as it goes."""

import argparse
import dataclasses
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fsspec.utils import infer_compression
from tqdm.auto import tqdm

from hf_ahsd.bulk.generate_batch import BatchJob, Numbered
from hf_ahsd.cli.shared import ahsd_arguments, budget_asked, printable, read_json_schema
from hf_ahsd.config import spread_seed
from hf_ahsd.data.examples import Example, Examples, fingerprint
from hf_ahsd.data.files import WORKBOOK_SUFFIXES
from hf_ahsd.data.reader import Source, read_examples
from hf_ahsd.loading.pair import Pair
from hf_ahsd.loading.setup import Setup
from hf_ahsd.runs.journal import Entry, Journal, StoredRun, join_processes, shortened
from hf_ahsd.runs.resuming import resume
from hf_ahsd.stats import note_on_core

_DEFAULT_BATCH_SIZE = 8
_OUTCOME = ("text", "tokens", "finish_reason", "stats", "error")
_OWN_FIELDS = ("index", "sample", "prompt", "process", *_OUTCOME)
_SHOWN_CHARACTERS = 400
_OTHER_FORMATS = (
    *WORKBOOK_SUFFIXES,
    *(".csv", ".tsv", ".json", ".xml", ".html", ".yaml", ".yml"),
    *(".parquet", ".arrow", ".feather", ".avro", ".pkl", ".db", ".sqlite"),
)


def run(options: argparse.Namespace) -> int:
    setup, samples = Setup.from_options(vars(options)), options.n or 1
    if samples > 1 and not setup.temperature:
        raise ValueError("-n needs --temperature above 0, or every answer would be the same.")
    examples = read_examples(Source.from_options(vars(options)))
    ahsd, state = ahsd_arguments(options), join_processes(options.device)
    journal = Journal(
        options.output,
        "hf-ahsd-generations",
        state,
        key=lambda entry: entry["index"] * samples + entry.get("sample", 0),
    )
    if (stored := journal.stored_run()) is None:
        _check_suffix(options.output)
    ahsd["max_divergence"] = _budget(options, stored)
    setup, settings, assumed = resume(setup, stored, reads_generation_config=True)
    del settings["device"]  # like the batch size and the number of processes, it may change
    with journal.open(settings | _own_settings(options, ahsd, examples), assumed):
        if state.is_main_process:
            print(_describe(examples), file=sys.stderr)
        numbers = range(len(examples) * samples)
        if todo := journal.share_of([at for at in numbers if at not in journal.entries]):
            pair = Pair.load(setup, str(state.device))
            _generate(options, pair, ahsd, examples, todo, journal, state)
    entries = list(journal.entries.values())
    if state.is_main_process:
        print(f"{options.output}: {_summarize(entries)}", file=sys.stderr)
    state.destroy_process_group()
    return int(all(entry["error"] is not None for entry in entries))


def _check_suffix(output: Path) -> None:
    suffix = output.suffix.lower()
    if suffix in _OTHER_FORMATS or infer_compression(output.name.lower()):
        raise ValueError(
            f"The output is JSON Lines, so that a run can resume, and {suffix} names another "
            f"format. Give --output {output.name.partition('.')[0]}.jsonl."
        )


def _budget(options: argparse.Namespace, stored: StoredRun | None) -> float:
    if (asked := budget_asked(options)) is not None:
        return asked
    if budget := stored and stored.settings.get("max_divergence"):
        print(f"This run was begun with --max-divergence {budget}, and keeps it.", file=sys.stderr)
    return budget or 0


def _summarize(entries: list[Entry]) -> str:
    failed = sum(entry["error"] is not None for entry in entries)
    cut = sum(entry.get("finish_reason") == "length" for entry in entries)
    summary = f"{len(entries)} rows, {failed} with an error."
    return summary + f" {cut} were cut off by --max-new-tokens or a full context." * bool(cut)


def _describe(examples: Examples) -> str:
    first = str(next((each.prompt for each in examples if not each.error), ""))
    shown = first[:_SHOWN_CHARACTERS] + " ..." * (len(first) > _SHOWN_CHARACTERS)
    columns = " and ".join(map(repr, examples.columns))
    return printable(
        f"{len(examples)} prompts from {columns}. The first:\n{textwrap.indent(shown, '  ')}"
    )


def _own_settings(
    options: argparse.Namespace, ahsd: dict[str, Any], examples: list[Example]
) -> dict[str, Any]:
    """What a resumed run must keep, besides its setup."""
    return ahsd | {
        "limit": options.limit,
        "n": options.n if options.n != 1 else None,
        "seed": options.seed or 0,
        "profile": ahsd["profile"] and dataclasses.asdict(ahsd["profile"]),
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
    batch_size = options.batch_size or _DEFAULT_BATCH_SIZE
    job = BatchJob(
        pair.model, batch_size, arguments, stopping=pair.stopping if options.stop else None
    )
    progress = tqdm(total=len(todo), unit="row", disable=not state.is_local_main_process)
    samples = options.n or 1
    in_flight: dict[int, list[int]] = {}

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
                in_flight[number] = job.checked(pair.encode(example.prompt), "The prompt")
            except ValueError as error:
                record(number, error=str(error))
            else:
                yield number, in_flight[number]

    with progress:
        results = job.run(good_prompts(), seed=spread_seed(options.seed))
        for count, (number, result) in enumerate(results):
            if count == 0 and state.is_local_main_process:
                progress.write(note_on_core(result.stats), sys.stderr, end="")
            record(
                number,
                text=pair.decode(in_flight.pop(number), result.tokens),
                tokens=result.tokens,
                finish_reason=pair.finish_reason(result.tokens),
                stats=result.stats.to_dict(),
            )
