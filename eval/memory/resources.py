"""Peak memory, and how time and memory grow. Each figure comes from a process of its own."""

import argparse
import functools
import itertools
import math
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

import hf_ahsd
from eval.common import DEVICE, Tally, load, parser, spec_bench
from hf_ahsd.evaluation.environment import PeakMemory, peak_bytes

Figures = dict[str, float]


def peak_mib() -> float:
    return peak_bytes(DEVICE) / 2**20


class Bench:
    def __init__(self, options: argparse.Namespace, mode: str) -> None:
        self.model, self.draft, tokenizer = load(options)
        if mode == "AHSD int8":
            hf_ahsd.pack_weights(self.model, precision="int8")
        self.groups = spec_bench(options.data, tokenizer)
        self.generate: Callable[..., Any] = {
            "plain": self.model.generate,
            "stock assisted": functools.partial(self.model.generate, assistant_model=self.draft),
            "AHSD": functools.partial(
                hf_ahsd.generate, self.model, assistant_model=self.draft, max_divergence=0
            ),
        }[mode.removesuffix(" int8")]
        self.call(self.groups["qa"][0], 8)
        self.set_up_peak_mib = peak_mib()
        self._memory = PeakMemory(self.model.device)  # or the peak of loading would hide growth

    def added_mib(self) -> float:
        added = self._memory.added_bytes()
        return math.nan if added is None else added / 2**20

    def call(self, prompt: list[int], new_tokens: int) -> int:
        ids = torch.tensor([prompt], device=self.model.device)
        lengths = {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens}
        output = self.generate(
            input_ids=ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths
        )
        return len(output[0, len(prompt) :].tolist())

    def one_summary(self, new_tokens: int) -> Figures:
        return {"tokens": self.call(self.groups["summarization"][0], new_tokens)}

    def one_text(self, scale: int) -> Figures:
        text = list(itertools.chain.from_iterable(self.groups["summarization"]))
        return {"tokens": self.call(text[: 200 * scale], 32 * scale)}

    def many_prompts(self, scale: int) -> Figures:
        results = hf_ahsd.generate_batch(
            self.model,
            self.groups["qa"][:16] * scale,
            assistant_model=self.draft,
            max_new_tokens=16,
            progress=False,
        )
        return {"tokens": sum(len(result.tokens) for result in results)}

    def many_calls(self, calls: int) -> Figures:
        figures = {"tokens": 0.0}
        for done, prompt in enumerate(
            itertools.islice(itertools.cycle(self.groups["qa"][:10]), calls), 1
        ):
            figures["tokens"] += self.call(prompt, 6)
            if done in (20, calls // 2):
                figures[f"added_mib_after_{done}"] = self.added_mib()
        return figures


CASES = {
    "peak": [("one_summary", 128, mode) for mode in ("stock assisted", "AHSD", "AHSD int8")],
    "lengths": [("one_text", scale, mode) for scale in (1, 10) for mode in ("plain", "AHSD")],
    "prompts": [("many_prompts", scale, "AHSD") for scale in (1, 10)],
    "calls": [("many_calls", 200, "AHSD")],
}


def measure(options: argparse.Namespace, work: str, size: int, mode: str) -> Figures:
    bench = Bench(options, mode)
    start = time.perf_counter()
    figures: Figures = getattr(bench, work)(size)
    return figures | {
        "seconds": time.perf_counter() - start,
        "added_mib": bench.added_mib(),
        "peak_mib": max(peak_mib(), bench.set_up_peak_mib),
    }


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("cases", nargs="+", choices=CASES)
    options = arguments.parse_args()
    tally = Tally(options)
    for work, size, mode in itertools.chain.from_iterable(CASES[name] for name in options.cases):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            figures = process.submit(measure, options, work, size, mode).result()
        tally.results[f"{work} {size}"][mode] = figures
        tally.save()
        print(
            work, size, mode, {name: round(value, 1) for name, value in figures.items()}, flush=True
        )


if __name__ == "__main__":
    main()
