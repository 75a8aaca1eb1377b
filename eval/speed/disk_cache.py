"""A second process asks another question about a long prompt, with the prefix cache on disk."""

import argparse
import multiprocessing
import tempfile
import time
from typing import Any

import torch

import hf_ahsd
from eval.common import Tally, load, parser
from eval.speed.long_prompts import LONG, SUM_UP, long_prompt

QUESTIONS = SUM_UP, "Which people are named in these articles?"


class FirstToken:
    """A streamer that notes when the first new token comes."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def ask(options: argparse.Namespace, question: str, folder: str | None) -> dict[str, Any]:
    model, draft, tokenizer = load(options)
    hf_ahsd.pack_weights(model, precision="int8")
    ids = torch.tensor([long_prompt(options, tokenizer, LONG, question)])
    streamer, start = FirstToken(), time.perf_counter()
    with hf_ahsd.enable(model, draft, prefix_cache_dir=folder) as handle:
        output = model.generate(ids, max_new_tokens=32, streamer=streamer)
    return {
        "seconds to the first token": round(streamer.times[1] - start, 2),
        "tokens read": handle.last_stats.prompt_tokens,
        "answer": output[0, LONG:].tolist(),
    }


def main() -> None:
    options = parser(__doc__).parse_args()
    tally = Tally(options)
    results = tally.results[f"{LONG} tokens"]
    with tempfile.TemporaryDirectory() as folder:
        for name, question, cache in (
            ("first process", QUESTIONS[0], folder),
            ("second process", QUESTIONS[1], folder),
            ("no cache", QUESTIONS[1], None),
        ):
            with multiprocessing.get_context("spawn").Pool(1) as process:
                results[name] = process.apply(ask, (options, question, cache))
            tally.save()
            print(name, {key: value for key, value in results[name].items() if key != "answer"})
    print("The same tokens:", results["second process"]["answer"] == results["no cache"]["answer"])


if __name__ == "__main__":
    main()
