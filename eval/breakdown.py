"""Where the time of an AHSD call goes: the two models' passes, and all else."""

import contextlib
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from common import Tally, load, parser, spec_bench

import hf_ahsd
from hf_ahsd.models.draft import DraftForward
from hf_ahsd.models.stock import StockForward

WIDEST_STEP = 33  # a pass over more tokens is reading a prompt


@contextlib.contextmanager
def timing(forward_class: type, name: str, totals: Counter[str]) -> Iterator[None]:
    untimed = forward_class.__call__

    def timed(forward: Any, block: Any, *arguments: Any) -> torch.Tensor:
        start = time.perf_counter()
        logits = untimed(forward, block, *arguments)
        logits[0, 0, 0].item()  # waits for the device
        part = f"{name} {'prefill' if block.tokens.shape[1] > WIDEST_STEP else 'steps'}"
        totals[f"{part}, seconds"] += time.perf_counter() - start
        totals[f"{part}, passes"] += 1
        return logits

    with mock.patch.object(forward_class, "__call__", timed):
        yield


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--groups", nargs="+", help="of Spec-Bench (default: all)")
    options = arguments.parse_args()
    model, draft, tokenizer = load(options)
    groups = spec_bench(options.data, tokenizer)
    prompts = [groups[name][0] for name in options.groups or groups]

    def generate(prompt: list[int], limit: int) -> int:
        ids = torch.tensor([prompt], device=model.device)
        arguments = {"assistant_model": draft, "max_new_tokens": limit, "do_sample": False}
        return hf_ahsd.generate(model, ids, **arguments).shape[1] - len(prompt)

    generate(prompts[0][-8:], 8)
    totals: Counter[str] = Counter()
    with timing(StockForward, "target", totals), timing(DraftForward, "draft", totals):
        start = time.perf_counter()
        tokens = sum(generate(prompt, 128) for prompt in prompts)
        seconds = time.perf_counter() - start
    in_passes = sum(value for name, value in totals.items() if name.endswith("seconds"))
    figures = {**totals, "all else, seconds": seconds - in_passes, "tokens": tokens}

    tally = Tally(options)
    tally.results[f"{len(prompts)} prompts"]["AHSD"] = figures
    tally.save()
    for name, value in sorted(figures.items()):
        print(f"{name:<28}{value:8.1f}")


if __name__ == "__main__":
    main()
