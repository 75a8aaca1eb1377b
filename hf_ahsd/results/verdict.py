"""What the figures come to: whether a limit on the loss holds, and which setting to use."""

from typing import Any

from hf_ahsd.results.file import FEWEST_EXAMPLES, TOO_FEW

Figures = dict[str, Any]

WORTHWHILE_SPEEDUP = 1.05
_USUAL_LIMIT = 0.01  # on the loss of a recommended setting, if none is given
_ERROR_RATES = ("wer", "cer", "ter", "character")  # among `evaluate`'s own metrics
_TWIN_FLAGS = {"int8": "an int8 target", "int4": "an int4 target", "packed": "packed weights"}


def budget_of(name: str) -> float | None:
    """Of an AHSD contender, and None for any other."""
    words = name.split()
    return float(words[1]) if words[0] == "ahsd" else None


def is_higher_better(score: str) -> bool:
    return score.partition(".")[0] not in _ERROR_RATES


def worst_loss(figures: Figures) -> float:
    """The largest relative loss that the intervals leave open."""
    measures = (figures["perplexity"], *figures["tasks"].values())
    return max(each["worst_loss"] for each in measures)


def is_untried(name: str, figures: Figures) -> bool:
    """Only a draft's tokens spend a budget, so without any a lossy setting decodes exactly."""
    return bool(budget_of(name)) and figures.get("undrafted") == figures["examples"]


def failures(results: dict[str, Any], limit: float, strict: bool) -> list[str]:
    """Why the limit is not met, for each AHSD setting that misses it."""
    found = []
    for name, figures in results["overall"].items():
        if budget_of(name) is None:
            continue
        if figures["fallback"]:
            found.append(f"{name} says nothing about AHSD, which never ran: {figures['fallback']}.")
        elif is_untried(name, figures) and results["settings"]["draft"]:
            found.append(f"The budget of {name} was not tried, since the draft never ran.")
        elif _is_at_the_floor(figures) and _is_lossy(name):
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
    ours = {name: each for name, each in results["overall"].items() if _is_a_setting(name)}
    if not (ran := {name: each for name, each in ours.items() if not each["fallback"]}):
        return f"AHSD never ran, because {next(iter(ours.values()))['fallback']}."

    def is_sound(name: str, figures: Figures) -> bool:
        if not _is_lossy(name):
            return True  # what it seems to lose is rounding, or the luck of the draw
        verdicts = [each["verdict"] for each in (figures["perplexity"], *figures["tasks"].values())]
        is_within = figures["quality_loss"] <= (_USUAL_LIMIT if limit is None else limit)
        pays = budget_of(name) == 0 or figures["against_exact"] is None or shows_gain(figures)
        pays &= not is_untried(name, figures)
        is_within &= limit is None or not _is_at_the_floor(figures)
        return pays and is_within and (limit is not None or "worse" not in verdicts)

    if not (sound := [name for name, figures in ran.items() if is_sound(name, figures)]):
        return (
            "Use none of these budgets: none shows a gain within the limit. Try max_divergence=0."
        )
    figures = ran[name := max(sound, key=lambda each: ran[each]["speedup"])]
    rate, count = figures["tokens_per_second"], figures["examples"]
    low, high = (1 + end / rate["plain"] for end in rate["interval"])
    speed = f"{figures['speedup']:.2f}x the speed of plain decoding"
    speed += "" if rate["verdict"] == TOO_FEW else f" (95% interval {low:.2f} to {high:.2f})"
    sureness = f"on {count} examples"
    sureness += ", too few timings to be sure" if rate["verdict"] == TOO_FEW else ""
    setting = f"max_divergence={budget_of(name):g}"
    setting += "".join(f" with {_TWIN_FLAGS[word]}" for word in name.split()[2:])
    if figures["speedup"] < WORTHWHILE_SPEEDUP:
        return f"Keep plain decoding: the best setting, {setting}, runs at {speed}, {sureness}."
    loss = f"a quality loss of {max(figures['quality_loss'], 0):.1%}"
    if count >= FEWEST_EXAMPLES and worst_loss(figures) > 0:
        loss += f" (the sample cannot rule out {worst_loss(figures):.1%})"
    if figures["identical"]["value"] == 1 and budget_of(name) == 0:
        loss = "the very same outputs"
    return f"Use {setting}: {speed}, with {loss}, {sureness}."


def _is_lossy(name: str) -> bool:
    return bool(budget_of(name)) or "int8" in name or "int4" in name


def _is_at_the_floor(figures: Figures) -> bool:
    """Whether plain decoding has no score to lose."""
    tasks = figures["tasks"]
    return bool(tasks) and all(is_higher_better(k) and not tasks[k]["plain"] for k in tasks)


def _is_a_setting(name: str) -> bool:
    """Ablations are there to be looked at."""
    return budget_of(name) is not None and set(name.split()[2:]) <= _TWIN_FLAGS.keys()
