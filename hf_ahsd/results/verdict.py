"""What the figures come to: whether a limit on the loss holds, and which setting to use."""

from typing import Any

from hf_ahsd.results.file import FEWEST_EXAMPLES, TOO_FEW

Figures = dict[str, Any]

WORTHWHILE_SPEEDUP = 1.05
_USUAL_LIMIT = 0.01  # on the loss of a recommended setting, if none is given


def worst_loss(figures: Figures) -> float:
    """The largest relative loss that the intervals leave open."""
    measures = (figures["perplexity"], *figures["tasks"].values())
    return max(each["worst_loss"] for each in measures)


def is_untried(figures: Figures) -> bool:
    """Only a draft's tokens spend a budget, so without any a lossy setting decodes exactly."""
    return bool(figures["budget"]) and figures.get("undrafted") == figures["examples"]


def failures(results: dict[str, Any], limit: float, strict: bool) -> list[str]:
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
    """Whether a lossy setting is faster than exact mode by more than noise, and in fewer passes."""
    gain = figures["against_exact"]
    return gain is not None and gain["verdict"] == "better" and gain["saves_passes"]


def recommendation(results: dict[str, Any], limit: float | None = None) -> str:
    ours = {name: each for name, each in results["overall"].items() if each["setting"]}
    if not (ran := {name: each for name, each in ours.items() if not each["fallback"]}):
        return f"AHSD never ran, because {next(iter(ours.values()))['fallback']}."

    def is_sound(figures: Figures) -> bool:
        if not figures["is_lossy"]:
            return True  # what it seems to lose is rounding, or the luck of the draw
        verdicts = [each["verdict"] for each in (figures["perplexity"], *figures["tasks"].values())]
        is_within = figures["quality_loss"] <= (_USUAL_LIMIT if limit is None else limit)
        pays = figures["budget"] == 0 or figures["against_exact"] is None or shows_gain(figures)
        pays &= not is_untried(figures)
        is_within &= limit is None or not _is_at_the_floor(figures)
        return pays and is_within and (limit is not None or "worse" not in verdicts)

    if not (sound := [name for name, figures in ran.items() if is_sound(figures)]):
        return (
            "Use none of these budgets: none shows a gain within the limit. Try max_divergence=0."
        )
    figures = ran[max(sound, key=lambda each: ran[each]["speedup"])]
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
