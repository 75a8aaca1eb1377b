"""Draws the README's plot: python -m eval.tools.plot RESULTS > docs/speed.svg"""

import json
import sys
from pathlib import Path
from typing import Any

from hf_ahsd.support.plots import BLUE, GREY, as_svg

LABELS = {
    "exact:int8": "hf_ahsd, int8",
    "exact": "hf_ahsd, untouched bf16",
    "openvino-draft": "OpenVINO, int8, with the draft",
    "llama-Q4_K_M": "llama.cpp, Q4_K_M",
    "llama-Q8_0": "llama.cpp, Q8_0",
    "assisted": "transformers, assisted",
    "plain": "transformers, plain",
}
TITLE = "Tokens a second (and the share that differ from fp32)"


def main() -> None:
    results = json.loads(Path(sys.argv[1]).read_text())["results"]
    cases = [case for case in results.values() if "exact" in case]
    figures = {}
    for name in LABELS:
        tokens = sum(len(case[name]["tokens"]) for case in cases)
        seconds, diverged = (sum(c[name][key] for c in cases) for key in ("seconds", "diverged"))
        figures[name] = tokens / seconds, diverged / tokens
    names = sorted(figures, key=figures.__getitem__)

    def draw(axes: Any) -> None:
        colours = [BLUE if "exact" in name else GREY for name in names]
        bars = axes.barh([LABELS[n] for n in names], [figures[n][0] for n in names], color=colours)
        axes.bar_label(bars, ["{:.1f} ({:.1%})".format(*figures[n]) for n in names], padding=4)
        axes.set(title=TITLE)
        axes.margins(x=0.2)

    print(as_svg(draw, TITLE, (7.5, 2.8)), end="")


if __name__ == "__main__":
    main()
