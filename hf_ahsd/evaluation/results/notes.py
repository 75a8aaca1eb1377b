"""What a reader has to know about how a run went."""

from hf_ahsd.evaluation.results.file import FEWEST_EXAMPLES, PLAIN, TOO_FEW
from hf_ahsd.evaluation.results.verdict import is_untried
from hf_ahsd.support.aliases import Json


def build_notes(results: Json) -> list[str]:
    notes = [f"{results['examples']} examples ran."]
    if results["failed"]:
        notes.append(f"{results['failed']} could not: examples.jsonl gives each cause.")
    if 0 < (unscored := results.get("without_reference", 0)) < results["examples"]:
        notes.append(f"{unscored} have no reference, and so no score against one.")
    if results["examples"] < FEWEST_EXAMPLES:
        notes.append(f"The sample is too small to tell differences: use {FEWEST_EXAMPLES} or more.")
    elif results["overall"][PLAIN]["tokens_per_second"]["verdict"] == TOO_FEW:
        notes.append(f"Fewer than {FEWEST_EXAMPLES} batches were timed, so speeds are rough.")
    for name, figures in results["overall"].items():
        if figures["fallback"]:
            notes.append(f"{name} was decoded by transformers, because {figures['fallback']}.")
        elif figures["budget"] and (undrafted := figures.get("undrafted")):
            where = "" if is_untried(figures) else f" on {undrafted} examples"
            reason = figures["draft_unused"] or "no draft pass ran"
            notes.append(f"The budget of {name} was not tried{where}, because {reason}.")
    for part in ("gate", "candidate_generator"):
        if own := results["settings"].get(part):
            notes.append(f"Each budget ran with the {part.replace('_', ' ')} {own}.")
    if apart := [name for name, each in results["overall"].items() if each.get("timed_apart")]:
        notes.append(
            f"Added later, and so not timed in turn with plain decoding: {', '.join(apart)}. "
            "Their speeds are less sure than the intervals say."
        )
    notes += _notes_on_missing_scores(results)
    natives = (figures for figures in results["overall"].values() if not figures["fallback"])
    for reason in dict.fromkeys(filter(None, (each.get("core_unused") for each in natives))):
        notes.append(f"The core forward was not used, because {reason}.")
    if cut := {k: each["cut_off"] for k, each in results["overall"].items() if each.get("cut_off")}:
        counts = ", ".join(f"{count} of {name}" for name, count in cut.items())
        if len(cut) == len(results["overall"]):
            least, most = min(cut.values()), max(cut.values())
            counts = f"{f'{least} to ' * (least < most)}{most} of each contender"
        limit = results["settings"]["max_new_tokens"]
        notes.append(f"Outputs were cut off at {limit} new tokens: {counts}.")
    return notes


def _notes_on_missing_scores(results: Json) -> list[str]:
    expected = results["examples"] - results.get("without_reference", 0)
    fewest: dict[str, int] = {}
    for figures in results["overall"].values():
        for key, figure in figures["tasks"].items():
            fewest[key] = min(fewest.get(key, expected), figure.get("examples", expected))
    return [
        f"{key} was no number on some outputs, so it compares as few as {count} examples."
        for key, count in fewest.items()
        if count < expected
    ]
