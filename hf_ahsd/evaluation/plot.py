"""Speed and loss with their intervals. Each contender has a line, so no two marks can meet."""

import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

from hf_ahsd.evaluation.results.comparisons import Comparison, Estimate, with_budget, without_budget
from hf_ahsd.evaluation.results.file import PLAIN
from hf_ahsd.support.aliases import Json
from hf_ahsd.support.plots import BLUE, GREY, as_svg

PANEL_INCHES = 4.3  # so that a phone shows one at nearly its own size
_NAME_WIDTH, _MOST_LINES = 18, 2


class Panel(NamedTuple):
    label: str
    #: Where a contender lies that is the same as its baseline.
    neutral: float
    rows: Sequence[tuple[Comparison, Estimate]]

    @property
    def inches(self) -> float:
        return 0.9 + 0.36 * len(self.rows)

    def draw(self, axes: Any) -> None:
        axes.axvline(self.neutral, color=GREY, linestyle="dashed", linewidth=1)
        for at, (each, (value, interval)) in enumerate(self.rows):
            colour = GREY if each.figures["budget"] is None else BLUE
            axes.plot(interval, [at] * len(interval), "|-", color=colour)
            axes.plot(value, at, "o", color=colour)
        names = [
            textwrap.fill(
                x.name,
                _NAME_WIDTH,
                max_lines=_MOST_LINES,
                placeholder="...",
                break_on_hyphens=False,
            )
            for x, _ in self.rows
        ]
        axes.set_yticks(range(len(names)), names)
        axes.set_ylim(len(names) - 0.5, -0.5)
        axes.set_xlabel(textwrap.fill(self.label, 30))
        axes.locator_params("x", nbins=4)
        axes.margins(x=0.1)

    def svg(self) -> str:
        return as_svg(self.draw, self.label, (PANEL_INCHES, self.inches))


def panels_for(comparisons: Sequence[Comparison]) -> list[Panel]:
    """The speed, and the loss in the first measure that all of them have."""
    if not comparisons:
        return []
    baseline = "plain decoding" if comparisons[0].baseline == PLAIN else "exact mode"
    shared = [key for key in comparisons[0].measures if all(key in x.measures for x in comparisons)]
    key = min(shared, key=lambda key: (key == "perplexity", key.startswith("parses")))
    losses = [(each, _loss(each.measures[key], key)) for each in comparisons]
    return [
        Panel(f"speed against {baseline}", 1, [(each, each.speed) for each in comparisons]),
        Panel(f"loss in {key} against {baseline}, in %", 0, losses),
    ]


def _loss(figure: Json, key: str) -> Estimate:
    sign = -1 if figure.get("higher_is_better", key != "perplexity") else 1
    scale = 100 * sign / (abs(figure["plain"]) or 1)
    change = figure["value"] - figure["plain"]
    return Estimate(scale * change, [scale * end for end in figure["interval"]])


def render_plot(results: Json) -> str:
    """A row of panels for each of the two questions, as SVG."""
    rows = list(filter(None, map(panels_for, (without_budget(results), with_budget(results)))))
    heights = [speed.inches for speed, _ in rows]

    def draw(grid: Any) -> None:
        for panels, row in zip(rows, grid, strict=True):
            for panel, axes in zip(panels, row, strict=True):
                panel.draw(axes)

    title, inches = "Speed-up against loss, with 95% intervals", (2 * PANEL_INCHES, sum(heights))
    return as_svg(
        draw, title, inches, nrows=len(rows), ncols=2, squeeze=False, height_ratios=heights
    )
