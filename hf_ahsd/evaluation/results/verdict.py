"""What the figures come to: whether a limit on the loss holds, and which setting to use."""

import math
from typing import Any

from hf_ahsd.evaluation.results.file import FEWEST_EXAMPLES, TOO_FEW
from hf_ahsd.support.aliases import Json

Figures = dict[str, Any]

#: Half the width of a 95% interval, in standard errors.
Z_95 = 1.96
WORTHWHILE_SPEEDUP = 1.05
#: Of exact mode's target passes. Fewer would buy a gain that noise can feign, with a real loss.
_WORTHWHILE_SAVING = 0.05
_USUAL_LIMIT = 0.01  # on the loss of a recommended setting, if none is given


def worst_loss(figures: Figures) -> float:
    """The largest relative loss that the intervals leave open."""
    measures = (figures["perplexity"], *figures["tasks"].values())
    return max(each["worst_loss"] for each in measures)


def is_untried(figures: Figures) -> bool:
    """Only a draft's tokens spend a budget, so without any a lossy setting decodes exactly."""
    return bool(figures["budget"]) and figures.get("undrafted") == figures["examples"]


def failures(results: Json, limit: float, strict: bool) -> list[str]:
    """Why the limit is not met, for each AHSD setting that misses it."""
    found = []
    for name, figures in results["overall"].items():
        if figures["budget"] is None:
            continue
        if figures["fallback"]:
            found.append(f"{name} says nothing about AHSD, which never ran: {figures['fallback']}.")
        elif is_untried(figures) and results["settings"]["draft"]:
            found.append(f"The budget of {name} was not tried, since the draft never ran.")
        elif _is_at_the_floor(figures) and figures["is_lossy"]:
            found.append(f"{name} cannot be checked, since plain decoding scores 0 on the task.")
        elif figures["quality_loss"] > limit:
            found.append(f"{name} loses {figures['quality_loss']:.2%}.")
        elif strict and figures["examples"] < FEWEST_EXAMPLES:
            found.append(f"{name} has too few examples for an interval.")
        elif strict and worst_loss(figures) > limit:
            found.append(f"{name} may lose up to {worst_loss(figures):.1%}: use more examples.")
    return found


def shows_gain(figures: Figures) -> bool:
    """Whether a budget saves a real share of exact mode's passes, and is faster beyond noise."""
    gain = figures["against_exact"]
    if gain is None or is_untried(figures):
        return False
    return gain["verdict"] == "better" and gain["saved_passes"] >= _WORTHWHILE_SAVING


def bounds_loss(figures: Figures, limit: float) -> bool:
    """Whether the sample rules out a loss above the limit."""
    return figures["examples"] >= FEWEST_EXAMPLES and worst_loss(figures) <= limit


def examples_needed(figures: Figures, limit: float) -> int | None:
    """About how many would bound the loss, if they were like these. None if no number would."""
    needed = [FEWEST_EXAMPLES, figures["examples"] + 1]
    for each in (figures["perplexity"], *figures["tasks"].values()):
        if each["worst_loss"] <= limit:
            continue
        if (room := limit - max(each["loss"], 0)) <= 0:
            return None
        needed.append(_samples_for_margin(room, each["deviation"], each["unseen_change"]))
    step = 10 ** max(len(str(int(max(needed)))) - 2, 0)  # two digits are all that can be told
    return math.ceil(max(needed) / step) * step


def why_unproven(figures: Figures, limit: float) -> str:
    """A sentence on a setting whose loss the sample does not bound."""
    text = f"{figures['examples']} examples cannot bound its loss at {100 * limit:g}%."
    needed = examples_needed(figures, limit)
    return text if needed is None else f"{text} That would take about {needed:,}."


def recommendation(results: Json, limit: float | None = None) -> str:
    ours = [each for each in results["overall"].values() if each["setting"]]
    if not (ran := [each for each in ours if not each["fallback"]]):
        return f"AHSD never ran, because {ours[0]['fallback']}."
    most_loss = _USUAL_LIMIT if limit is None else limit

    def is_promising(figures: Figures) -> bool:
        if not figures["is_lossy"]:
            return True  # what it seems to lose is rounding, or the luck of the draw
        verdicts = [each["verdict"] for each in (figures["perplexity"], *figures["tasks"].values())]
        pays = figures["budget"] == 0 or shows_gain(figures)
        is_within = figures["quality_loss"] <= most_loss and not _is_at_the_floor(figures)
        return pays and is_within and (limit is not None or "worse" not in verdicts)

    fastest_first = sorted(filter(is_promising, ran), key=lambda each: -each["speedup"])
    sound = [each for each in fastest_first if not each["is_lossy"] or bounds_loss(each, most_loss)]
    advice = "Use none of these budgets: none shows a gain within the limit. Try max_divergence=0."
    if sound:
        advice = _advice_on(sound[0])
    if fastest_first[:1] != sound[:1]:
        fastest = fastest_first[0]
        advice += (
            f" {fastest['setting']} runs at {fastest['speedup']:.2f}x, but "
            f"{why_unproven(fastest, most_loss)}"
        )
    return advice


def _advice_on(figures: Figures) -> str:
    rate, count = figures["tokens_per_second"], figures["examples"]
    low, high = (1 + end / rate["plain"] for end in rate["interval"])
    speed = f"{figures['speedup']:.2f}x the speed of plain decoding"
    speed += "" if rate["verdict"] == TOO_FEW else f" (95% interval {low:.2f} to {high:.2f})"
    sureness = f"on {count} examples"
    sureness += ", too few timings to be sure" if rate["verdict"] == TOO_FEW else ""
    setting = figures["setting"]
    if figures["speedup"] < WORTHWHILE_SPEEDUP:
        return f"Keep plain decoding: the best setting, {setting}, runs at {speed}, {sureness}."
    loss = f"a quality loss of {max(figures['quality_loss'], 0):.1%}"
    if count >= FEWEST_EXAMPLES and worst_loss(figures) > 0:
        loss += f" (the sample cannot rule out {worst_loss(figures):.1%})"
    if figures["identical"]["value"] == 1 and figures["budget"] == 0:
        loss = "the very same outputs"
    return f"Use {setting}: {speed}, with {loss}, {sureness}."


def _is_at_the_floor(figures: Figures) -> bool:
    """Whether plain decoding has no score to lose."""
    tasks = figures["tasks"].values()
    return bool(tasks) and all(each["higher_is_better"] and not each["plain"] for each in tasks)


def _samples_for_margin(margin: float, deviation: float, unseen_change: float) -> float:
    """About how many it takes for `interval_of_rare_changes` to be no wider on either side."""
    noise = (Z_95 * deviation / margin) ** 2
    return (noise + math.hypot(noise, 2 * Z_95**2 * unseen_change / margin)) / 2
