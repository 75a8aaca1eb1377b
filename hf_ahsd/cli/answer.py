"""`hf-ahsd generate "prompt"`: streams the answer, then prints speed and statistics."""

import argparse
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import TextStreamer

from hf_ahsd.cli.shared import ahsd_arguments, budget_asked, disk_cache, printable, read_json_schema
from hf_ahsd.config import divergence_text, spread_seed
from hf_ahsd.frontend.routes.generate import generate
from hf_ahsd.frontend.schema.grammar import schema_processor
from hf_ahsd.io.loading.pair import Pair, choose_device
from hf_ahsd.io.loading.setup import Setup
from hf_ahsd.quantize.packing import pack_weights
from hf_ahsd.stats import AHSDStats, describe_kernels, note_on_core

_WARM_UP_TOKENS = 8


class _Printer(TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        super().on_finalized_text(printable(text), stream_end)


def run(options: argparse.Namespace) -> int:
    setup, settings = Setup.from_options(vars(options)), ahsd_arguments(options)
    schema, packs_later = read_json_schema(options), options.compare and setup.target_precision
    if packs_later:  # the model as it was is the baseline, and packing cannot be undone
        setup = dataclasses.replace(setup, target_precision=None, device=str(choose_device(setup)))
    pair = Pair.load(setup)
    inputs = pair.inputs([prompt := pair.encode(options.prompt)])
    with_ahsd = functools.partial(generate, pair.model, **pair.draft_arguments, **settings)

    def stream(decode: Callable[..., Any]) -> tuple[float, AHSDStats | None]:
        printer = _Printer(pair.tokenizer, skip_prompt=True, skip_special_tokens=True)
        arguments = {**inputs, **pair.decoding_arguments, **pair.stopping(inputs)}
        if schema is not None:  # as a processor, which plain decoding takes too
            end = arguments["eos_token_id"]
            arguments["logits_processor"] = [
                schema_processor(schema, pair.model, pair.tokenizer, end)
            ]
        torch.manual_seed(spread_seed(options.seed))
        start = time.perf_counter()
        output = decode(**arguments, streamer=printer, return_dict_in_generate=True)
        seconds = time.perf_counter() - start
        [answer] = pair.new_tokens(output.sequences, inputs)
        rate = len(answer) / seconds
        print(f"\n{len(answer)} tokens in {seconds:.2f} s: {rate:.1f} tokens/s")
        if pair.finish_reason(answer) == "length":
            print("The answer was cut off by --max-new-tokens or a full context.")
        if stats := getattr(output, "ahsd_stats", None):
            print(_describe(stats))
        return rate, stats

    contenders = {
        "Plain": pair.model.generate,
        "AHSD": functools.partial(with_ahsd, max_divergence=0),
    }
    if budget := budget_asked(options):
        contenders[f"Lossy AHSD at {divergence_text(budget)}"] = with_ahsd

    def race(suffix: str) -> Iterator[tuple[str, float]]:
        for contender, decode in contenders.items():
            name = contender + suffix
            # Each is timed warm: weights paged in, and the draft's copy built.
            short = {**pair.inputs([prompt[-4:]]), "max_new_tokens": _WARM_UP_TOKENS}
            if options.compile and contender != "Plain":  # which has to meet all its shapes
                short = dict(inputs)
            decode(**pair.decoding_arguments | short)
            print(f"== {name} ==", flush=True)
            rate, stats = stream(decode)
            print()
            if not (stats and stats.fallback):
                yield name, rate

    if not options.compare:
        with disk_cache(options, pair.model):
            stream(with_ahsd)
        return 0
    rates = dict(race(""))
    if packs_later:
        pack_weights(pair.model, options.target_precision)
        rates |= race(f" on an {options.target_precision} target")
    plain_rate = rates.pop("Plain")
    for name, rate in rates.items():
        print(f"{name} ran at {rate / plain_rate:.2f}x the speed of plain decoding.")
    return 0


def _describe(stats: AHSDStats) -> str:
    if stats.fallback:
        return f"Decoded by transformers, because {stats.fallback}."
    return (
        f"{stats.target_passes} target passes ({stats.tokens_per_target_pass:.2f} tokens each), "
        f"{stats.draft_passes} draft passes\n"
        f"{stats.bypassed} bypassed, {stats.accepted} accepted, {stats.relaxed} relaxed, "
        f"{stats.corrected} corrected, {stats.decoded} decoded\n"
        f"{stats.diverged:.3g} diverged ({stats.divergence:.1%}), regret {stats.regret:.2f} nats\n"
        f"{stats.prefill_seconds:.2f} s reading {stats.prompt_tokens} prompt tokens, "
        f"{stats.draft_seconds:.2f} s drafting, {stats.verify_seconds:.2f} s verifying\n"
        f"The target ran on {describe_kernels(stats)}.\n{note_on_core(stats)}"
    ) + (
        f"The draft never ran, because {stats.draft_unused}."
        if stats.draft_unused
        else f"{stats.acceptance_rate:.0%} of the proposals that the target judged were kept"
    )
