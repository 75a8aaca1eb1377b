"""Statistics and traces as HTML, for notebooks. Styles are inline, so they touch nothing else."""

import base64
import re
from collections.abc import Iterable, Sequence
from html import escape
from typing import TYPE_CHECKING, Any

from hf_ahsd.support.plots import RED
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


def as_image(svg: str) -> str:
    """Notebook viewers strip inline SVG."""
    title = re.findall("<title>(.*?)</title>", svg)[0]
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
    return f'<img alt="{title}" src="{source}">'


def _details(entry: Any) -> str:
    confidence = "" if entry.confidence is None else f", confidence {entry.confidence:.2f}"
    return f"{entry.origin}{confidence}, threshold {entry.threshold:.2f}"


def _span(text: str, origin: str, diverged: bool = False, title: str = "") -> str:
    style = f"color:#1f2328;background-color:{COLOURS[origin]}"
    if diverged:
        style += f";border-bottom:2px solid {RED}"
    # A notebook would typeset whatever stands between two dollar signs of one element.
    safe = escape(text).replace("$", "<span>$</span>")
    return f'<span style="{style}" title="{title}">{safe}</span>'
