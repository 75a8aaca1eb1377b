"""Whom each contender is compared with: a budget with exact mode, and any other with plain."""

from collections.abc import Sequence
from typing import NamedTuple

from hf_ahsd.evaluation.results.file import EXACT, PLAIN
from hf_ahsd.support.aliases import Json


class Estimate(NamedTuple):
    value: float
    #: Its own 95% interval, if that is known.
    interval: Sequence[float] = ()

    def text(self, style: str, unit: str = "") -> str:
        """An interval that adds nothing to the value is left out."""
        value, *ends = (format(each, style) for each in (self.value, *self.interval))
        return value + unit + (f" [{', '.join(ends)}]" if len(set(ends)) > 1 else "")


class Comparison(NamedTuple):
    name: str
    figures: Json
    baseline: str
    #: Its speed, its perplexity and its tasks, each with the baseline's value as "plain".
    against: Json

    @property
    def speed(self) -> Estimate:
        return speed_ratio(self.against["tokens_per_second"])

    @property
    def measures(self) -> dict[str, Json]:
        """The tasks' scores, and then the perplexity."""
        return {**self.against["tasks"], "perplexity": self.against["perplexity"]}


def speed_ratio(rate: Json) -> Estimate:
    ends = [1 + end / rate["plain"] for end in rate["interval"]]
    return Estimate(rate["value"] / rate["plain"], ends)


def own_value(figure: Json) -> Estimate:
    return Estimate(figure["value"], figure.get("own_interval", ()))


def difference(figure: Json) -> Estimate:
    return Estimate(figure["value"] - figure["plain"], figure["interval"])


def without_budget(results: Json) -> list[Comparison]:
    """Exact mode, the peers and the variants, but no ablation."""
    return [
        Comparison(name, figures, PLAIN, figures)
        for name, figures in results["overall"].items()
        if not (figures["budget"] or figures.get("ablation") or name == PLAIN)
    ]


def with_budget(results: Json) -> list[Comparison]:
    return [
        Comparison(name, figures, *_baseline_of(figures, results["overall"]))
        for name, figures in results["overall"].items()
        if figures["budget"]
    ]


def _baseline_of(figures: Json, overall: Json) -> tuple[str, Json]:
    against = figures.get("against_exact") or {}
    if "name" in against:
        return against["name"], against
    if EXACT not in overall:
        return PLAIN, figures

    # A results file of 0.3.0 has the values, but intervals only against plain decoding.
    def compared(own: Json, exact: Json) -> Json:
        return own | {"plain": exact["value"], "interval": (), "verdict": "not tested"}

    exact = overall[EXACT]
    tasks = {
        k: compared(x, exact["tasks"][k])
        for k, x in figures["tasks"].items()
        if k in exact["tasks"]
    }
    measures = {
        key: compared(figures[key], exact[key]) for key in ("tokens_per_second", "perplexity")
    }
    return EXACT, measures | {"tasks": tasks}
