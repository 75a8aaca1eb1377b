"""What packing to int8 takes and frees, and passes beside the cost model and the memory's speed."""

import gc
import re
import statistics
import time
from pathlib import Path
from typing import Any

import torch

import hf_ahsd
from eval.common import Tally, load, parser, spec_bench
from hf_ahsd.drafts.forward import kept_int8_copy
from hf_ahsd.evaluation.timing import time_passes
from hf_ahsd.executor.costs import PassMethod, estimate_cost
from hf_ahsd.executor.forward.selection import core_forward
from hf_ahsd.executor.runners.slots import SlotRunner
from hf_ahsd.kernels.products import empty_weights
from hf_ahsd.quantize.layers import quantized_layers
from hf_ahsd.support.memory import return_freed_memory

CACHED_TOKENS = 64
WIDTHS = (1, 4, 8, 32)
ROUNDS = 6  # the first warms up
STREAMED_BYTES = 2**30


def resident_mib() -> float:
    gc.collect()
    return_freed_memory()
    return int(re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def passes(model: Any) -> dict[str, dict[str, float]]:
    estimate = estimate_cost(model, PassMethod("core")).over(CACHED_TOKENS)
    runner, cases = SlotRunner(core_forward(model), 1), [(CACHED_TOKENS, n) for n in WIDTHS]
    times = time_passes([runner], cases, model.config.vocab_size, ROUNDS)
    return {
        f"{width} tokens": {
            "milliseconds": statistics.median(times[runner, length, width][1:]),
            "estimate": estimate(width),
        }
        for length, width in cases
    }


def int8_bytes(model: Any) -> int:
    return sum(layer.quantized.weights().data.nbytes for layer in quantized_layers(model))


def against_bandwidth(model: Any, draft: Any, prompts: list[list[int]]) -> dict[str, float]:
    """Medians over turns, each of which sums a gigabyte, times passes, and makes a real call."""
    values = empty_weights([STREAMED_BYTES // 4], torch.float32).fill_(1)
    runner, turns = SlotRunner(core_forward(model), 1), []

    def bytes_per_millisecond() -> float:
        start = time.perf_counter()
        values.sum()
        return values.nbytes / (1e3 * (time.perf_counter() - start))

    for prompt in prompts:
        bandwidth = max(bytes_per_millisecond() for _ in range(3))
        [times] = time_passes([runner], [(CACHED_TOKENS, 1)], model.config.vocab_size, 6).values()
        arguments = {"max_divergence": 0, "max_new_tokens": 48, "progress": False}
        [answer] = hf_ahsd.generate_batch(model, [prompt], assistant_model=draft, **arguments)
        lone = statistics.median(times[1:])
        step = 1e3 * answer.stats.draft_seconds / (answer.stats.draft_passes - 1)
        turns.append(
            {
                "GB/s": bandwidth / 1e6,
                "target ms": lone,
                "target share": int8_bytes(model) / lone / bandwidth,
                "draft step ms": step,
                "draft share": int8_bytes(kept_int8_copy(draft)) / step / bandwidth,
            }
        )
    return {key: statistics.median(turn[key] for turn in turns[1:]) for key in turns[0]}


def main() -> None:
    options = parser(__doc__).parse_args()
    tally = Tally(options)

    def record(name: str, figures: dict[str, Any]) -> None:
        tally.results[name] = figures
        tally.save()
        print(name, figures, flush=True)

    model, draft, tokenizer = load(options)
    record(options.dtype, passes(model))
    before, start = resident_mib(), time.perf_counter()
    hf_ahsd.pack_weights(model, precision="int8")
    seconds = time.perf_counter() - start
    record("int8", passes(model))
    record("packing", {"seconds": seconds, "MiB before": before, "MiB after": resident_mib()})
    prompts = spec_bench(options.data, tokenizer)["chat"][:ROUNDS]
    record("bandwidth", against_bandwidth(model, draft, prompts))


if __name__ == "__main__":
    main()
