"""Draws the README's plot: python -m eval.tools.plot RESULTS > docs/speed.svg"""

import json
import sys
from pathlib import Path

LABELS = {
    "exact:int8": "hf_ahsd, int8",
    "exact": "hf_ahsd, untouched bf16",
    "openvino-draft": "OpenVINO, int8, with the draft",
    "llama-Q4_K_M": "llama.cpp, Q4_K_M",
    "llama-Q8_0": "llama.cpp, Q8_0",
    "assisted": "transformers, assisted",
    "plain": "transformers, plain",
}
LEFT, LONGEST_BAR, WIDTH, ROW = 210, 330, 720, 30


def main() -> None:
    results = json.loads(Path(sys.argv[1]).read_text())["results"]
    cases = [case for case in results.values() if "exact" in case]
    figures = {}
    for name in LABELS:
        tokens = sum(len(case[name]["tokens"]) for case in cases)
        seconds, diverged = (sum(c[name][key] for c in cases) for key in ("seconds", "diverged"))
        figures[name] = tokens / seconds, diverged / tokens
    fastest, height = max(rate for rate, _ in figures.values()), ROW * (len(LABELS) + 1) + 10
    print(f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}"')
    print(' font-family="sans-serif" font-size="13"><rect width="100%" height="100%" fill="#fff"/>')
    print(f'<text x="{LEFT}" y="20">Tokens a second (and the share that differ from fp32)</text>')
    for at, name in enumerate(sorted(figures, key=figures.__getitem__, reverse=True), 1):
        (rate, loss), top = figures[name], at * ROW + 4
        length, colour = (
            round(LONGEST_BAR * rate / fastest),
            "#0b6bcb" if "exact" in name else "#aaa",
        )
        print(f'<text x="{LEFT - 8}" y="{top + 16}" text-anchor="end">{LABELS[name]}</text>')
        print(f'<rect x="{LEFT}" y="{top}" width="{length}" height="22" fill="{colour}"/>')
        print(f'<text x="{LEFT + length + 8}" y="{top + 16}">{rate:.1f} ({loss:.1%})</text>')
    print("</svg>")


if __name__ == "__main__":
    main()
