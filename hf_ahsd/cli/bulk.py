"""`hf-ahsd generate --data`: a whole data set, written as it goes."""

import argparse
import dataclasses
import sys
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from hf_ahsd.cli.shared import ahsd_arguments, budget_asked, disk_cache, printable, read_json_schema
from hf_ahsd.frontend.bulk.job import BatchJob, Sample
from hf_ahsd.frontend.routes.enable import current_handle
from hf_ahsd.io.data.examples import Example, Examples
from hf_ahsd.io.data.reader import Source, read_examples
from hf_ahsd.io.loading.pair import Pair
from hf_ahsd.io.loading.setup import Setup
from hf_ahsd.io.runs.answers import Answers, OutputLine
from hf_ahsd.io.runs.entries import Entry
from hf_ahsd.io.runs.journal import Journal, StoredRun, join_processes
from hf_ahsd.io.runs.keys import digest
from hf_ahsd.io.runs.resuming import own_setting, resume
from hf_ahsd.stats import note_on_core
from hf_ahsd.support.aliases import Json, Keywords

_DEFAULT_BATCH_SIZE = 8
_SHOWN_CHARACTERS = 400
#: Settings that change no answer. Nor do the batch size and the number of processes.
_FREE = ("device", "n", "keep_columns")

#: Takes a place, and its answer or its error.
Record = Callable[[OutputLine, dict[str, Any]], None]


def run(options: argparse.Namespace) -> int:
    setup, source = Setup.from_options(vars(options)), Source.from_options(vars(options))
    if (options.n or 1) > 1 and not setup.temperature:
        raise ValueError("-n needs --temperature above 0, or every answer would be the same.")
    _check_not_an_input(options.output, source)
    examples, state = read_examples(source), join_processes(options.device)
    journal = Journal(options.output, "hf-ahsd-generations", state)
    stored = journal.stored_run()
    setup, settings, assumed = resume(setup, stored, reads_generation_config=True)
    if stored is not None:
        assumed |= _implied_by(stored, setup)
    arguments = _arguments(options, (stored.settings if stored else {}) | assumed)
    with journal.open(settings | _own_settings(options, arguments), assumed, _FREE, options.redo):
        answers = Answers(journal, stored, examples)
        finished = answers.arrange()
        if state.is_main_process:
            print(_describe(examples, finished), file=sys.stderr)
        todo = journal.share_of(answers.missing())
        with tqdm(total=len(todo), disable=not (todo and state.is_local_main_process)) as progress:

            def record(place: OutputLine, outcome: Json) -> None:
                answers.add(place, state.process_index, outcome)
                progress.update()

            for place in todo:
                if error := examples[place.row].error:
                    record(place, {"error": error})
            if todo := [place for place in todo if not examples[place.row].error]:
                pair = Pair.load(setup, str(state.device))
                with disk_cache(options, pair.model):
                    _generate(options, pair, arguments, examples, todo, record)
        journal.collect()
        lines = answers.arrange()
    if state.is_main_process:
        print(f"{options.output}: {_summarize(lines, journal)}", file=sys.stderr)
    state.destroy_process_group()
    return int(any(line["error"] is not None for line in lines))


def _check_not_an_input(output: Path, source: Source) -> None:
    if any(
        path.resolve() == output.resolve() for path in source.files() or [Path(str(source.data))]
    ):
        raise ValueError(f"{output} is among the files of --data. Choose another --output.")


def _implied_by(stored: StoredRun, setup: Setup) -> Json:
    """What to assume of a stored run. Its answers that have ended hold under a higher limit."""
    implied = {"max_new_tokens": max(setup.max_new_tokens, stored.settings["max_new_tokens"])}
    if stored.version < 3 and (beams := own_setting(setup, "num_beams") or 1) > 1:
        implied["num_beams"] = beams  # those runs took it from the model
    return implied


def _arguments(options: argparse.Namespace, earlier: Json) -> Keywords:
    """Unless the options name a budget or beams, a run keeps those that it was begun with."""
    arguments = ahsd_arguments(options)
    asked = {"max_divergence": budget_asked(options), "num_beams": options.num_beams}
    for name, value in asked.items():
        if value is None and not options.redo and (value := earlier.get(name)):
            flag = name.replace("_", "-")
            print(f"This run was begun with --{flag} {value}, and keeps it.", file=sys.stderr)
        arguments[name] = value
    arguments["max_divergence"] = arguments["max_divergence"] or 0
    arguments["num_beams"] = None if arguments["num_beams"] == 1 else arguments["num_beams"]
    return arguments


def _own_settings(options: argparse.Namespace, arguments: Keywords) -> Json:
    bearing_on_answers = {name: value for name, value in arguments.items() if name != "compile"}
    return bearing_on_answers | {
        "n": options.n,
        "seed": options.seed or 0,
        "logprobs": options.logprobs or None,
        "profile": arguments["profile"] and dataclasses.asdict(arguments["profile"]),
        "json_schema": read_json_schema(options),
        "keep_columns": options.keep_columns,
    }


def _describe(examples: Examples, finished: list[Entry]) -> str:
    first = str(next((each.prompt for each in examples if not each.error), ""))
    shown = first[:_SHOWN_CHARACTERS] + " ..." * (len(first) > _SHOWN_CHARACTERS)
    columns = " and ".join(map(repr, examples.columns))
    text = f"{len(examples)} prompts from {columns}. The first:\n{textwrap.indent(shown, '  ')}"
    return printable(text) + f"\n{len(finished)} answers are there already." * bool(finished)


def _summarize(lines: list[Entry], journal: Journal) -> str:
    failed = sum(line["error"] is not None for line in lines)
    summary = f"{len(lines)} rows, {failed} with an error."
    if cut := sum(line.get("finish_reason") == "length" for line in lines):
        summary += f" {cut} were cut off by --max-new-tokens or a full context."
    if unused := journal.unused_count:
        summary += f" {unused} earlier answers fit no row now, and are in {journal.unused_path}."
    return summary


def _generate(
    options: argparse.Namespace,
    pair: Pair,
    arguments: Keywords,
    examples: list[Example],
    todo: list[OutputLine],
    record: Record,
) -> None:
    given = {name: value for name, value in arguments.items() if value is not None}
    arguments = {**pair.draft_arguments, **pair.decoding_arguments, **given}
    if schema := read_json_schema(options):
        arguments |= {"json_schema": schema, "tokenizer": pair.tokenizer}
    job = BatchJob(
        pair.model,
        options.batch_size or _DEFAULT_BATCH_SIZE,
        arguments,
        defaults=handle.defaults if (handle := current_handle(pair.model)) else None,
        logprobs=options.logprobs,
        stopping=pair.stopping if pair.prompting.stops else None,
    )

    def samples() -> Iterator[Sample]:
        for number, place in enumerate(todo):
            try:
                prompt = pair.encode(examples[place.row].prompt)
            except ValueError as error:
                record(place, {"error": str(error)})
            else:  # by its content, so that no other row has a say in its draws
                yield Sample(number, prompt, int(digest(options.seed or 0, place.content)[:15], 16))

    for count, (sample, result) in enumerate(job.run(samples())):
        if count == 0 and (note := note_on_core(result.stats)):
            tqdm.write(note, sys.stderr, end="")
        if result.error is not None:
            record(todo[sample.number], {"error": result.error})
            continue
        outcome = {
            "text": pair.decode(sample.prompt, result.tokens),
            "tokens": result.tokens,
            "finish_reason": result.finish_reason,
            "stats": result.stats.to_dict(),
        }
        logprobs = {"logprobs": result.logprobs} if options.logprobs else {}
        record(todo[sample.number], outcome | logprobs)
