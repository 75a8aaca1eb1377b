"""A whole evaluation: run what is left to run, then write the results and the report."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from accelerate import PartialState
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase

from hf_ahsd.config import NO_DRAFT, check_number
from hf_ahsd.evaluation import environment
from hf_ahsd.evaluation.contenders import Contender
from hf_ahsd.evaluation.metrics import TaskScorer
from hf_ahsd.evaluation.plan import Plan
from hf_ahsd.evaluation.plot import render_plot
from hf_ahsd.evaluation.report import is_rendered, render_report
from hf_ahsd.evaluation.results.file import HEADER, is_results
from hf_ahsd.evaluation.results.verdict import failures, recommendation
from hf_ahsd.evaluation.stored import StoredOutputs, Work
from hf_ahsd.evaluation.summary import summarize
from hf_ahsd.evaluation.trial import Trial
from hf_ahsd.executor.profile import Profile
from hf_ahsd.frontend.planning.settings import as_config
from hf_ahsd.io.data.reader import Source
from hf_ahsd.io.loading.pair import Pair, plain_settings, tokenizer_of
from hf_ahsd.io.runs.entries import Entry
from hf_ahsd.io.runs.journal import Journal, join_processes
from hf_ahsd.io.runs.resuming import resume
from hf_ahsd.support.aliases import Json, Keywords
from hf_ahsd.support.cpus import threads_that_fit
from hf_ahsd.support.saving import check_replaceable, save_files

_FILES = ("results.json", "report.html", "plot.svg")
#: These choose the examples, the contenders and the scores, each of which is known on its own.
_FREE = (
    *(field.name for field in dataclasses.fields(Source)),
    *("suite", "per_category", "metric", "parses", "max_divergence", "max_regret", "compare"),
    *("gate", "candidate_generator", "ahsd_config", "methods"),
)


@threads_that_fit()  # or plain decoding alone would suffer from too many
def evaluate(
    *,
    output: str | os.PathLike[str],
    max_quality_loss: float | None = None,
    strict: bool = False,
    redo: bool = False,
    **options: Any,
) -> Json:
    """Run `hf-ahsd eval`, and return what it writes to `output`/results.json.

    The options are the command's, with underscores for dashes and sequences for lists. Models,
    tokenizer, data and metrics may also be objects. `gate`, `candidate_generator` and `ahsd_config`
    apply at each budget, and `methods` adds contenders by name. Only what `output` lacks is run.
    """
    if max_quality_loss is not None:
        check_number("max_quality_loss", max_quality_loss, most=1)
    elif strict:
        raise ValueError("--strict needs --max-quality-loss.")
    plan, folder = Plan(**options), Path(output)
    profile = None if plan.profile is None else Profile.load(plan.profile)
    winner = profile.winner if profile and options.get("draft") != NO_DRAFT else None
    contenders = _with_draft(plan, plan.draft or winner).contenders(profile)
    examples = plan.examples()
    scorer = plan.scorer(examples)
    for name in _FILES:
        check_replaceable(folder / name, _is_ours)

    state = join_processes(plan.device)
    journal = Journal(folder / "examples.jsonl", "hf-ahsd-examples", state)
    earlier = journal.stored_run()
    if earlier and not _names_budgets(options):
        plan = dataclasses.replace(plan, max_divergence=earlier.settings["max_divergence"])
        contenders = _with_draft(plan, plan.draft or winner).contenders(profile)
    plan, settings, assumed = resume(plan, earlier, reads_generation_config=False)
    settings |= {"data": _name(plan.data), "profile": profile and dataclasses.asdict(profile)}
    with journal.open(settings, assumed, _FREE, redo):
        stored = StoredOutputs(journal, earlier, examples)
        stored.arrange(contenders, scorer)  # a metric may be new, or edited
        if work := stored.own_share(contenders):
            pair = Pair.load(plan, str(state.device)).with_choice_made(winner)
            if pair.chosen_draft == NO_DRAFT:
                _with_draft(plan, None).contenders(profile)  # which refuses those that need one
            _run(plan, pair, scorer, contenders, work, stored, state)
        journal.collect()
        entries = stored.arrange(contenders, None)

    summary = summarize(entries, contenders, scorer.lower_is_better)
    measured = next(entry for entry in entries if not entry["error"])
    results = {
        **HEADER,
        "settings": journal.run.settings | {"data_name": _name(plan.data)},
        **{name: measured.get(name) for name in ("versions", "hardware", "models")},
        **summary,
    }
    results["recommendation"] = recommendation(results, max_quality_loss)
    results["check"] = None
    if max_quality_loss is not None:
        missed = failures(results, max_quality_loss, strict)
        results["check"] = {"limit": max_quality_loss, "strict": strict, "failures": missed}
    if state.is_main_process:
        _save(folder, results, entries, tokenizer_of(plan))
    return results


def _run(
    plan: Plan,
    pair: Pair,
    scorer: TaskScorer,
    contenders: list[Contender],
    work: list[Work],
    stored: StoredOutputs,
    state: PartialState,
) -> None:
    where = environment.described(pair.model) | {"models": environment.described_models(pair)}
    stored.check_comparable(work, where)
    by_name = {each.name: each for each in contenders}
    variants = {by_name[name].variant for each in work for name in each.contenders}
    with plain_settings(pair):
        trial, todo = Trial(pair, scorer, plan.load_judge(pair.model), variants), []
        for names, examples in work:
            batches, unfit = trial.prepare(examples, plan.batch_size)
            todo += [([by_name[name] for name in names], batch) for batch in batches]
            for entry in unfit:
                stored.add(entry)
        for missing, batch in tqdm(todo, unit="batch", disable=not state.is_local_main_process):
            for entry in trial.run(missing, batch):
                stored.add(entry | where | {"process": state.process_index})


def _save(
    folder: Path, results: Json, entries: list[Entry], tokenizer: PreTrainedTokenizerBase
) -> None:
    report, plot = render_report(results, entries, tokenizer), render_plot(results)
    texts = (json.dumps(results, indent=1) + "\n", report, plot)
    contents = {folder / name: [text] for name, text in zip(_FILES, texts, strict=True)}
    save_files(contents, _is_ours, like=folder / "examples.jsonl")


def _names_budgets(options: Keywords) -> bool:
    """If not, a stored run keeps its own, whatever today's defaults are."""
    in_config = as_config(options.get("ahsd_config")).max_divergence
    return options.get("max_divergence") is not None or in_config is not None


def _with_draft(plan: Plan, draft: Any) -> Plan:
    return dataclasses.replace(plan, draft=draft)


def _is_ours(path: Path) -> bool:
    return is_results(path) if path.name == "results.json" else is_rendered(path)


def _name(data: object) -> str | None:
    """Results get shared, so a local file is named without the folders above it."""
    if files := Source(data).files():
        return files[0].name + f" and {len(files) - 1} more" * (len(files) > 1)
    if not isinstance(data, str):
        return None if data is None else "data in memory"
    return Path(data).name if Path(data).exists() else str(data)
