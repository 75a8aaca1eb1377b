"""Draws the manual's two pictures: python -m eval.tools.plot RESULTS_FOLDER DOCS_FOLDER"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

from eval.runtimes.contenders import tokens_written
from hf_ahsd.support.plots import BLUE, GREY, as_svg

#: Each runtime and format is shown with or without its draft, whichever was faster.
RUNTIMES = {
    "exact:int4": "hf_ahsd, int4",
    "exact:int8": "hf_ahsd, int8",
    "exact": "hf_ahsd, untouched bf16",
    "ik-Q4_K_M": "ik_llama.cpp, Q4_K_M",
    "ik-Q8_0": "ik_llama.cpp, Q8_0",
    "openvino": "OpenVINO, int8",
    "llama-Q4_K_M": "llama.cpp, Q4_K_M",
    "llama-Q8_0": "llama.cpp, Q8_0",
}
TASKS = {"gsm8k": "GSM8K", "translation": "translation", "summarization": "summarization"}
#: Each budget's name among the speeds, and among the task scores.
BUDGETS = {"exact": "0", "balanced": "balanced", "1": "1"}


def read(folder: Path, part: str) -> Any:
    return json.loads((folder / f"{part}.json").read_text())["results"]


def runtimes(folder: Path) -> str:
    cases = [case for case in read(folder, "peers").values() if "exact" in case]
    speeds: dict[str, float] = {}
    for name in cases[0]:
        runs, label = [case[name] for case in cases], RUNTIMES[name.removesuffix("-draft")]
        speed = sum(map(tokens_written, runs)) / sum(run["seconds"] for run in runs)
        speeds[label] = max(speed, speeds.get(label, 0))
    labels, title = sorted(speeds, key=speeds.__getitem__), "SmolLM2-1.7B, in tokens a second"

    def draw(axes: Any) -> None:
        colours = [BLUE if label.startswith("hf_ahsd") else GREY for label in labels]
        bars = axes.barh(labels, [speeds[label] for label in labels], color=colours)
        axes.bar_label(bars, fmt="%.1f", padding=4)
        axes.set(title=title)
        axes.margins(x=0.1)

    return as_svg(draw, title, (7.5, 2.8))


def budgets(folder: Path) -> str:
    chat, title = read(folder, "budgets")["chat"], "What a budget buys, and what it costs"
    speeds = np.array([sum(chat[n]["tokens"]) / sum(chat[n]["seconds"]) for n in BUDGETS])
    speeds /= speeds[0]

    def draw(axes: Any) -> None:
        for task, runs in read(folder, "quality").items():
            scores = np.array([np.mean(runs[budget]["score"]) for budget in BUDGETS.values()])
            axes.plot(speeds, 100 * scores / scores[0], "o-", label=TASKS[task])
        ticks = [f"{speed:.2f}x\n{name}" for speed, name in zip(speeds, BUDGETS, strict=True)]
        axes.set_xticks(speeds, ticks)
        axes.set(title=title, xlabel="decoding speed on chat, and the budget")
        axes.set(ylabel="score, % of exact mode's")
        axes.legend(frameon=False)

    return as_svg(draw, title, (7.5, 3.4))


def main() -> None:
    results, docs = map(Path, sys.argv[1:])
    (docs / "speed.svg").write_text(runtimes(results))
    (docs / "budgets.svg").write_text(budgets(results))


if __name__ == "__main__":
    main()
