"""Statistics and traces as HTML, for notebooks. Styles are inline, so they touch nothing else."""

import base64
from collections.abc import Iterable, Sequence
from html import escape
from typing import TYPE_CHECKING, Any

from hf_ahsd.support.plots import BLUE, GREY, as_svg
from hf_ahsd.support.text_stream import token_texts

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

COLOURS = {
    "bypassed": "#cfe5ff",
    "accepted": "#d9f2dd",
    "relaxed": "#ffe9a8",
    "corrected": "#ecdcff",
    "decoded": "#f0f0f0",
}
_DIVERGED = "#b3261e"


class Html(str):
    """Markup that a notebook renders."""

    def _repr_html_(self) -> str:
        return self

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text("<HTML>")  # or a saved notebook would hold the markup twice


def table(figures: Iterable[tuple[str, str]]) -> str:
    rows = (
        f'<tr><th style="text-align:left">{escape(name)}</th><td>{escape(value)}</td></tr>'
        for name, value in figures
    )
    return f"<table>{''.join(rows)}</table>"


def legend() -> str:
    origins = " ".join(_span(origin, origin) for origin in COLOURS)
    return f"<p>{origins} {_span('not the choice of the target', 'decoded', diverged=True)}</p>"


def coloured_text(trace: Sequence[Any], tokenizer: "PreTrainedTokenizerBase") -> str:
    texts = token_texts(tokenizer, [entry.token for entry in trace], skips_special=False)
    spans = (
        _span(text, entry.origin, entry.divergence > 0, _details(entry))
        for entry, text in zip(trace, texts, strict=True)
    )
    return f'<p style="white-space:pre-wrap;font-family:monospace">{"".join(spans)}</p>'


def threshold_plot(trace: Sequence[Any]) -> str:
    """The threshold as a line, and the draft's confidence in each token as a dot."""
    title = "The threshold (line) and the draft's confidence (dots)"
    rated = {at: entry for at, entry in enumerate(trace, 1) if entry.confidence is not None}

    def draw(axes: Any) -> None:
        axes.scatter(
            list(rated),
            [entry.confidence for entry in rated.values()],
            c=[COLOURS[entry.origin] for entry in rated.values()],
            edgecolors=[_DIVERGED if entry.divergence else GREY for entry in rated.values()],
        )
        axes.plot(range(1, len(trace) + 1), [entry.threshold for entry in trace], BLUE)
        axes.set(title=title, xlabel="token", ylim=(-0.05, 1.05))

    svg = as_svg(draw, title, (7, 2.2))
    # As an image, because notebook viewers strip inline SVG.
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
    return f'<img alt="{title}" src="{source}">'


def _details(entry: Any) -> str:
    confidence = "" if entry.confidence is None else f", confidence {entry.confidence:.2f}"
    return f"{entry.origin}{confidence}, threshold {entry.threshold:.2f}"


def _span(text: str, origin: str, diverged: bool = False, title: str = "") -> str:
    style = f"color:#1f2328;background-color:{COLOURS[origin]}"
    if diverged:
        style += f";border-bottom:2px solid {_DIVERGED}"
    # A notebook would typeset whatever stands between two dollar signs of one element.
    safe = escape(text).replace("$", "<span>$</span>")
    return f'<span style="{style}" title="{title}">{safe}</span>'
