"""Pictures of what happened within one call: the threshold's course, and the buckets."""

from collections.abc import Sequence
from typing import Any

from hf_ahsd.support.plots import BLUE, GREY, RED, as_svg

#: Confidences are drawn by their distance from 1, where a threshold does its moving.
_TICKS = {1: "0", 0.5: "0.5", 0.1: "0.9", 0.01: "0.99", 0.001: "0.999"}
_NEAREST, _CLOSED = 0.001, 0.0004
_BUCKET_COLOURS = ("#9ec5f5", "#f5c26b", "#a5d6a7", "#d7b8f3")
_MOST_ROWS = 16
_INCHES = 7.0


def threshold_plot(trace: Sequence[Any], inches: float = _INCHES) -> str:
    """The threshold as a line, and the draft's confidence in each token as a mark, in SVG."""
    rated = [(at, each) for at, each in enumerate(trace, 1) if each.confidence is not None]
    kinds = {
        "right": (
            [x for x in rated if x[1].draft_was_right and x[1].origin != "bypassed"],
            GREY,
            ".",
        ),
        "bypassed": (
            [x for x in rated if x[1].draft_was_right and x[1].origin == "bypassed"],
            BLUE,
            ".",
        ),
        "wrong": ([x for x in rated if not x[1].draft_was_right], RED, "x"),
    }

    def draw(axes: Any) -> None:
        for name, (marks, colour, marker) in kinds.items():
            heights = [max(1 - each.confidence, _NEAREST) for _, each in marks]
            axes.plot([at for at, _ in marks], heights, marker, color=colour, label=name, gid=name)
        line = [max(1 - x.threshold, _NEAREST) if x.threshold < 1 else _CLOSED for x in trace]
        axes.step(range(1, len(trace) + 1), line, "black", where="mid", lw=1, label="threshold")
        axes.set(
            xlabel="token", ylabel="the draft's confidence", yscale="log", ylim=(1.2, _CLOSED / 1.4)
        )
        axes.set_yticks([*_TICKS, _CLOSED], [*_TICKS.values(), "closed"])
        axes.minorticks_off()
        axes.figure.legend(loc="outside upper center", ncols=4 if inches > 5 else 2, frameon=False)

    return as_svg(draw, "The threshold, and the confidence of the draft", (inches, 2.9))


def bucket_plot(rows: Sequence[Sequence[Any]], inches: float = _INCHES) -> str:
    """The first rounds of a batch, in SVG. A cell is a row's block, and its colour the bucket."""
    rows = rows[:_MOST_ROWS]
    rounds = sorted({each[0] for row in rows for each in row})[: int(3 * inches)]

    def draw(axes: Any) -> None:
        for number, row in enumerate(rows, 1):
            for round, bucket, size, *_ in row:
                if round in rounds:
                    colour, at = (
                        _BUCKET_COLOURS[bucket % len(_BUCKET_COLOURS)],
                        rounds.index(round) + 1,
                    )
                    axes.bar(at, 0.9, 0.9, number - 0.45, color=colour)
                    axes.text(at, number, size, ha="center", va="center", fontsize=9)
        axes.set(
            xlabel="round",
            ylabel="row",
            yticks=range(1, len(rows) + 1),
            ylim=(len(rows) + 0.5, 0.5),
        )
        axes.set_xticks(range(1, len(rounds) + 1, 2))

    return as_svg(
        draw, "The size of each block, coloured by bucket", (inches, 0.8 + 0.28 * len(rows))
    )
