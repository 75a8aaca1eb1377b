"""AHSD in turns with stock transformers and OpenVINO GenAI, one prompt at a time.

`time` runs the contenders, and resumes. `recount` then judges their texts with the fp32 target.
OpenVINO runs in an environment of its own, which docs/performance.md sets up.
"""

import argparse
import functools
import json
import os
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import Tally, load, parser, spec_bench
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_ahsd
from hf_ahsd.evaluation.contenders import build_twin
from hf_ahsd.evaluation.recount import recount

#: Writes up to so many tokens after a prompt, and returns what to record.
Contender = Callable[[list[int], int], dict[str, Any]]

OURS = ("plain", "assisted", "exact", "self", "self-allowance-32", "int8-plain", "int8-exact")
BLOCKS = (2, 3, 4, 6)  # the draft lengths from which OpenVINO gets its best
TUNING_TOKENS = 40
WARM_UP_TOKENS = 6


def transformers_contenders(options: argparse.Namespace) -> dict[str, Contender]:
    model, draft, _ = load(options)
    has_int8 = any(name.startswith("int8") for name in options.contenders)
    int8 = build_twin(model, "int8") if has_int8 else model
    exact = {"assistant_model": draft, "max_divergence": 0}
    itself = functools.partial(hf_ahsd.generate, model, assistant_model="self")
    calls = {
        "plain": model.generate,
        "assisted": functools.partial(model.generate, assistant_model=draft),
        "exact": functools.partial(hf_ahsd.generate, model, **exact),
        "self": itself,
        "self-allowance-32": functools.partial(itself, ahsd_config={"allowance": 32}),
        "int8-plain": int8.generate,
        "int8-exact": functools.partial(hf_ahsd.generate, int8, **exact),
    }

    def write(generate: Any, prompt: list[int], limit: int) -> dict[str, Any]:
        ids = torch.tensor([prompt])
        arguments = {"max_new_tokens": limit, "do_sample": False, "return_dict_in_generate": True}
        output = generate(ids, attention_mask=torch.ones_like(ids), **arguments)
        stats = output.ahsd_stats.to_dict(seconds=True) if hasattr(output, "ahsd_stats") else None
        return {"tokens": output.sequences[0, len(prompt) :].tolist(), "stats": stats}

    return {name: functools.partial(write, calls[name]) for name in options.contenders}


def openvino_contenders(folder: Path, tuning_prompt: list[int], notes: Any) -> dict[str, Contender]:
    script = Path(__file__).with_name("openvino_worker.py")
    command = [folder / "bin/python", script, folder / "model", folder / "draft"]
    worker: Any = subprocess.Popen(
        [*command, str(torch.get_num_threads())],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"CI": "true"},  # which turns its telemetry off
    )
    notes["version"] = json.loads(worker.stdout.readline())

    def write(block: int, prompt: list[int], limit: int) -> dict[str, Any]:
        print(json.dumps([prompt, limit, block]), file=worker.stdin, flush=True)
        return {"tokens": json.loads(worker.stdout.readline())}

    if "tokens a second by block" not in notes:
        write(BLOCKS[0], tuning_prompt, WARM_UP_TOKENS)
        runs = [timed(functools.partial(write, n), tuning_prompt, TUNING_TOKENS) for n in BLOCKS]
        notes["tokens a second by block"] = [
            [block, len(run["tokens"]) / run["seconds"]]
            for block, run in zip(BLOCKS, runs, strict=True)
        ]
    best, _ = max(notes["tokens a second by block"], key=lambda each: each[1])
    return {
        "openvino": functools.partial(write, 0),
        "openvino-draft": functools.partial(write, best),
    }


def timed(contender: Contender, prompt: list[int], limit: int) -> dict[str, Any]:
    start = time.perf_counter()
    return contender(prompt, limit) | {"seconds": time.perf_counter() - start}


def report(cases: list[dict[str, Any]]) -> None:
    """Each contender against the first, with a paired bootstrap interval over the prompts."""
    draws = np.random.default_rng(0).integers(len(cases), size=(2000, len(cases)))
    baseline = None
    for name in cases[0]:
        runs = [case[name] for case in cases]
        tokens, seconds = np.array([[len(run["tokens"]), run["seconds"]] for run in runs]).T
        rates = np.append(
            tokens.sum() / seconds.sum(), tokens[draws].sum(1) / seconds[draws].sum(1)
        )
        baseline = rates if baseline is None else baseline
        low, high = np.quantile((rates / baseline)[1:], [0.025, 0.975])
        line = f"{name:<20}{rates[0]:6.2f} tokens/s {rates[0] / baseline[0]:5.2f}x"
        line += f" [{low:.2f}, {high:.2f}]"
        for key in ("diverged", "regret"):
            if all(key in run for run in runs):
                line += f"  {key} {sum(run[key] for run in runs) / tokens.sum():.4f}"
        print(line)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("action", choices=("time", "recount"))
    arguments.add_argument("--contenders", nargs="+", choices=OURS, required=True)
    arguments.add_argument("--openvino", type=Path, help="its environment, with model/ and draft/")
    arguments.add_argument("--groups", nargs="+", help="of Spec-Bench (default: all)")
    arguments.add_argument("--per-group", type=int, default=2)
    arguments.add_argument("--max-new-tokens", type=int, default=128)
    options = arguments.parse_args()
    action, folder = vars(options).pop("action"), vars(options).pop("openvino")
    groups = spec_bench(options.data, AutoTokenizer.from_pretrained(options.model))
    prompts = {
        f"{name} {at + 1}": groups[name][at]
        for at in range(options.per_group)
        for name in options.groups or groups
    }
    tally = Tally(options)
    results: Any = tally.results

    if action == "time":
        contenders = transformers_contenders(options)
        if folder:
            contenders |= openvino_contenders(folder, groups["chat"][-1], results["openvino"])
        for contender in contenders.values():
            contender(groups["qa"][-1][-8:], WARM_UP_TOKENS)
        names = list(contenders)
        for turn, (case, prompt) in enumerate(prompts.items()):
            # Each prompt starts with another contender, so that drift favours none.
            for name in names[turn % len(names) :] + names[: turn % len(names)]:
                if name not in results[case]:
                    results[case][name] = timed(contenders[name], prompt, options.max_new_tokens)
                    tally.save()
    else:
        judge = AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
        for case, prompt in prompts.items():
            if runs := [run for run in results[case].values() if "regret" not in run]:
                counts = recount(judge, prompt, [run["tokens"] for run in runs])
                for run, (regrets, _) in zip(runs, counts, strict=True):
                    run |= {"diverged": sum(each > 0 for each in regrets), "regret": sum(regrets)}
                tally.save()
    report([results[case] for case in prompts])


if __name__ == "__main__":
    main()
