"""The figures as tables of text, for the terminal, the report and the model card."""

from typing import NamedTuple

from hf_ahsd.evaluation.results.file import FEWEST_EXAMPLES, PLAIN, TOO_FEW, is_greedy_choice
from hf_ahsd.evaluation.results.verdict import is_untried
from hf_ahsd.support.aliases import Json


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]

    def __str__(self) -> str:
        lines = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        padded = ("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
        return "\n".join([self.title, *padded])


def build_tables(results: Json) -> list[Table]:
    overall, categories = results["overall"], results["by_category"]
    tables = [
        Table(
            "Speed, prefill included",
            ["", "tokens/s", "against plain [95%]", "first token", "tokens/pass", "peak memory"],
            [[_label(name, figures), *_speed_cells(figures)] for name, figures in overall.items()],
        ),
        Table(
            "Distance from the target, recounted from the text (plain shows the rounding floor)",
            ["", "identical", "divergence", "regret", "budget spent", "bypassed"],
            [[name, *_distance_cells(figures)] for name, figures in overall.items()],
        ),
        Table(
            "Quality",
            ["", "measure", "value", "against plain [95%]", "verdict"],
            [
                [
                    name,
                    key if figure.get("higher_is_better", True) else f"{key} (lower is better)",
                    f"{figure['value']:.4g}",
                    *(["", ""] if name == PLAIN else _difference(figure)),
                ]
                for key in ["perplexity", *overall[PLAIN]["tasks"]]
                for name, figures in overall.items()
                if (figure := figures["tasks"].get(key) or figures.get(key))
            ],
        ),
    ]
    if not is_greedy_choice(results):
        _, header, rows = tables[1]
        header, *rows = ([line[0], *line[-2:]] for line in (header, *rows))
        tables[1] = Table("Distance from the target's own choices, by AHSD's count", header, rows)
    if len(categories) > 1:
        rows = [
            [name, *(_speedup(each[name]["speedup"]) for each in categories.values())]
            for name in overall
        ]
        tables.insert(1, Table("Speed against plain, by category", ["", *categories], rows))
    return tables


def build_opening(results: Json) -> list[str]:
    """The recommendation, and the result of the check if one was asked for."""
    if (check := results["check"]) is None:
        return [results["recommendation"]]
    limit = f"a quality loss of at most {100 * check['limit']:g}%"
    limit += " over the whole interval" * check["strict"]
    outcome = (
        f"FAIL for {limit}: {' '.join(check['failures'])}"
        if check["failures"]
        else f"PASS for {limit}."
    )
    return [results["recommendation"], outcome]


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


def _label(name: str, figures: Json) -> str:
    return f"{name} (AHSD did not run)" if figures["fallback"] else name


def _speedup(ratio: float) -> str:
    return f"{ratio:.2f}x" + (" slower" if round(ratio, 2) < 1 else "")


def _speed_cells(figures: Json) -> list[str]:
    rate, peak = figures["tokens_per_second"], figures["peak_bytes"]
    per_pass = figures["tokens_per_target_pass"]
    low, high = (1 + end / rate["plain"] for end in rate["interval"])
    return [
        f"{rate['value']:.2f}",
        _speedup(figures["speedup"]) + (f" [{low:.2f}, {high:.2f}]" if low != high else ""),
        f"{figures['first_token_seconds']['value']:.2f} s",
        f"{per_pass:.2f}" if per_pass else "-",
        f"{peak / 2**30:.2f} GiB" if peak else "-",
    ]


def _distance_cells(figures: Json) -> list[str]:
    def with_interval(key: str, style: str) -> str:
        low, high = figures[key]["interval"]
        interval = f" [{low:+{style}}, {high:+{style}}]" if low or high else ""
        return f"{figures[key]['value']:{style}}{interval}"

    return [
        f"{figures['identical']['value']:.0%}",
        with_interval("divergence", ".2%"),
        with_interval("regret", ".4f"),
        f"{figures['budget_spent']:.2%}",
        f"{figures['bypassed']:.1%}",
    ]


def _difference(figure: Json) -> list[str]:
    low, high = figure["interval"]
    return [
        f"{figure['value'] - figure['plain']:+.3g} [{low:+.3g}, {high:+.3g}]",
        figure["verdict"],
    ]
