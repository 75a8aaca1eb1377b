"""One HTML page with the tables, the plot and the worst examples. It loads nothing."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2

from hf_ahsd.results.file import PLAIN
from hf_ahsd.results.tables import build_notes, build_opening, build_tables
from hf_ahsd.runs.journal import Entry
from hf_ahsd.support.display import COLOURS, token_texts

_OPENINGS = {
    ".html": re.compile(rb"<!doctype html>.*default-src 'none'.*<title>AHSD on ", re.DOTALL),
    ".svg": re.compile(rb'<svg [^>]*aria-label="Speed-up against '),
}
_WORST_PER_CONTENDER = 3
_LEFT, _RIGHT, _TOP, _BOTTOM = 60, 560, 20, 300


def render_report(
    results: dict[str, Any], entries: Sequence[Entry], decode: Callable[[list[int]], str]
) -> str:
    return _render(
        "report.html",
        results=results,
        opening=build_opening(results),
        sampled=bool(results["settings"].get("temperature")),
        notes=build_notes(results),
        tables=build_tables(results),
        plot=render_plot(results),
        colours=COLOURS,
        worst=list(_worst_examples(results, entries, decode)),
    )


def render_plot(results: dict[str, Any]) -> str:
    """Speed against quality, as SVG."""
    overall = results["overall"]
    speeds = [figures["speedup"] for figures in overall.values()]
    scores = [k for k in overall[PLAIN]["tasks"] if all(k in f["tasks"] for f in overall.values())]
    measure = min(scores, key=lambda key: key.startswith("parses"), default=None)
    losses = [100 * f["tasks"].get(measure, f["perplexity"])["loss"] for f in overall.values()]
    x, x_ticks = _axis([*losses, 1], _LEFT, _RIGHT)
    y, y_ticks = _axis([*speeds, 0], _BOTTOM, _TOP)
    points = []
    for (name, figures), loss, speed in zip(overall.items(), losses, speeds, strict=True):
        points.append({"name": name, "x": x(loss), "y": y(speed), "loss": loss, **figures})
    return _render(
        "plot.svg",
        points=points,
        x_ticks=x_ticks,
        y_ticks=y_ticks,
        plain_y=y(1),
        measure=measure or "perplexity under the target",
    )


def is_rendered(path: Path) -> bool:
    """Whether the file is a report or a plot of ours."""
    with path.open("rb") as file:
        return _OPENINGS[path.suffix].match(file.read(1024)) is not None


def _render(name: str, **values: Any) -> str:
    template = resources.files(__package__).joinpath(name).read_text(encoding="utf-8")
    return jinja2.Environment(autoescape=True).from_string(template).render(values)


def _axis(
    values: list[float], start: int, end: int
) -> tuple[Callable[[float], float], list[tuple[float, float]]]:
    """A map from values to pixels, and round ticks with their places."""
    steps = (digit * 10.0**power for power in itertools.count(-2) for digit in (1, 2, 5))
    step = next(step for step in steps if (max(values) - min(values)) / step <= 6)
    first, last = int(min(values) // step), int(max(values) // step) + 1

    def place(value: float) -> float:
        return round(start + (end - start) * (value / step - first) / (last - first), 1)

    return place, [(tick * step, place(tick * step)) for tick in range(first, last + 1)]


def _worst_examples(
    results: dict[str, Any], entries: Sequence[Entry], decode: Callable[[list[int]], str]
) -> Iterator[dict[str, Any]]:
    for name in () if results["settings"].get("temperature") else results["overall"]:
        differing = [
            (sum(entry["outputs"][name]["regrets"]), entry)
            for entry in entries
            if not entry["error"]
            and entry["outputs"][name]["tokens"] != entry["outputs"][PLAIN]["tokens"]
        ]
        differing.sort(key=lambda item: -item[0])
        for regret, entry in differing[:_WORST_PER_CONTENDER]:
            output = entry["outputs"][name]
            texts = token_texts(output["tokens"], decode)
            origins = output["origins"] or ["decoded"] * len(output["tokens"])
            spans = list(zip(texts, origins, output["regrets"], strict=True))
            yield {"name": name, "regret": regret, "entry": entry, "spans": spans}
