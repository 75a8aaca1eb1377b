"""The two questions that an evaluation answers, with their answers in plain sentences."""

from collections import Counter
from statistics import median
from typing import NamedTuple

from hf_ahsd.config import PRECISIONS
from hf_ahsd.evaluation.results.comparisons import Comparison, Estimate, with_budget, without_budget
from hf_ahsd.evaluation.results.file import EXACT, PLAIN, TOO_FEW, is_greedy_choice
from hf_ahsd.evaluation.results.verdict import is_untried
from hf_ahsd.support.aliases import Json

_MOST_BUDGETS = 3  # in sentences; the table has them all
_WIDEST_TIE = 0.5  # nats; 16 bits round a usual logit by up to an eighth


class Question(NamedTuple):
    text: str
    answers: list[str]


def build_questions(results: Json) -> tuple[Question, Question]:
    return (
        Question("What does exact mode gain over plain decoding?", _on_exact_mode(results)),
        Question("What does each budget gain and lose against exact mode?", _on_budgets(results)),
    )


def build_advice(results: Json) -> list[str]:
    """The recommendation, and the result of the check if one was asked for."""
    advice = list(filter(None, [results.get("recommendation")]))
    if (check := results.get("check")) is None:
        return advice
    limit = f"a quality loss of at most {100 * check['limit']:g}%"
    limit += " over the whole interval" * check["strict"]
    failures = " ".join(check["failures"])
    return [*advice, f"FAIL for {limit}: {failures}" if failures else f"PASS for {limit}."]


def _on_exact_mode(results: Json) -> list[str]:
    exact = next((each for each in without_budget(results) if each.name == EXACT), None)
    if exact is None:
        return ["Exact mode was not measured. Add 0 to the budgets."]
    if fallback := exact.figures["fallback"]:
        return [f"Nothing: AHSD did not run, because {fallback}."]
    rate = exact.against["tokens_per_second"]
    rates = f"{rate['value']:.1f} tokens a second, against {rate['plain']:.1f}"
    return [f"Exact mode runs at {_speed(exact)}: {rates}.", _on_outputs(results, exact.figures)]


def _on_outputs(results: Json, figures: Json) -> str:
    if results["settings"].get("temperature"):
        return "It samples from the same distribution, though with other random numbers."
    count = results["examples"]
    if (same := round(figures["identical"]["value"] * count)) == count:
        return f"All {count} outputs are the same as plain decoding's."
    text = f"{same} of {count} outputs are the same as plain decoding's."
    if not (partings := figures.get("partings")) or not is_greedy_choice(results):
        return text
    gaps, sides = [x["gap"] for x in partings], Counter(x["recount_prefers"] for x in partings)
    dtype = results["hardware"]["dtype"]
    cause = f"at a near tie that rounding in {dtype} decides"
    if max(gaps) > _WIDEST_TIE and dtype not in PRECISIONS:
        cause = "by gaps of which some are wider than rounding would explain"
    return (
        f"{text} Each of the others parts from it {cause}: the two tokens lie a median of "
        f"{median(gaps):.2g} nats apart, and at most {max(gaps):.2g}. A recount prefers exact "
        f"mode's token in {sides[EXACT]} of them, plain decoding's in {sides[PLAIN]}, and neither "
        f"in {sides[None]}."
    )


def _on_budgets(results: Json) -> list[str]:
    budgets = [each for each in with_budget(results) if not each.figures.get("ablation")]
    if not budgets:
        return ["No budget was measured."]
    answers = [_on_budget(each, is_greedy_choice(results)) for each in budgets[:_MOST_BUDGETS]]
    if more := len(budgets) - len(answers):
        answers.append(f"The table has {more} more.")
    return answers


def _on_budget(budget: Comparison, has_recount: bool) -> str:
    name, figures = budget.name, budget.figures
    if figures["fallback"] or is_untried(figures):
        reason = figures["fallback"] or figures["draft_unused"] or "no draft pass ran"
        return f"{name} was not tried, because {reason}."
    share = figures["divergence"]["value"] if has_recount else figures["budget_spent"]
    key, measure = next(iter(budget.measures.items()))
    change = f"goes from {measure['plain']:.4g} to {measure['value']:.4g}"
    sureness = {
        "better": "which is better",
        "worse": "which is worse",
        "not tested": "which was not tested",
    }.get(measure["verdict"], "which this sample cannot tell from no change")
    outcome = (
        f"stays at {measure['value']:.4g}"
        if measure["value"] == measure["plain"]
        else f"{change}, {sureness}"
    )
    loss = f"{share:.1%} of its tokens are not the target's choice. Its {key} {outcome}."
    return f"{name} runs at {_speed(budget)}. {loss}"


def _speed(comparison: Comparison) -> str:
    ratio: Estimate = comparison.speed
    baseline = {PLAIN: "plain decoding", EXACT: "exact mode"}.get(
        comparison.baseline, comparison.baseline
    )
    text = f"{ratio.value:.2f}x the speed of {baseline}"
    if comparison.against["tokens_per_second"]["verdict"] == TOO_FEW or not ratio.interval:
        return f"{text} (a rough figure)"
    return f"{text} (95% interval {ratio.interval[0]:.2f} to {ratio.interval[1]:.2f})"
