"""What packing to int8 takes and frees, and how close the cost model is to measured passes."""

import argparse
import gc
import re
import statistics
import time
from pathlib import Path
from typing import Any

import torch
from common import Tally
from transformers import AutoModelForCausalLM

import hf_ahsd
from hf_ahsd.evaluation.timing import time_passes
from hf_ahsd.models.estimate import estimate_cost
from hf_ahsd.models.forwards import best_forward
from hf_ahsd.models.lanes import LaneAdapter
from hf_ahsd.models.packing import return_freed_memory
from hf_ahsd.models.quantizing import plan_for
from hf_ahsd.models.stock import StockForward

CACHED_TOKENS = 64
WIDTHS = (1, 8, 32)
ROUNDS = 6  # the first warms up


def resident_mib() -> float:
    gc.collect()
    return_freed_memory()
    return int(re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def passes(model: Any, forwards: dict[str, Any]) -> dict[str, dict[str, float]]:
    estimate = estimate_cost(model).over(CACHED_TOKENS)
    adapters = {name: LaneAdapter(forward, slots=1) for name, forward in forwards.items()}
    cases = [(CACHED_TOKENS, width) for width in WIDTHS]
    times = time_passes(adapters.values(), cases, model.config.vocab_size, ROUNDS)
    return {
        f"{width} tokens": {"estimate": estimate(width)}
        | {
            name: statistics.median(times[each, length, width][1:])
            for name, each in adapters.items()
        }
        for length, width in cases
    }


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--output", required=True, type=Path, help="the JSON file to write")
    arguments.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    options = arguments.parse_args()
    tally = Tally(options)

    def record(name: str, figures: dict[str, Any]) -> None:
        tally.results[name] = figures
        tally.save()
        print(name, figures, flush=True)

    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    record("bfloat16", passes(model, {"milliseconds": best_forward(model)}))
    plan_for(model)  # which times the kernels, once for each machine
    before, start = resident_mib(), time.perf_counter()
    hf_ahsd.pack_weights(model, precision="int8")
    seconds = time.perf_counter() - start
    record(
        "int8", passes(model, {"milliseconds": best_forward(model), "unfused": StockForward(model)})
    )
    record("packing", {"seconds": seconds, "MiB before": before, "MiB after": resident_mib()})
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    record("float32", passes(model, {"milliseconds": best_forward(model)}))


if __name__ == "__main__":
    main()
