"""Shows that a change moved no token: record seeded calls before it, and compare after it.

The calls mix architectures, drafts, batches, budgets, sampling, processors and cost curves.
"""

import argparse
import functools
import json
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

import hf_ahsd
from tests import tiny

#: Milliseconds for passes over 1, 4, 16 and 64 tokens: the target's, then the draft's.
COSTS = [
    ([10, 11, 14, 30], [1, 1.1, 1.5, 3]),
    ([10, 25, 40, 120], [0.7, 0.8, 1.4, 4]),
    ([10, 12, 20, 60], [5, 6, 9, 25]),
]


@functools.cache
def pair(kind: str, noise: float | None, sharpness: float) -> tuple[Any, Any]:
    model = tiny.sharpened(tiny.build(kind), 2)
    return model, None if noise is None else tiny.sharpened(tiny.noised(model, noise), sharpness)


def write_profile(path: Path, curves: tuple[list[float], ...]) -> str:
    costs = {
        name: {"tokens": [1, 4, 16, 64], "milliseconds": times, "per_cached_token": 0.001}
        for name, times in zip(("target", "draft"), curves, strict=True)
    }
    content = {"costs": costs, "max_divergence": 0, "acceptance": 0.7, "about": {}}
    path.write_text(json.dumps({"format": "hf-ahsd-profile", "version": 1, **content}))
    return str(path)


def run(seed: int, scratch: Path) -> list[Any]:
    """Each row's tokens, origins and passes."""
    rng = random.Random(seed)
    model, draft = pair(
        rng.choice(["llama", "llama", "qwen2", "gpt2"]),
        rng.choice([None, 0.0, 0.03, 0.1, 0.1, 0.3, 2.0]),
        rng.choice([1, 3, 30]),
    )
    inputs = tiny.batch([rng.randint(1, 30) for _ in range(rng.choice([1, 1, 2, 5]))], seed)
    switches = ("bypass", "relax", "siblings", "lookup", "adaptive_blocks", "block_buckets")
    config: dict[str, Any] = {name: rng.random() < 0.85 for name in switches}
    config |= {"trace": True, "fixed_threshold": rng.choice([None, None, 0.0, 0.6])}
    options = {
        "repetition_penalty": 1.2,
        "eos_token_id": rng.sample(range(1, tiny.VOCABULARY), 2),
        "num_assistant_tokens": rng.randint(1, 8),
        "do_sample": True,
        "profile": write_profile(scratch / "profile.json", rng.choice(COSTS)),
    }
    arguments = {name: value for name, value in options.items() if rng.random() < 0.4}
    arguments |= {"assistant_model": draft, "ahsd_config": config, "max_new_tokens": 60}
    arguments["max_divergence"] = rng.choice([0, 0.02, 0.1, 0.1, 0.5, 1])
    torch.manual_seed(seed)
    if rng.random() < 0.25:
        prompts = tiny.unpadded(inputs)
        results = hf_ahsd.generate_batch(model, prompts, batch_size=2, progress=False, **arguments)
        rows = [result.stats for result in results]
    else:
        output = hf_ahsd.generate(model, **inputs, **arguments, return_dict_in_generate=True)
        rows = output.ahsd_stats.rows
    return [
        [[[each.token, each.origin] for each in row.trace], row.target_passes, row.draft_passes]
        for row in rows
    ]


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("action", choices=("record", "compare"))
    arguments.add_argument("file", type=Path)
    arguments.add_argument("--calls", type=int, default=400)
    options = arguments.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        runs = [run(seed, Path(scratch)) for seed in range(options.calls)]
    if options.action == "record":
        options.file.write_text(json.dumps(runs))
        return
    recorded = json.loads(options.file.read_text())[: options.calls]
    changed = [
        seed for seed, both in enumerate(zip(recorded, runs, strict=True)) if both[0] != both[1]
    ]
    print(f"{len(changed)} of {len(runs)} calls changed. Seeds: {changed}")
    sys.exit(bool(changed))


if __name__ == "__main__":
    main()
