"""Statistics and traces as HTML, for notebooks. Styles are inline, so they touch nothing else."""

import base64
from collections.abc import Callable, Iterable, Iterator, Sequence
from html import escape
from typing import Any

COLOURS = {
    "bypassed": "#cfe5ff",
    "accepted": "#d9f2dd",
    "relaxed": "#ffe9a8",
    "corrected": "#ecdcff",
    "decoded": "#f0f0f0",
}
_WINDOW = 8  # tokens are decoded a few at a time, so the work grows with the text and no faster
_DIVERGED = "#b3261e"
_LEFT, _RIGHT, _TOP, _BOTTOM = 40, 630, 28, 168


class Html(str):
    """Markup that a notebook renders."""

    def _repr_html_(self) -> str:
        return self

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text("<HTML>")  # or a saved notebook would hold the markup twice


def token_texts(tokens: Sequence[int], decode: Callable[[list[int]], str]) -> Iterator[str]:
    """Each token's share of the text. A character that spans tokens goes to its last one."""
    start = done = shown = 0  # the window's first token, and the tokens and characters shown of it
    for end in range(1, len(tokens) + 1):
        text = decode(list(tokens[start:end]))
        whole = text if end == len(tokens) else text.rstrip("\ufffd")
        yield whole[shown:]
        shown = max(shown, len(whole))
        if end - done >= _WINDOW and (whole == text or end - done >= 2 * _WINDOW):
            # Some tokens stay in view, since a decoder may treat the start of a text specially.
            start, done = done, end
            shown = len(decode(list(tokens[start:end]))) - (len(text) - shown)


def table(figures: Iterable[tuple[str, str]]) -> str:
    rows = (
        f'<tr><th style="text-align:left">{escape(name)}</th><td>{escape(value)}</td></tr>'
        for name, value in figures
    )
    return f"<table>{''.join(rows)}</table>"


def legend() -> str:
    origins = " ".join(_span(origin, origin) for origin in COLOURS)
    return f"<p>{origins} {_span('not the choice of the target', 'decoded', diverged=True)}</p>"


def coloured_text(trace: Sequence[Any], decode: Callable[[list[int]], str]) -> str:
    texts = token_texts([entry.token for entry in trace], decode)
    spans = (
        _span(text, entry.origin, entry.divergence > 0, _details(entry))
        for entry, text in zip(trace, texts, strict=True)
    )
    return f'<p style="white-space:pre-wrap;font-family:monospace">{"".join(spans)}</p>'


def threshold_plot(trace: Sequence[Any]) -> str:
    """The threshold as a line, and the draft's confidence in each token as a dot."""

    def x(at: int) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (at + 0.5) / len(trace), 1)

    def y(probability: float) -> float:
        return round(_BOTTOM + (_TOP - _BOTTOM) * probability, 1)

    title = "The threshold (line) and the draft's confidence (dots)"
    parts = [
        f'<rect width="640" height="190" fill="#fff"/><text x="{_LEFT}" y="14">{title}</text>',
        f'<text x="{_LEFT}" y="186">token 1</text>',
        f'<text x="{_RIGHT}" y="186" text-anchor="end">token {len(trace)}</text>',
    ]
    for tick in (0, 0.5, 1):
        parts.append(f'<path d="M{_LEFT} {y(tick)}H{_RIGHT}" stroke="#d8dee4"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y(tick) + 4}" text-anchor="end">{tick}</text>')
    parts += [
        f'<circle cx="{x(at)}" cy="{y(entry.confidence)}" r="3.5" fill="{COLOURS[entry.origin]}" '
        f'stroke="{_DIVERGED if entry.divergence else "#8c959f"}"/>'
        for at, entry in enumerate(trace)
        if entry.confidence is not None
    ]
    line = " ".join(f"{x(at)},{y(entry.threshold)}" for at, entry in enumerate(trace))
    parts.append(f'<polyline points="{line}" fill="none" stroke="#0b62c4" stroke-width="1.5"/>')
    svg = (
        '<svg xmlns="http://www.w3.org/2000/svg" width="640" height="190" font-size="12" '
        f'font-family="sans-serif">{"".join(parts)}</svg>'
    )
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
