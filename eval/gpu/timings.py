"""The timed parts of gpu_check.py. Each figure is printed as a line of JSON once it is known."""

import functools
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

import hf_ahsd
from eval.gpu.random_pair import random_pair
from hf_ahsd.drafts import forward as drafts
from hf_ahsd.drafts.forward import DraftForward
from hf_ahsd.evaluation.timing import time_passes
from hf_ahsd.executor.costs import PassMethod, estimate_cost
from hf_ahsd.executor.forward import graphs
from hf_ahsd.executor.forward.stock import StockForward
from hf_ahsd.executor.runners.slots import SlotRunner
from hf_ahsd.kernels.timings.timing import device_name
from tests import fake_graph

DEVICE = torch.device(os.environ["AHSD_TEST_DEVICE"])
IS_REHEARSAL = DEVICE.type == "cpu"
HAS_GRAPHS = IS_REHEARSAL or DEVICE.type == "cuda"
PROMPT_TOKENS, NEW_TOKENS, REPEATS = (20, 8, 1) if IS_REHEARSAL else (200, 96, 3)
LENGTH_FACTORS = (1.5, 0.37, 1.13, 0.71)  # the longest first, so that a static cache is not rebuilt
WIDTHS = (1, 4, 16, 64, 512)


def report(**figures: Any) -> None:
    print(json.dumps(figures), flush=True)


@torch.no_grad()
def passes(model: Any, draft: Any) -> None:
    """The median milliseconds of a pass by its width, beside the cost model's estimate."""
    vocabulary = model.config.vocab_size
    methods = [PassMethod("stock"), PassMethod("lean"), *[PassMethod("graphed")] * HAS_GRAPHS]
    runners: dict[str, Any] = {"target": (StockForward(model), estimate_cost(model))}
    for each in methods:
        runners[f"{each.forward} draft"] = DraftForward(draft, each), estimate_cost(draft, each)
    for name, (forward, estimate) in runners.items():
        runner, cases = SlotRunner(forward, slots=1), [(PROMPT_TOKENS, n) for n in WIDTHS]
        times = time_passes([runner], cases, vocabulary, 2 + 3 * REPEATS)  # two warm up
        for length, width in cases:
            measured = statistics.median(times[runner, length, width][2:])
            report(model=name, tokens=width, milliseconds=measured, estimate=estimate(width))


def calls(model: Any, draft: Any) -> None:
    exact = functools.partial(hf_ahsd.generate, model, assistant_model=draft, max_divergence=0)
    assisted = {"stock assisted": functools.partial(model.generate, assistant_model=draft)}
    graphed = {
        "exact mode with graphs": functools.partial(exact, ahsd_config={"cuda_graphs": True})
    }
    for rows in (1, 8):
        contenders = {
            "plain": model.generate,
            "exact mode": exact,
            **(assisted if rows == 1 else {}),
        }
        in_turns(model, rows, contenders | (graphed if HAS_GRAPHS else {}))


def compiled(model: Any, draft: Any) -> None:
    """On its own, since compiling may take minutes."""
    settings: dict[str, Any] = {"cache_implementation": "static"}
    if IS_REHEARSAL:
        settings["compile_config"] = transformers.CompileConfig(backend="eager", mode=None)
        settings["compile_config"]._compile_all_devices = True
    static = functools.partial(model.generate, **settings)
    for rows in (1, 8):
        in_turns(
            model, rows, {"plain": model.generate, "plain with a compiled static cache": static}
        )


def in_turns(model: Any, rows: int, contenders: dict[str, Callable[..., Any]]) -> None:
    vocabulary = model.config.vocab_size
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    failures = {}
    for turn in range(1 + REPEATS):  # the first warms up
        # Real prompts differ in length, so whatever is set up anew for a length has to be paid for.
        length = round(PROMPT_TOKENS * LENGTH_FACTORS[turn])
        ids = torch.randint(vocabulary, (rows, length), device=DEVICE)
        for name in [name for name in contenders if name not in failures]:
            start = time.perf_counter()
            try:
                output = contenders[name](
                    ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW_TOKENS
                )
                if not (output[:, length - 1 :].cpu().diff() % vocabulary == 1).all():
                    raise ValueError("It did not write the target's text.")
            except Exception as error:  # the others are still worth their figures
                failures[name] = error
            seconds[name].append(time.perf_counter() - start)
    rates = {
        name: rows * NEW_TOKENS * REPEATS / sum(seconds[name][1:])
        for name in contenders
        if name not in failures
    }
    for name, rate in rates.items():
        report(
            rows=rows,
            contender=name,
            tokens_a_second=rate,
            against_plain=rate / rates["plain"],
            acceptance="simulated",
        )
    for name, error in failures.items():
        raise RuntimeError(f"{name} failed at batch {rows}.") from error


def main() -> None:
    part, pair, agreement = sys.argv[1:]
    if IS_REHEARSAL:
        graphs.capture = fake_graph.capture
        drafts.check_graphs = lambda *_: None
    versions = {"torch": torch.__version__, "transformers": transformers.__version__}
    dtype = "float32" if IS_REHEARSAL else "bfloat16"
    report(device=device_name(DEVICE), pair=pair, dtype=dtype, **versions)
    parts = {"passes": passes, "calls": calls, "compiled": compiled}
    parts[part](*random_pair(pair, dtype, float(agreement), DEVICE))


if __name__ == "__main__":
    main()
