"""Finds the fastest budget that keeps quality, and confirms it on prompts it has not seen."""

import dataclasses
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tqdm.auto import tqdm

from hf_ahsd.config import (
    AUTO_DRAFT,
    MTP_DRAFT,
    NO_DRAFT,
    SELF_DRAFT,
    Divergence,
    divergence_text,
    looseness,
)
from hf_ahsd.engine.sequence.estimator import AcceptanceEstimator
from hf_ahsd.evaluation import environment
from hf_ahsd.evaluation.contenders import choose_contenders
from hf_ahsd.evaluation.metrics import TaskScorer
from hf_ahsd.evaluation.plan import Plan
from hf_ahsd.evaluation.ranking import rank_drafts, write_texts
from hf_ahsd.evaluation.results.file import PLAIN
from hf_ahsd.evaluation.results.verdict import (
    WORTHWHILE_SPEEDUP,
    bounds_loss,
    shows_gain,
    why_unproven,
)
from hf_ahsd.evaluation.summary import summarize
from hf_ahsd.evaluation.timing import measure_costs
from hf_ahsd.evaluation.trial import Trial
from hf_ahsd.executor.model.info import model_info
from hf_ahsd.executor.profile import Profile
from hf_ahsd.executor.recount import recount
from hf_ahsd.io.data.examples import Example
from hf_ahsd.io.loading.pair import Pair, plain_settings
from hf_ahsd.io.runs.entries import Entry
from hf_ahsd.kernels.timings.machine import forget_measurements
from hf_ahsd.support.aliases import Json
from hf_ahsd.support.model_kinds import unwrap

_RANKED_TEXTS = 8
_FEWEST_PROMPTS = 4

Figures = dict[Divergence, dict[str, Any]]


def calibrate(plan: Plan, max_quality_loss: float, drafts: Sequence[str]) -> Profile:
    """Measures a profile. With several `drafts`, or with `auto`, the best is found first."""
    examples = [item for item in enumerate(plan.examples()) if not item[1].error]
    if len(examples) < _FEWEST_PROMPTS:
        raise ValueError(f"Calibration needs {_FEWEST_PROMPTS} prompts or more: {len(examples)}.")
    scorer = plan.scorer([example for _, example in examples])
    random.Random(0).shuffle(examples)

    forget_measurements()  # so that kernels are chosen, and estimates made, from fresh timings
    race: Json = {"ranking": []}
    is_race = len(drafts) > 1 or AUTO_DRAFT in drafts
    pair = Pair.load(dataclasses.replace(plan, draft=None) if is_race else plan)
    if is_race:
        with plain_settings(pair):
            batches, _ = Trial(pair, scorer).prepare(examples[:_RANKED_TEXTS], batch_size=1)
            if not (cases := [case for [case] in batches]):
                raise ValueError("None of the sampled prompts fits the model's context.")
            texts = write_texts(pair, [case.prompt for case in cases])
            ranking = rank_drafts(pair, drafts, texts, measure_costs(pair).target)
        winner = ranking[0].draft
        race = {"ranking": ranking, "winner": _from_anywhere(winner)}
        plan = dataclasses.replace(plan, draft=winner)
        pair = pair.with_draft(plan.draft)
    with plain_settings(pair):
        profile = _tune(plan, pair, scorer, examples, max_quality_loss)
    return dataclasses.replace(profile, about=profile.about | race)


def _from_anywhere(draft: str) -> str:
    """The draft's name as it holds in any working directory."""
    is_path = draft not in (NO_DRAFT, SELF_DRAFT, MTP_DRAFT) and Path(draft).exists()
    return str(Path(draft).absolute()) if is_path else draft


def _tune(
    plan: Plan,
    pair: Pair,
    scorer: TaskScorer,
    examples: list[tuple[int, Example]],
    max_quality_loss: float,
) -> Profile:
    tuning, held_out = examples[::2], examples[1::2]
    trial, lower_is_better = Trial(pair, scorer), scorer.lower_is_better
    profile = Profile(measure_costs(pair), 0, AcceptanceEstimator().acceptance)

    def run(numbered: Any, budgets: Sequence[Divergence]) -> tuple[Figures, list[Entry]]:
        contenders = choose_contenders(budgets, (), True, profile, plan.base_method())
        batches, failures = trial.prepare(numbered, plan.batch_size)
        entries = [e for each in tqdm(batches, unit="batch") for e in trial.run(contenders, each)]
        overall = summarize(entries + failures, contenders, lower_is_better)["overall"]
        return {budget: overall[f"ahsd {divergence_text(budget)}"] for budget in budgets}, entries

    tuned, entries = run(tuning, sorted({0, *plan.max_divergence}, key=looseness))
    if reason := tuned[0]["fallback"]:
        raise ValueError(f"AHSD cannot run this pair, because {reason}.")
    draft = None if plan.temperature else pair.source.writer(unwrap(pair.model))
    if draft is not None:
        texts = [(pair.encode(e["prompt"]), e["outputs"][PLAIN]["tokens"]) for e in entries]
        regrets = [
            regret
            for prompt, output in texts
            if len(prompt) + len(output) <= model_info(draft).context
            and max(prompt + output) < model_info(draft).vocabulary
            for regret in recount(draft, prompt, [output])[0].regrets
        ]
        if regrets:
            profile = dataclasses.replace(profile, acceptance=regrets.count(0) / len(regrets))

    choice = choose_budget(tuned, lambda b: run(held_out, [b])[0][b], max_quality_loss)
    about = {
        "model": plan.model,
        "draft": plan.draft,
        "target_precision": plan.target_precision,
        **environment.described(pair.model),
        "max_regret": plan.max_regret,
        "max_quality_loss": max_quality_loss,
        "tuning": {
            divergence_text(budget): _headline(figures) for budget, figures in tuned.items()
        },
        "confirmation": _headline(choice.confirmed),
        "passed_over": choice.passed_over,
        "worth_using": choice.confirmed["speedup"] >= WORTHWHILE_SPEEDUP,
    }
    return dataclasses.replace(profile, max_divergence=choice.budget, about=about)


class BudgetChoice(NamedTuple):
    budget: Divergence
    #: Its figures on the prompts that were held out.
    confirmed: Json
    #: Why each faster budget was not taken, if only the sample's size was against it.
    passed_over: list[str]


def choose_budget(
    tuned: Figures, confirm: Callable[[Divergence], Json], max_quality_loss: float
) -> BudgetChoice:
    """The fastest budget that clearly gains, and whose loss the held-out prompts bound."""
    within = [
        budget
        for budget, figures in tuned.items()
        if budget == 0
        or (
            figures["quality_loss"] <= max_quality_loss
            and figures["speedup"] >= WORTHWHILE_SPEEDUP
            and shows_gain(figures)
        )
    ]
    passed_over: list[str] = []
    while True:
        budget = max(within, key=lambda each: tuned[each]["speedup"])
        figures = confirm(budget)
        if budget == 0 or bounds_loss(figures, max_quality_loss):  # exact mode loses only rounding
            return BudgetChoice(budget, figures, passed_over)
        if figures["quality_loss"] <= max_quality_loss:
            passed_over.append(
                f"max_divergence={divergence_text(budget)} is faster, but "
                f"{why_unproven(figures, max_quality_loss)} Half of the prompts count."
            )
        within = [each for each in within if looseness(each) < looseness(budget)]


def _headline(figures: Json) -> dict[str, float]:
    return {key: figures[key] for key in ("examples", "speedup", "quality_loss")}
