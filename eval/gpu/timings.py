"""The timed parts of gpu_check.py. Each figure is printed as a line of JSON once it is known."""

import functools
import json
import os
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
import transformers

import hf_ahsd
from eval.gpu.random_pair import random_pair
from hf_ahsd.drafts.forward import DraftForward
from hf_ahsd.evaluation.timing import time_passes
from hf_ahsd.executor.costs import PassMethod, estimate_cost
from hf_ahsd.executor.forward.stock import StockForward
from hf_ahsd.executor.runners.slots import SlotRunner
from hf_ahsd.kernels.timings.timing import device_name
from tests.fake_graph import FakeGraphs

DEVICE = torch.device(os.environ["AHSD_TEST_DEVICE"])
IS_REHEARSAL = DEVICE.type == "cpu"
PROMPT_TOKENS, NEW_TOKENS, REPEATS = (20, 8, 1) if IS_REHEARSAL else (200, 96, 3)
LENGTH_FACTORS = (1.5, 0.37, 1.13, 0.71)  # the longest first, so that a static cache is not rebuilt
WIDTHS = (1, 4, 16, 64, 512)


def report(**figures: Any) -> None:
    print(json.dumps(figures), flush=True)


@torch.no_grad()
def passes(model: Any, draft: Any) -> None:
    """The median milliseconds of a pass by its width, beside the cost model's estimate."""
    vocabulary = model.config.vocab_size
    runners: dict[str, Any] = {"target": (StockForward(model), estimate_cost(model))}
    for each in (PassMethod("stock"), PassMethod("lean")):
        runners[f"{each.forward} draft"] = DraftForward(draft, each), estimate_cost(draft, each)
    for name, (forward, estimate) in runners.items():
        runner, cases = SlotRunner(forward, slots=1), [(PROMPT_TOKENS, n) for n in WIDTHS]
        times = time_passes([runner], cases, vocabulary, 2 + 3 * REPEATS)  # two warm up
        for length, width in cases:
            measured = statistics.median(times[runner, length, width][2:])
            report(model=name, tokens=width, milliseconds=measured, estimate=estimate(width))


def contenders_for(model: Any, draft: Any, rows: int) -> dict[str, Callable[..., Any]]:
    config = FakeGraphs().config if IS_REHEARSAL else transformers.CompileConfig()
    stock, ours = model.generate, functools.partial(hf_ahsd.generate, model, assistant_model=draft)
    static = {"cache_implementation": "static", "compile_config": config}
    # transformers does not speculate in batches.
    assisted = {"stock assisted": functools.partial(stock, assistant_model=draft)}
    return {
        "stock": stock,
        "stock compiled": functools.partial(stock, **static),
        **(assisted if rows == 1 else {}),
        "ours": ours,
        "ours compiled": functools.partial(ours, compile=config),
    }


def race(model: Any, draft: Any, rows: int) -> None:
    """The first turn compiles and warms up. Each later one is reported as soon as it has ended."""
    contenders, vocabulary = contenders_for(model, draft, rows), model.config.vocab_size
    seconds, failures = dict.fromkeys(contenders, 0.0), {}
    for turn in range(1 + REPEATS):
        # Real prompts differ in length, so whatever is set up anew for a length has to be paid for.
        length = round(PROMPT_TOKENS * LENGTH_FACTORS[turn])
        ids = torch.randint(vocabulary, (rows, length), device=DEVICE)
        for name, decode in list(contenders.items()):
            try:
                taken = timed(decode, ids, vocabulary)
            except Exception as error:  # the others are still worth their figures
                failures[name] = error
                del contenders[name]
                continue
            if turn:
                seconds[name] += taken
            else:
                report(rows=rows, contender=name, seconds_to_warm_up=taken)
        if turn:
            rates = {name: rows * NEW_TOKENS * turn / seconds[name] for name in contenders}
            report(rows=rows, turns=turn, tokens_a_second=rates, acceptance="simulated")
    for name, error in failures.items():
        raise RuntimeError(f"{name} failed at batch {rows}.") from error


def timed(decode: Callable[..., Any], ids: torch.Tensor, vocabulary: int) -> float:
    start = time.perf_counter()
    output = decode(ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW_TOKENS).cpu()
    if not (output[:, ids.shape[1] - 1 :].diff() % vocabulary == 1).all():
        raise ValueError("It did not write the target's text.")
    return time.perf_counter() - start


def main() -> None:
    part, pair, agreement = sys.argv[1:]
    # Or a contender that has fallen back, or runs uncompiled, would be timed under a wrong name.
    warnings.filterwarnings("error", "AHSD (cannot|runs)")
    versions = {"torch": torch.__version__, "transformers": transformers.__version__}
    dtype = "float32" if IS_REHEARSAL else "bfloat16"
    report(device=device_name(DEVICE), pair=pair, dtype=dtype, **versions)
    models = random_pair(pair, dtype, float(agreement), DEVICE)
    if part == "passes":
        passes(*models)
    else:
        race(*models, rows=int(part.removeprefix("batch-")))


if __name__ == "__main__":
    main()
