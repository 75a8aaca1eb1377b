"""AHSD in turns with stock transformers and other runtimes, one prompt at a time.

It resumes. eval/README.md sets up the other runtimes.
"""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_ahsd
from eval.common import Tally, load, parser, rotated, spec_bench, speed_line
from eval.runtimes.contenders import (
    LLAMA_FORMATS,
    WARM_UP_TOKENS,
    Contender,
    Release,
    llama_cpp,
    openvino,
    timed,
    tokens_written,
)
from eval.runtimes.tuning import Tuner
from hf_ahsd.evaluation.contenders import build_variant

MODES = ("plain", "assisted", "lookup", "exact", "balanced", "self", "auto", "no-draft")
VARIANTS = ("", ":fp32", ":widened", ":packed", ":int8", ":int4", ":gguf")
_LOADED_APART = {"int4", "fp32", "gguf"}
#: The other runtimes are tuned on the last prompt of these groups, which the race never reaches.
TUNING = ("chat", "math_reasoning", "summarization")
COUNTS = ("target_passes", "bypassed")
PHASES = ("prefill_seconds", "draft_seconds", "verify_seconds")


def transformers_contenders(options: argparse.Namespace) -> dict[str, Contender]:
    model, draft, _ = load(options)
    variants = {name.partition(":")[2] for name in options.contenders}
    targets = {
        variant: build_variant(model, variant or None) for variant in variants - _LOADED_APART
    }
    # torch runs fp32 faster than bf16, on a CPU with no instructions for bf16.
    if "fp32" in variants:
        targets["fp32"], fp32_draft, _ = load(
            argparse.Namespace(**vars(options) | {"dtype": "float32"})
        )
    if "int4" in variants:
        targets["int4"] = AutoModelForCausalLM.from_pretrained(options.int4)
    if "gguf" in variants:
        targets["gguf"], _ = hf_ahsd.load(options.gguf)

    def bind(name: str) -> Callable[..., Any]:
        mode, _, variant = name.partition(":")
        stock = targets[variant].generate
        # The dict is wanted for its statistics alone, so no cache is built to be returned in it.
        ours = functools.partial(hf_ahsd.generate, targets[variant], use_cache=False)
        return {
            "plain": stock,
            "assisted": functools.partial(
                stock, assistant_model=fp32_draft if variant == "fp32" else draft
            ),
            "lookup": functools.partial(stock, prompt_lookup_num_tokens=10),
            "exact": functools.partial(ours, assistant_model=draft, max_divergence=0),
            "balanced": functools.partial(ours, assistant_model=draft, max_divergence="balanced"),
            "self": functools.partial(ours, assistant_model="self", max_divergence=0),
            "auto": functools.partial(ours, assistant_model="auto"),
            "no-draft": ours,
        }[mode]

    def write(generate: Any, prompt: list[int], limit: int) -> dict[str, Any]:
        ids = torch.tensor([prompt])
        arguments = {"max_new_tokens": limit, "do_sample": False, "return_dict_in_generate": True}
        output = generate(ids, attention_mask=torch.ones_like(ids), **arguments)
        stats = output.ahsd_stats.to_dict(seconds=True) if hasattr(output, "ahsd_stats") else None
        return {"tokens": output.sequences[0, len(prompt) :].tolist(), "stats": stats}

    return {name: functools.partial(write, bind(name)) for name in options.contenders}


def release_contenders(options: argparse.Namespace) -> dict[str, Contender]:
    release = Release(options.release, options)

    def write(precision: str | None, prompt: list[int], limit: int) -> dict[str, Any]:
        ids, arguments = torch.tensor([prompt]), {"max_new_tokens": limit, "do_sample": False}
        output = release.generate(
            precision, input_ids=ids, attention_mask=torch.ones_like(ids), **arguments
        )
        return {"tokens": output[0, len(prompt) :].tolist()}

    precisions = {"exact": None, "exact:int8": "int8"}
    wanted = [name for name in precisions if name in options.contenders]
    return {f"release-{name}": functools.partial(write, precisions[name]) for name in wanted}


def report(cases: list[dict[str, Any]]) -> None:
    """Each contender against the first."""
    baseline = None
    for name in cases[0]:
        runs = [case[name] for case in cases]
        tokens = [tokens_written(run) for run in runs]
        timings = {"tokens": tokens, "seconds": [run["seconds"] for run in runs]}
        line = f"{name:<22}{speed_line(timings, baseline := baseline or timings)}"
        if all(run.get("stats") for run in runs):
            totals = {key: sum(run["stats"][key] for run in runs) for key in (*COUNTS, *PHASES)}
            line += f"  {sum(tokens) / totals['target_passes']:.2f} tokens a pass"
            line += f"  bypassed {totals['bypassed'] / sum(tokens):.3f}"
            line += "".join(
                f"  {key} {totals[key] / sum(timings['seconds']):.0%}" for key in PHASES
            )
        print(line)


def main() -> None:
    arguments = parser(__doc__)
    names = [mode + variant for mode in MODES for variant in VARIANTS]
    arguments.add_argument("--contenders", nargs="+", choices=names, required=True)
    arguments.add_argument("--openvino", type=Path, help="its environment, with model/ and draft/")
    arguments.add_argument("--llama-cpp", type=Path, help="a folder with its server and models")
    arguments.add_argument("--ik-llama", type=Path, help="the same for ik_llama.cpp")
    arguments.add_argument(
        "--formats", nargs="+", default=list(LLAMA_FORMATS), help="for those two"
    )
    arguments.add_argument("--int4", type=Path, help="the model's int4 folder")
    arguments.add_argument("--gguf", type=Path, help="the model as a GGUF file")
    arguments.add_argument("--release", type=Path, help="a checkout whose exact mode runs too")
    arguments.add_argument("--groups", nargs="+", help="of Spec-Bench (default: all)")
    arguments.add_argument("--per-group", type=int, default=2)
    arguments.add_argument("--max-new-tokens", type=int, default=128)
    options = arguments.parse_args()
    if any(name.endswith(":gguf") for name in options.contenders) and not options.gguf:
        arguments.error("a contender on a GGUF file needs --gguf")
    groups = spec_bench(options.data, AutoTokenizer.from_pretrained(options.model))
    prompts = {
        f"{name} {at + 1}": groups[name][at]
        for at in range(options.per_group)
        for name in options.groups or groups
    }
    tally = Tally(options)
    results: Any = tally.results

    contenders = transformers_contenders(options)
    if options.release:
        contenders |= release_contenders(options)
    peers = {
        "openvino": openvino,
        "llama_cpp": functools.partial(llama_cpp, "llama", options.formats),
        "ik_llama": functools.partial(llama_cpp, "ik", options.formats),
    }
    for name, start in peers.items():
        if folder := getattr(options, name):
            contenders |= start(folder, [groups[each][-1] for each in TUNING], Tuner(tally, name))
    for contender in contenders.values():
        contender(groups["qa"][-1][-8:], WARM_UP_TOKENS)
    for turn, (case, prompt) in enumerate(prompts.items()):
        for name in rotated(list(contenders), turn):
            if name not in results[case]:
                results[case][name] = timed(contenders[name], prompt, options.max_new_tokens)
                tally.save()
    report([results[case] for case in prompts])


if __name__ == "__main__":
    main()
