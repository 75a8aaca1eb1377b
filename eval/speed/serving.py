"""Many callers at once, on an int8 target in exact mode.

`clients` compares our server with those of llama.cpp, ik_llama.cpp and another release.
`adapters` compares clients that have an adapter each with clients that share one.
`neighbours` times a small request beside others, some of them with costly schemas.
`soak` sends many requests, some of them broken, and watches its memory.
"""

import argparse
import contextlib
import functools
import http.client
import itertools
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import peft
from transformers import AutoTokenizer

import hf_ahsd
from eval.common import Tally, parser, rotated, spec_bench
from eval.runtimes.contenders import LlamaServer, Prompts
from eval.runtimes.tuning import Trial, Tuner

GROUPS = ("chat", "translation", "qa", "math_reasoning")
NEW_TOKENS, CLIENTS, PER_TURN, TURNS = 64, 4, 8, 4
#: For each peer, a format and then the flags.
PEER_SETTINGS = {
    "llama_cpp": (
        *("Q8_0 --flash-attn off", "Q4_K_M --flash-attn off", "Q4_K_M --flash-attn on"),
        "Q4_K_M --flash-attn off --spec-type draft-simple --spec-draft-n-max 3",
    ),
    "ik_llama": ("Q8_0 -fa on -rtr", "Q4_K_M -fa on", "Q4_K_M -fa on -rtr", "Q4_K_M -fa off -rtr"),
}
HEAD_START_SECONDS = 2
SOAK_REQUESTS, SOAK_PROMPTS, SOAK_TOKENS = 5000, 99, 8


def turn_of(prompts: Prompts, turn: int) -> Prompts:
    return prompts[turn * PER_TURN :][:PER_TURN]


@contextlib.contextmanager
def our_server(
    options: argparse.Namespace, *flags: str, checkout: Path | None = None
) -> Iterator[tuple[str, int]]:
    """Its address and its process id."""
    command = [sys.executable, "-m", "hf_ahsd", "serve", "--port=0", f"--model={options.model}"]
    command += ["--target-precision=int8", "--max-divergence=0", *flags]
    with subprocess.Popen(command, cwd=checkout, stderr=subprocess.PIPE, text=True) as process:
        try:
            lines: Any = process.stderr
            greeting = next(line for line in lines if line.startswith("Serving"))
            yield greeting.split()[-1], process.pid
        finally:
            process.terminate()


def post(address: str, body: str) -> http.client.HTTPConnection:
    connection = http.client.HTTPConnection(urlsplit(address).netloc, timeout=300)
    connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
    return connection


def request(prompt: list[int], limit: int, **fields: Any) -> str:
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    return json.dumps(
        {"prompt": prompt, "max_tokens": limit, "temperature": 0, **streaming, **fields}
    )


def complete(
    address: str, limit: int, prompt: list[int], model: str | None = None
) -> tuple[str, int, float]:
    """The text, its tokens, and the seconds to its first chunk."""
    start = time.perf_counter()
    with contextlib.closing(post(address, request(prompt, limit, model=model))) as connection:
        lines = (line[6:] for line in connection.getresponse() if line.startswith(b"data: {"))
        chunks = [(json.loads(line), time.perf_counter() - start) for line in lines]
    text = "".join(choice["text"] for chunk, _ in chunks for choice in chunk["choices"])
    return text, chunks[-1][0]["usage"]["completion_tokens"], chunks[0][1]


def answers(address: str, batch: Prompts, limit: int) -> list[tuple[str, int, float]]:
    ask = functools.partial(complete, address, limit)
    return list(ThreadPoolExecutor(CLIENTS).map(ask, batch))


def clients(options: argparse.Namespace, prompts: Prompts, tally: Tally) -> None:
    def serve(name: str, address: str, batch: Prompts) -> int:
        _, tokens, waits = zip(*answers(address, batch, NEW_TOKENS), strict=True)
        tally.results["clients"][name].setdefault("first token", []).extend(waits)
        return sum(tokens)

    def started(peer: str, setting: str) -> Any:
        weights, flags = setting.split(maxsplit=1)
        return contextlib.closing(LlamaServer(getattr(options, peer), weights, flags, CLIENTS))

    def trial(peer: str, setting: str, batch: Prompts) -> Trial:
        with started(peer, setting) as server:
            answers(server.address, prompts[-1:], 2)
            start = time.perf_counter()
            _, tokens, _ = zip(*answers(server.address, batch, NEW_TOKENS // 2), strict=True)
            return sum(tokens), round(time.perf_counter() - start, 3)

    tuner = Tuner(tally, "tuning")
    tuning = [prompts[start : start + CLIENTS] for start in range(-4 * CLIENTS, -CLIENTS, CLIENTS)]
    with contextlib.ExitStack() as servers:
        addresses = {}
        for peer, settings in PEER_SETTINGS.items():
            if getattr(options, peer):
                best = tuner.fastest(peer, settings, tuning, functools.partial(trial, peer))
                addresses[peer] = servers.enter_context(started(peer, best)).address
        flags = f"--draft={options.draft}", f"--batch-size={CLIENTS}"
        if options.release:
            released = our_server(options, *flags, checkout=options.release)
            addresses["release"] = servers.enter_context(released)[0]
        addresses["hf-ahsd serve"] = servers.enter_context(our_server(options, *flags))[0]
        for address in addresses.values():
            answers(address, prompts[-1:], 4)
        for turn in range(TURNS):
            for name in rotated(list(addresses), turn):
                work = name, addresses[name], turn_of(prompts, turn)
                tally.time("clients", name, functools.partial(serve, *work))
    for name, runs in tally.results["clients"].items():
        print(
            f"{name}: a median of {statistics.median(runs['first token']):.2f} s to a first token"
        )


def save_adapters(options: argparse.Namespace, folder: str) -> list[str]:
    """Random, of rank 16 on all linear layers, and too weak to lose the draft. Returns flags."""
    config = peft.LoraConfig(
        r=16, lora_alpha=0.05, target_modules="all-linear", init_lora_weights=False
    )
    model = peft.get_peft_model(hf_ahsd.load(options.model)[0], config, "0")
    for number in range(1, CLIENTS):
        model.add_adapter(str(number), config)
    model.save_pretrained(folder)
    return [f"--adapter={number}={folder}/{number}" for number in range(CLIENTS)]


def adapters(options: argparse.Namespace, prompts: Prompts, tally: Tally) -> None:
    names = {"one adapter": ["0"] * CLIENTS, "an adapter each": list(map(str, range(CLIENTS)))}
    flags = f"--draft={options.draft}", f"--batch-size={CLIENTS}", "--prefix-cache=0"
    with contextlib.ExitStack() as held:
        folder = held.enter_context(tempfile.TemporaryDirectory())
        address, _ = held.enter_context(
            our_server(options, *flags, *save_adapters(options, folder))
        )
        ask, texts = functools.partial(complete, address, NEW_TOKENS), {}

        def serve(name: str, batch: Prompts) -> int:
            texts[name], tokens, _ = zip(
                *ThreadPoolExecutor(CLIENTS).map(ask, batch, names[name]), strict=True
            )
            return sum(tokens)

        answers(address, prompts[-1:], 4)
        for turn in range(TURNS):
            batch = turn_of(prompts, turn)[:CLIENTS]
            for name in rotated(list(names), turn):
                tally.time("clients", name, functools.partial(serve, name, batch))
        alone = tuple(text for text, *_ in map(ask, batch, names["an adapter each"]))
    tally.results["checks"]["the answers are those that each gets alone"] = (
        alone == texts["an adapter each"]
    )
    tally.save()


def neighbours(options: argparse.Namespace, prompts: Prompts, tally: Tally) -> None:
    def with_pattern(pattern: str) -> dict[str, Any]:
        schema = {"schema": {"type": "string", "pattern": pattern}}
        # Without a bias, the string could end before its masks get slow.
        bias = {str(token): -100 for token in quotes}
        return {
            "response_format": {"type": "json_schema", "json_schema": schema},
            "logit_bias": bias,
        }

    vocabulary = AutoTokenizer.from_pretrained(options.model).get_vocab()
    quotes = [number for token, number in vocabulary.items() if '"' in token]
    others = {
        "a plain request": [{"ignore_eos": True}],
        "slow masks": [with_pattern(r"^(\S+\s*){1,200}$")],
        "two slow compiles": [with_pattern(rf"^(\w+\s?){{1,{most}}}$") for most in (100, 101)],
    }
    with our_server(options, f"--draft={options.draft}", "--prefix-cache=0") as (address, _):
        answers(address, prompts[-1:], 4)
        for turn in range(TURNS):
            for name in rotated(list(others), turn):
                with contextlib.ExitStack() as connections:
                    for fields in others[name]:
                        sent = post(address, request(prompts[-1], 2000, **fields))
                        connections.callback(sent.close)
                    time.sleep(HEAD_START_SECONDS)
                    small = functools.partial(complete, address, NEW_TOKENS // 2, prompts[turn])
                    tally.time("beside", name, lambda small=small: small()[1])


def soak(options: argparse.Namespace, prompts: Prompts, tally: Tally) -> None:
    with our_server(options, "--prefix-cache=64MB") as (address, pid):
        ask = functools.partial(complete, address, SOAK_TOKENS)
        alone = [ask(prompt)[0] for prompt in prompts[:SOAK_PROMPTS]]

        def send(number: int) -> str:
            prompt = prompts[at := number % SOAK_PROMPTS]
            if number % 10:
                return "right" if ask(prompt)[0] == alone[at] else "wrong"
            body = request(prompt, 500)
            with contextlib.closing(post(address, body[: -9 if number % 20 else None])) as sent:
                return f"broken, status {sent.getresponse().status}"

        outcomes, resident = Counter[str](), []
        for start in range(0, SOAK_REQUESTS, 250):
            outcomes.update(ThreadPoolExecutor(8).map(send, range(start, start + 250)))
            status = Path(f"/proc/{pid}/status").read_text()
            resident.append(int(re.findall(r"VmRSS:\s*(\d+)", status)[0]) // 1024)
            tally.results["soak"] = {**outcomes, "MiB after each 250": resident}
            tally.save()


def main() -> None:
    arguments = parser(__doc__)
    benchmarks = {each.__name__: each for each in (clients, adapters, neighbours, soak)}
    arguments.add_argument("benchmark", choices=benchmarks)
    arguments.add_argument("--llama-cpp", type=Path, help="a folder with its server and models")
    arguments.add_argument("--ik-llama", type=Path, help="the same for ik_llama.cpp")
    arguments.add_argument("--release", type=Path, help="a checkout whose server runs too")
    options = arguments.parse_args()
    benchmark = benchmarks[vars(options).pop("benchmark")]
    groups = spec_bench(options.data, AutoTokenizer.from_pretrained(options.model))
    prompts = list(itertools.chain.from_iterable(zip(*map(groups.get, GROUPS), strict=False)))
    benchmark(options, prompts, tally := Tally(options))
    tally.report()


if __name__ == "__main__":
    main()
