"""A whole evaluation: run what is left to run, then write the results and the report."""

import dataclasses
import functools
import json
import os
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from hf_ahsd.config import NO_DRAFT, check_number
from hf_ahsd.costs.profile import Profile
from hf_ahsd.data.examples import fingerprint
from hf_ahsd.evaluation import environment
from hf_ahsd.evaluation.contenders import Contender, choose_contenders
from hf_ahsd.evaluation.metrics import TaskScorer
from hf_ahsd.evaluation.plan import Plan
from hf_ahsd.evaluation.report import is_rendered, render_plot, render_report
from hf_ahsd.evaluation.summary import summarize
from hf_ahsd.evaluation.trial import Trial
from hf_ahsd.loading.pair import Pair, load_tokenizer, plain_settings
from hf_ahsd.results.file import HEADER, is_results
from hf_ahsd.results.verdict import failures, recommendation
from hf_ahsd.runs.journal import Journal, join_processes
from hf_ahsd.runs.resuming import resume
from hf_ahsd.support.saving import check_replaceable, save_files

_FILES = ("results.json", "report.html", "plot.svg")
_LAYOUT_OPTIONS = ("prompt_column", "system_column", "template")


def evaluate(
    *,
    output: str | os.PathLike[str],
    max_quality_loss: float | None = None,
    strict: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Run `hf-ahsd eval`, and return what it writes to `output`/results.json.

    The options are the command's, with underscores for dashes and sequences for lists. Models,
    tokenizer, data and metrics may also be objects. A call with the same options resumes.
    """
    if max_quality_loss is not None:
        check_number("max_quality_loss", max_quality_loss, most=1)
    elif strict:
        raise ValueError("--strict needs --max-quality-loss.")
    plan, folder = Plan(**options), Path(output)
    profile = None if plan.profile is None else Profile.load(plan.profile)
    winner = profile.winner if profile and options.get("draft") != NO_DRAFT else None
    contenders = _contenders(plan if plan.draft else _with_draft(plan, winner), profile)
    examples = plan.examples()
    scorer = plan.scorer(examples)
    for name in _FILES:
        check_replaceable(folder / name, _is_ours)

    state = join_processes(plan.device)
    journal = Journal(folder / "examples.jsonl", "hf-ahsd-examples", state)
    plan, settings, assumed = resume(plan, journal.stored_run(), reads_generation_config=False)
    settings |= {"data": fingerprint(examples), "profile": profile and dataclasses.asdict(profile)}
    # How the prompts were put together may change, so long as they come out the same.
    binding = {k: v for k, v in settings.items() if k not in _LAYOUT_OPTIONS}
    with journal.open(binding, assumed):
        _score_again(journal, scorer)
        missing = [item for item in enumerate(examples) if item[0] not in journal.entries]
        if todo := journal.share_of(missing):
            pair = Pair.load(plan, str(state.device)).with_choice_made(winner)
            if pair.chosen_draft:
                _check_same_choice(journal, pair.chosen_draft)
                contenders = _contenders(_with_draft(plan, pair.chosen_draft), profile)
            where = environment.described(pair.model) | {
                "models": environment.described_models(pair)
            }
            with plain_settings(pair):
                twins = [contender.twin for contender in contenders]
                trial = Trial(pair, scorer, plan.load_judge(pair.model), twins)
                batches, unfit = trial.prepare(todo, plan.batch_size)
                for entry in unfit:
                    journal.add(entry)
                for batch in tqdm(batches, unit="batch", disable=not state.is_local_main_process):
                    for entry in trial.run(contenders, batch):
                        journal.add(entry | where | {"process": state.process_index})

    entries = list(journal.entries.values())
    summary = summarize(entries)
    measured = next(entry for entry in entries if not entry["error"])
    results = {
        **HEADER,
        "settings": json.loads(json.dumps(settings)) | {"data_name": _name(plan.data)},
        "versions": measured["versions"],
        "hardware": measured["hardware"],
        "models": measured.get("models"),
        **summary,
    }
    results["recommendation"] = recommendation(results, max_quality_loss)
    results["check"] = None
    if max_quality_loss is not None:
        missed = failures(results, max_quality_loss, strict)
        results["check"] = {"limit": max_quality_loss, "strict": strict, "failures": missed}
    if state.is_main_process:
        decode = functools.partial(load_tokenizer(plan).decode, skip_special_tokens=True)
        texts = (
            json.dumps(results, indent=1) + "\n",
            render_report(results, entries, decode),
            render_plot(results),
        )
        contents = {folder / name: [text] for name, text in zip(_FILES, texts, strict=True)}
        save_files(contents, _is_ours, like=folder / "examples.jsonl")
    return results


def _with_draft(plan: Plan, name: str | None) -> Plan:
    return dataclasses.replace(plan, draft=name)


def _contenders(plan: Plan, profile: Profile | None) -> list[Contender]:
    """They all get the pair's draft, so the profile must bring none."""
    profile = profile and profile.without_winner()
    has_draft = plan.draft is not None
    return choose_contenders(plan.max_divergence, plan.compare, has_draft, profile, plan.max_regret)


def _check_same_choice(journal: Journal, chosen: str) -> None:
    for entry in journal.entries.values():
        if (earlier := entry.get("models", {}).get("chosen_draft")) not in (None, chosen):
            raise ValueError(
                f"This run was begun with the draft {earlier}, and now {chosen} was chosen. "
                "Run it again when the first can be loaded, or choose another --output."
            )


def _score_again(journal: Journal, scorer: TaskScorer) -> None:
    """A metric may have been edited since the stored texts were scored."""
    for entry in journal.share_of([each for each in journal.entries.values() if not each["error"]]):
        outputs = {
            name: output | {"scores": scorer(output["text"], entry["references"])}
            for name, output in entry["outputs"].items()
        }
        if outputs != entry["outputs"]:
            journal.add(entry | {"outputs": outputs})


def _is_ours(path: Path) -> bool:
    return is_results(path) if path.name == "results.json" else is_rendered(path)


def _name(data: Any) -> str | None:
    """Results get shared, so a local file is named without the folders above it."""
    if not isinstance(data, str):
        return None if data is None else "data in memory"
    return Path(data).name if Path(data).exists() else str(data)
