"""Finds the fastest budget that keeps quality, and confirms it on prompts it has not seen."""

import dataclasses
import random
from collections.abc import Callable, Sequence
from typing import Any

from tqdm.auto import tqdm

from hf_ahsd.data.journal import Entry
from hf_ahsd.data.reader import Example
from hf_ahsd.evaluation import environment
from hf_ahsd.evaluation.contenders import choose_contenders
from hf_ahsd.evaluation.plan import Plan
from hf_ahsd.evaluation.recount import recount
from hf_ahsd.evaluation.summary import summarize
from hf_ahsd.evaluation.timing import measure_costs
from hf_ahsd.evaluation.trial import Trial
from hf_ahsd.method.trust import DraftTrust
from hf_ahsd.models.draft import kept_int8_copy
from hf_ahsd.models.machine import forget_measurements
from hf_ahsd.models.traits import read_traits
from hf_ahsd.profile import Profile
from hf_ahsd.results.file import PLAIN

WORTHWHILE_SPEEDUP = 1.05
_FEWEST_PROMPTS = 4

Figures = dict[float, dict[str, Any]]


def calibrate(plan: Plan, max_quality_loss: float) -> Profile:
    examples = [item for item in enumerate(plan.examples()) if not item[1].error]
    if len(examples) < _FEWEST_PROMPTS:
        raise ValueError(
            f"Calibration needs {_FEWEST_PROMPTS} prompts or more, and has {len(examples)}."
        )
    scorer = plan.scorer([example for _, example in examples])
    random.Random(0).shuffle(examples)
    tuning, held_out = examples[::2], examples[1::2]

    forget_measurements()  # so that kernels are chosen, and estimates made, from fresh timings
    pair = plan.load_pair()
    profile = Profile(measure_costs(pair), 0, DraftTrust().acceptance)
    trial = Trial(pair, scorer, plan.max_new_tokens)

    def run(
        numbered: Sequence[tuple[int, Example]], budgets: Sequence[float]
    ) -> tuple[Figures, list[Entry]]:
        contenders = choose_contenders(budgets, (), True, profile, plan.max_regret)
        batches, failures = trial.prepare(numbered, plan.batch_size)
        entries = [
            entry for batch in tqdm(batches, unit="batch") for entry in trial.run(contenders, batch)
        ]
        overall = summarize(entries + failures)["overall"]
        return {
            b: overall[each.name] for b, each in zip(budgets, contenders[1:], strict=True)
        }, entries

    tuned, entries = run(tuning, sorted({0, *plan.max_divergence}))
    draft = pair.second_model or kept_int8_copy(pair.model)
    room = read_traits(draft).context
    texts = [(pair.encode(entry["prompt"]), entry["outputs"][PLAIN]["tokens"]) for entry in entries]
    regrets = [
        regret
        for prompt, output in texts
        if len(prompt) + len(output) <= room and pair.draft_tokenizer is None
        for regret in recount(draft, prompt, [output])[0].regrets
    ]
    if regrets:
        profile = dataclasses.replace(profile, acceptance=regrets.count(0) / len(regrets))

    budget, confirmed = choose_budget(
        tuned, lambda budget: run(held_out, [budget])[0][budget], max_quality_loss
    )
    about = {
        "model": plan.model,
        "draft": plan.draft,
        "target_precision": plan.target_precision,
        "versions": environment.versions(),
        "hardware": environment.hardware(pair.model),
        "max_regret": plan.max_regret,
        "max_quality_loss": max_quality_loss,
        "tuning": {f"{budget:g}": _headline(figures) for budget, figures in tuned.items()},
        "confirmation": _headline(confirmed),
        "worth_using": confirmed["speedup"] >= WORTHWHILE_SPEEDUP,
    }
    return dataclasses.replace(profile, max_divergence=budget, about=about)


def choose_budget(
    tuned: Figures, confirm: Callable[[float], dict[str, Any]], max_quality_loss: float
) -> tuple[float, dict[str, Any]]:
    """The fastest budget that holds twice. Exact mode always does: what it loses is rounding."""
    within = [
        b for b, figures in tuned.items() if b == 0 or figures["quality_loss"] <= max_quality_loss
    ]
    while True:
        budget = max(within, key=lambda each: tuned[each]["speedup"])
        figures = confirm(budget)
        if budget == 0 or figures["quality_loss"] <= max_quality_loss:
            return budget, figures
        within = [smaller for smaller in within if smaller < budget]


def _headline(figures: dict[str, Any]) -> dict[str, float]:
    return {key: figures[key] for key in ("examples", "speedup", "quality_loss")}
