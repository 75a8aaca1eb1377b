"""What passes and whole calls cost on this device, for real shapes. It downloads nothing."""

import argparse
import functools
import statistics
from pathlib import Path
from typing import Any

import torch
from common import DEVICE, Tally
from random_pair import SHAPES, random_pair

import hf_ahsd
from hf_ahsd.evaluation.timing import time_passes
from hf_ahsd.models.draft import DraftForward, draft_precision
from hf_ahsd.models.estimate import estimate_cost
from hf_ahsd.models.lanes import LaneAdapter
from hf_ahsd.models.stock import StockForward

PROMPT_TOKENS = 200
NEW_TOKENS = 128
WIDTHS = (1, 4, 16, 64, 512)


@torch.no_grad()
def passes(model: Any, draft: Any, repeats: int) -> dict[str, dict[str, float]]:
    """The median milliseconds of a pass by its width, beside the cost model's estimate."""
    vocabulary, lean = model.config.vocab_size, draft_precision(draft, "auto", True)
    ways = {"stock draft": ("stock", False), "lean draft": (lean, False)}
    if DEVICE.type == "cuda":
        ways["graphed draft"] = (lean, True)
    adapters = {"target": LaneAdapter(StockForward(model), slots=1)}
    estimates = {"target": estimate_cost(model)}
    for name, (precision, graphed) in ways.items():
        adapters[name] = LaneAdapter(DraftForward(draft, precision, vocabulary, graphed), slots=1)
        estimates[name] = estimate_cost(draft, precision, graphed)

    cases = [(PROMPT_TOKENS, width) for width in WIDTHS]
    times = time_passes(adapters.values(), cases, vocabulary, repeats + 2)
    return {
        f"{name}, {width} tokens": {
            "milliseconds": statistics.median(times[adapter, length, width][2:]),
            "estimate": estimates[name](width),
        }
        for name, adapter in adapters.items()
        for length, width in cases
    }


def calls(model: Any, draft: Any, rows: int, repeats: int, tally: Tally, case: str) -> None:
    exact = functools.partial(hf_ahsd.generate, model, assistant_model=draft, max_divergence=0)
    contenders = {"plain": model.generate, "exact mode": exact}
    if DEVICE.type == "cuda":
        graphs = hf_ahsd.AHSDConfig(cuda_graphs=True)
        contenders["exact mode, graphed"] = functools.partial(exact, ahsd_config=graphs)
    if rows == 1:
        contenders["stock assisted"] = functools.partial(model.generate, assistant_model=draft)

    def write(generate: Any, ids: torch.Tensor) -> int:
        output = generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW_TOKENS)
        new = output[:, PROMPT_TOKENS:].cpu()
        if not (new.diff() % model.config.vocab_size == 1).all():
            raise SystemExit("A contender did not write the target's text.")
        return new.numel()

    for turn in range(repeats + 1):
        ids = torch.randint(model.config.vocab_size, (rows, PROMPT_TOKENS), device=DEVICE)
        for name, generate in contenders.items():
            if turn == 0:
                write(generate, ids)
            else:
                tally.time(case, name, functools.partial(write, generate, ids))


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("benchmark", choices=("passes", "calls"))
    arguments.add_argument("--output", required=True, type=Path, help="the JSON file to write")
    arguments.add_argument("--pairs", nargs="+", choices=SHAPES, default=list(SHAPES))
    arguments.add_argument("--dtype", default="bfloat16")
    arguments.add_argument("--agreement", type=float, default=0.75)
    arguments.add_argument("--repeats", type=int, default=5)
    options = arguments.parse_args()
    tally = Tally(options)
    for pair in options.pairs:
        model, draft = random_pair(pair, options.dtype, options.agreement)
        if options.benchmark == "calls":
            for rows in (1, 8):
                calls(model, draft, rows, options.repeats, tally, f"{pair}, {rows}")
            continue
        tally.results[pair] = passes(model, draft, options.repeats)
        tally.save()
        for name, found in tally.results[pair].items():
            print(f"{name:<28}{found['milliseconds']:8.1f} ms, estimated {found['estimate']:.1f}")
    if options.benchmark == "calls":
        tally.report()


if __name__ == "__main__":
    main()
