"""A long prompt in int8: the memory that it adds, its prefill, and the decoding after it.

The peer is ik_llama.cpp's server, at the fastest of several formats and settings. It is slow here,
so it gets one turn, on the first question.
"""

import argparse
import contextlib
import itertools
import statistics
import time
from pathlib import Path
from typing import Any

import torch

import hf_ahsd
from eval.common import Tally, load, parser, rotated, spec_bench
from eval.runtimes.contenders import IK_LOOKUP, LlamaServer, Prompts
from eval.runtimes.tuning import Trial, Tuner
from hf_ahsd.evaluation.environment import PeakMemory

LONG, NEW_TOKENS, TURNS = 4000, 128, 3
TUNING_LENGTHS, TUNING_NEW_TOKENS = (600, 800, 1000), 24
OURS = "hf_ahsd"
SUM_UP = "Sum up each of these articles at length."
#: The first answer mostly copies the prompt, which is lookup's best case. The second cannot.
QUESTIONS = {"a summary": SUM_UP, "a letter": "Write a long letter to a friend about this news."}
_PEER_CONTEXT = LONG + 1024
#: Each is a format, and then the flags.
_PEER_SETTINGS = (
    *("Q8_0 -fa on -rtr", "Q8_0 -fa on -rtr -ctk q8_0 -ctv q8_0"),
    *("Q4_K_M -fa on", "Q4_K_M -fa on -rtr", "Q4_K_M -fa on -rtr -ctk q8_0 -ctv q8_0"),
)
# Its draft reads a prompt as one batch, and aborts if that is too small.
_PEER_DRAFT = f"--spec-type draft:n_max=3,p_min=0 --batch-size {_PEER_CONTEXT}"


def long_prompt(
    options: argparse.Namespace, tokenizer: Any, length: int, question: str = SUM_UP
) -> list[int]:
    """News articles, and a question about them."""
    articles = spec_bench(options.data, tokenizer)["summarization"]
    text = tokenizer.decode(list(itertools.chain(*articles)), skip_special_tokens=True)
    chat = [{"role": "user", "content": f"{text}\n\n{question}"}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    return [*ids[: length - 20], *ids[-20:]]


def run_ours(model: Any, draft: Any, prompt: list[int], limit: int) -> dict[str, float]:
    """The draft's reading of the prompt counts as prefill."""
    ids, memory, start = torch.tensor([prompt]), PeakMemory(model.device), time.perf_counter()
    with hf_ahsd.enable(model, draft) as handle:
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=limit)
    seconds, stats = time.perf_counter() - start, handle.last_stats
    return {
        "prefill": stats.prefill_seconds,
        "decoding": seconds - stats.prefill_seconds,
        "tokens": stats.new_tokens - 1,
        "added MiB": memory.added_bytes() / 2**20,
    }


def run_peer(folder: Path, setting: str, prompt: list[int], limit: int) -> dict[str, float]:
    weights, flags = setting.split(maxsplit=1)
    with contextlib.closing(LlamaServer(folder, weights, flags, context=_PEER_CONTEXT)) as server:
        server(prompt[-8:], 4)
        timings = server(prompt, limit)["timings"]
    return {
        "prefill": timings["prompt_ms"] / 1e3,
        "decoding": timings["predicted_ms"] / 1e3,
        "tokens": timings["predicted_n"] - 1,
    }


def peer_settings(folder: Path, prompts: Prompts, tally: Tally) -> list[str]:
    """The fastest setting alone, with the draft, and with its own lookup."""

    def trial(setting: str, prompt: list[int]) -> Trial:
        run = run_peer(folder, setting, prompt, TUNING_NEW_TOKENS)
        # Reading is most of the work here, and every setting writes as many tokens.
        return len(prompt), round(run["prefill"] + run["decoding"], 3)

    best = Tuner(tally, "tuning").fastest("ik_llama", _PEER_SETTINGS, prompts, trial)
    return [best, f"{best} {_PEER_DRAFT}", f"{best} {IK_LOOKUP}"]


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--ik-llama", type=Path, help="a folder with its server and models")
    options = arguments.parse_args()
    tally, (model, draft, tokenizer) = Tally(options), load(options)
    hf_ahsd.pack_weights(model, precision="int8")
    folder = options.ik_llama
    shorter = [long_prompt(options, tokenizer, length) for length in TUNING_LENGTHS]
    peers = peer_settings(folder, shorter, tally) if folder else []
    run_ours(model, draft, shorter[0][-50:], 16)

    for turn, case in itertools.product(range(TURNS), QUESTIONS):
        prompt = long_prompt(options, tokenizer, LONG, QUESTIONS[case])
        for name in rotated([OURS, *peers, f"{OURS}, no draft"], turn):
            if len(runs := tally.results[case].setdefault(name, [])) > turn:
                continue
            if name in peers:
                runs.append(run_peer(folder, name, prompt, NEW_TOKENS))
            else:
                runs.append(run_ours(model, draft if name == OURS else None, prompt, NEW_TOKENS))
            tally.save()
        peers = []

    for case in QUESTIONS:
        for name, runs in tally.results[case].items():
            mean = {key: statistics.fmean(run[key] for run in runs) for key in runs[0]}
            print(f"{case}, {name}:", ", ".join(f"{key} {x:.1f}" for key, x in mean.items()))


if __name__ == "__main__":
    main()
