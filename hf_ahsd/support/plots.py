"""Draws with matplotlib, into SVG text."""

import importlib
import io
from collections.abc import Callable
from typing import Any

BLUE, GREY, RED = "#0b62c4", "#6e7781", "#b3261e"

_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "hf_ahsd",  # so that the same figures give the same file
    "text.parse_math": False,  # names are the user's text
    "axes.spines.right": False,
    "axes.spines.top": False,
}


def as_svg(
    draw: Callable[[Any], None], title: str, inches: tuple[float, float], **grid: Any
) -> str:
    """`draw` gets the axes, as `subplots(**grid)` gives them."""
    # The user's own style and figures are left alone.
    # By name, since transformers refuses an exported folder that imports what is not installed.
    styles, figures = (
        importlib.import_module(f"matplotlib.{name}") for name in ("style", "figure")
    )
    with styles.context(_STYLE, after_reset=True):
        figure = figures.Figure(inches, layout="constrained")
        draw(figure.subplots(**grid))
        figure.savefig(file := io.StringIO(), format="svg", metadata={"Title": title, "Date": None})
    text = file.getvalue()
    return text[text.index("<svg") :]
