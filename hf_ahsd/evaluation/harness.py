"""A whole evaluation: run what is left to run, then write the results and the report."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm
from transformers import AutoTokenizer

from hf_ahsd.data.journal import Journal, join_processes
from hf_ahsd.data.reader import fingerprint
from hf_ahsd.evaluation import environment
from hf_ahsd.evaluation.contenders import choose_contenders
from hf_ahsd.evaluation.plan import Plan
from hf_ahsd.evaluation.report import render_plot, render_report
from hf_ahsd.evaluation.summary import summarize
from hf_ahsd.evaluation.trial import Trial
from hf_ahsd.profile import Profile
from hf_ahsd.results.file import HEADER


def evaluate(*, output: str | os.PathLike[str], **options: Any) -> dict[str, Any]:
    """Run `hf-ahsd eval`, and return what it writes to `output`/results.json.

    The options are the command's, with underscores for dashes and sequences for lists. A call
    with the same options resumes.
    """
    plan, folder = Plan(**options), Path(output)
    profile = None if plan.profile is None else Profile.load(plan.profile)
    contenders = choose_contenders(
        plan.max_divergence, plan.compare, bool(plan.draft), profile, plan.max_regret
    )
    examples = plan.examples()
    scorer = plan.scorer(examples)
    settings = dataclasses.asdict(plan) | {
        "data": fingerprint(examples),
        "profile": profile and dataclasses.asdict(profile),
    }

    state = join_processes(plan.device)
    journal = Journal(folder / "examples.jsonl", "hf-ahsd-examples", settings, state)
    with journal.open():
        if todo := journal.share_of(
            [item for item in enumerate(examples) if item[0] not in journal.entries]
        ):
            pair = plan.load_pair(str(state.device))
            judge = plan.load_judge(pair.model.device)
            twins = [contender.twin for contender in contenders]
            trial = Trial(pair, scorer, plan.max_new_tokens, judge, twins)
            where = {
                "versions": environment.versions(),
                "hardware": environment.hardware(pair.model),
            }
            batches, failures = trial.prepare(todo, plan.batch_size)
            for entry in failures:
                journal.add(entry)
            for batch in tqdm(batches, unit="batch", disable=not state.is_local_main_process):
                for entry in trial.run(contenders, batch):
                    journal.add(entry | where | {"process": state.process_index})

    entries = list(journal.entries.values())
    summary = summarize(entries)
    measured = next(entry for entry in entries if not entry["error"])
    results = {
        **HEADER,
        "settings": json.loads(json.dumps(settings))
        | {"data_name": plan.data and _name(plan.data)},
        "versions": measured["versions"],
        "hardware": measured["hardware"],
        **summary,
    }
    if state.is_main_process:
        tokenizer = AutoTokenizer.from_pretrained(plan.model)
        report = render_report(
            results, entries, lambda ids: tokenizer.decode(ids, skip_special_tokens=True)
        )
        (folder / "results.json").write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
        (folder / "report.html").write_text(report, encoding="utf-8")
        (folder / "plot.svg").write_text(render_plot(results), encoding="utf-8")
    return results


def _name(data: str | os.PathLike[str]) -> str:
    """Results get shared, so a local file is named without the folders above it."""
    return Path(data).name if Path(data).exists() else str(data)
