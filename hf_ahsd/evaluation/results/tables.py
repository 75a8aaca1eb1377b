"""The figures as tables of text, for the terminal, the report and the model card."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from hf_ahsd.evaluation.results.ablations import ABLATIONS
from hf_ahsd.evaluation.results.comparisons import (
    Comparison,
    difference,
    own_value,
    speed_ratio,
    with_budget,
    without_budget,
)
from hf_ahsd.evaluation.results.file import EXACT, PLAIN, is_greedy_choice
from hf_ahsd.support.aliases import Json

LEGEND = (
    f'"{EXACT}" is exact mode, and "ahsd 0.02" means max_divergence=0.02. Each bracket is the 95% '
    "interval of the number before it. Speeds include the reading of the prompt."
)
_ORIGINS = {
    "bypassed": "bypassed",
    "accepted": "verified",
    "relaxed": "near-ties",
    "corrected": "corrected",
    "decoded": "not guessed",
}


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]

    @classmethod
    def of(cls, title: str, header: list[str], rows: Iterable[list[str]]) -> "Table":
        """Rows that say the same are merged. The first cell of each is its name."""
        names = defaultdict(list)
        for name, *cells in rows:
            names[tuple(cells)].append(name)
        return cls(title, ["", *header], [[", ".join(own), *cells] for cells, own in names.items()])

    def __str__(self) -> str:
        lines = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        padded = ("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
        return "\n".join([self.title, *padded])


def main_tables(results: Json) -> list[Table]:
    """One for each question, and then the quality. Those with no rows are left out."""
    tables = exact_table(results), budget_table(results), quality_table(results)
    return [each for each in tables if each.rows]


def detail_tables(results: Json) -> list[Table]:
    builders = (
        origin_table,
        bucket_table,
        ablation_table,
        distance_table,
        cost_table,
        category_table,
    )
    return [table for build in builders if (table := build(results)).rows]


def exact_table(results: Json) -> Table:
    plain = results["overall"][PLAIN]
    rows = [
        [
            _label(each),
            own_value(each.figures["tokens_per_second"]).text(".1f"),
            "" if each.name == PLAIN else _speed(each.against["tokens_per_second"]),
            _optional(each.figures["tokens_per_target_pass"], ".2f"),
        ]
        for each in (Comparison(PLAIN, plain, PLAIN, plain), *without_budget(results))
    ]
    return Table.of("Against plain decoding", ["tokens a second", "speed", "tokens a pass"], rows)


def budget_table(results: Json) -> Table:
    budgets, has_recount = with_budget(results), is_greedy_choice(results)
    rows = [
        [
            _label(each) + (f" (against {each.baseline})" if each.baseline != EXACT else ""),
            _speed(each.against["tokens_per_second"]),
            _optional(each.against.get("saved_passes"), ".1%"),
            own_value(each.figures["divergence"]).text(".1%")
            if has_recount
            else f"{each.figures['budget_spent']:.1%}",
        ]
        for each in budgets
    ]
    header = ["speed", "target passes saved", "not the target's choice"]
    return Table.of("Against exact mode", header, rows)


def quality_table(results: Json) -> Table:
    plain, rows = results["overall"][PLAIN], []
    for key, own in (*plain["tasks"].items(), ("perplexity", plain["perplexity"])):
        label = (
            key if own.get("higher_is_better", key != "perplexity") else f"{key} (lower is better)"
        )
        rows.append([PLAIN, label, own_value(own).text(".4g"), "", "", ""])
        for each in (*without_budget(results), *with_budget(results)):
            if (figure := each.measures.get(key)) is not None:
                value = own_value(each.figures["tasks"].get(key) or each.figures[key]).text(".4g")
                change = difference(figure).text("+.3g")
                rows.append([each.name, label, value, each.baseline, change, figure["verdict"]])
    return Table.of("Quality", ["measure", "value", "against", "difference", "verdict"], rows)


def origin_table(results: Json) -> Table:
    rows = [
        [name, *(f"{counts[origin] / sum(counts.values()):.1%}" for origin in _ORIGINS)]
        for name, figures in results["overall"].items()
        if any((counts := figures.get("origins", {})).values())
    ]
    return Table.of("Tokens by origin", list(_ORIGINS.values()), rows)


def bucket_table(results: Json) -> Table:
    rows = [
        [
            name,
            f"{own['split']} of {own['rounds']}",
            *(str(own[key]) for key in ("tokens", "padding", "padding_saved")),
        ]
        for name, figures in results["overall"].items()
        if (own := figures.get("buckets"))
    ]
    header = ["rounds with several buckets", "tokens in blocks", "padding", "padding saved"]
    return Table.of("Buckets", header, rows)


def ablation_table(results: Json) -> Table:
    rows = [
        [
            name,
            ABLATIONS[own["part"]].meaning,
            own["name"],
            _speed(own["tokens_per_second"]),
            f"{own['saved_passes']:.1%}",
        ]
        for name, figures in results["overall"].items()
        if (own := figures.get("ablation"))
    ]
    return Table.of("Ablations", ["what it does", "against", "speed", "target passes saved"], rows)


def distance_table(results: Json) -> Table:
    rows = [
        [
            name,
            f"{figures['identical']['value']:.0%}",
            own_value(figures["divergence"]).text(".2%"),
            own_value(figures["regret"]).text(".4f"),
            f"{figures['budget_spent']:.2%}",
        ]
        for name, figures in results["overall"].items()
        if is_greedy_choice(results)
    ]
    header = [
        "same text as plain",
        "not the target's choice",
        "regret, nats a token",
        "budget spent",
    ]
    return Table.of("Distance from the target, by a recount", header, rows)


def cost_table(results: Json) -> Table:
    rows = [
        [
            name,
            f"{figures['first_token_seconds']['value']:.2f} s",
            f"{peak / 2**30:.2f} GiB" if (peak := figures["peak_bytes"]) else "-",
        ]
        for name, figures in results["overall"].items()
    ]
    return Table.of("Waiting and memory", ["first token", "peak memory"], rows)


def category_table(results: Json) -> Table:
    categories = results["by_category"] if len(results["by_category"]) > 1 else {}
    by_category = [
        {each.name: each for each in (*without_budget(part), *with_budget(part))}
        for part in ({"overall": figures} for figures in categories.values())
    ]
    rows = [
        [each.name, each.baseline, *(f"{own[each.name].speed.value:.2f}x" for own in by_category)]
        for each in (*without_budget(results), *with_budget(results))
        if categories
    ]
    return Table.of("Speed by category", ["against", *categories], rows)


def _label(comparison: Comparison) -> str:
    return comparison.name + " (AHSD did not run)" * bool(comparison.figures["fallback"])


def _speed(rate: Json) -> str:
    return speed_ratio(rate).text(".2f", "x") + " slower" * (rate["verdict"] == "worse")


def _optional(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)
