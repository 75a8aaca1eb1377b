"""Contenders that run in processes of their own: OpenVINO, llama.cpp and another release."""

import argparse
import atexit
import contextlib
import functools
import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from eval.runtimes.tuning import Trial, Tuner

#: Writes up to so many tokens after a prompt, and returns what to record.
Contender = Callable[[list[int], int], dict[str, Any]]

Prompts = list[list[int]]

HERE = Path(__file__).parent
WARM_UP_TOKENS = 6
_TUNING_TOKENS = 96
_OPENVINO_BLOCKS = (2, 3, 4, 6)
LLAMA_FORMATS = ("Q8_0", "Q4_K_M")
IK_LOOKUP = "--spec-type ngram-mod:n_max=8,n_min=1,ngram_size_n=3"
#: For llama.cpp and ik_llama.cpp: the settings to try alone, and the ways to speculate.
_LLAMA_SETTINGS = {
    "llama": (
        ["--flash-attn on", "--flash-attn off"],
        [
            "--spec-type draft-simple --spec-draft-n-max 2",
            "--spec-type draft-simple --spec-draft-n-max 3",
            "--spec-type draft-simple --spec-draft-n-max 7 --spec-draft-p-min 0.6",
            "--spec-type ngram-simple",
        ],
    ),
    "ik": (
        ["-fa on", "-fa on -rtr", "-fa off -rtr"],
        [
            "--spec-type draft:n_max=2,p_min=0",
            "--spec-type draft:n_max=3,p_min=0",
            "--spec-type draft:n_max=7,p_min=0.6",
            IK_LOOKUP,
        ],
    ),
}
_LLAMA_START_SECONDS = 120


def timed(contender: Contender, prompt: list[int], limit: int) -> dict[str, Any]:
    start = time.perf_counter()
    return contender(prompt, limit) | {"seconds": time.perf_counter() - start}


def tokens_written(run: dict[str, Any]) -> int:
    """ik_llama.cpp's server counts its tokens, but does not return them."""
    return run["timings"]["predicted_n"] if run["tokens"] is None else len(run["tokens"])


class Worker:
    """A script that answers each line of JSON with another, after a first line about itself."""

    def __init__(self, *command: Any, **environment: str) -> None:
        self._process: Any = subprocess.Popen(
            [*command, str(torch.get_num_threads())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | environment,
        )
        self.about = json.loads(self._process.stdout.readline())

    def ask(self, *request: Any) -> Any:
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())


class Release:
    """Exact mode, as the checkout in `folder` runs it."""

    def __init__(self, folder: Path, options: argparse.Namespace) -> None:
        script, models = HERE / "release_worker.py", (options.model, options.draft, options.dtype)
        self._worker = Worker(sys.executable, script, *models, PYTHONPATH=str(folder))
        if folder.resolve() not in Path(self._worker.about).resolve().parents:
            raise SystemExit(f"{folder} is no checkout of hf_ahsd.")

    def generate(self, precision: str | None, **arguments: Any) -> torch.Tensor:
        inputs = {name: arguments.pop(name).tolist() for name in ("input_ids", "attention_mask")}
        return torch.tensor(self._worker.ask(precision, inputs, arguments))


def openvino(folder: Path, tuning_prompts: Prompts, tuner: Tuner) -> dict[str, Contender]:
    command = folder / "bin/python", HERE / "openvino_worker.py", folder / "model", folder / "draft"
    worker = Worker(*command, CI="true")  # which turns its telemetry off
    tuner.notes["version"] = worker.about

    def write(block: int, prompt: list[int], limit: int) -> dict[str, Any]:
        return {"tokens": worker.ask(prompt, limit, block)}

    def trial(block: str, prompt: list[int]) -> Trial:
        return _trial(functools.partial(write, int(block)), prompt)

    best = tuner.fastest("block", list(map(str, _OPENVINO_BLOCKS)), tuning_prompts, trial)
    return {
        "openvino": functools.partial(write, 0),
        "openvino-draft": functools.partial(write, int(best)),
    }


class LlamaServer:
    """`folder` holds llama-server, model-FORMAT.gguf and draft-Q8_0.gguf."""

    def __init__(
        self, folder: Path, weights: str, flags: str, slots: int = 1, context: int = 2048
    ) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.address = f"http://127.0.0.1:{port}"
        settings = f"--host 127.0.0.1 --port {port} --threads {torch.get_num_threads()} {flags}"
        settings += f" --parallel {slots} --ctx-size {context * slots} --cache-ram 0 --log-disable"
        command = [folder / "llama-server", "--model", folder / f"model-{weights}.gguf"]
        if "--spec-type draft" in flags:
            command += ["--model-draft", folder / "draft-Q8_0.gguf"]
        self._process = subprocess.Popen([*command, *settings.split()])
        atexit.register(self.close)
        deadline = time.monotonic() + _LLAMA_START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                self.version = self._ask("props").get("build_info")
                return
            time.sleep(0.02)
        raise SystemExit(f"llama-server did not start, with {settings}.")

    def __call__(self, prompt: list[int], limit: int) -> dict[str, Any]:
        greedy = {"temperature": 0, "samplers": ["top_k"], "top_k": 1}
        request = {"prompt": prompt, "n_predict": limit, "cache_prompt": False, **greedy}
        answer = self._ask("completion", request | {"return_tokens": True})
        return {"tokens": answer.get("tokens"), "timings": answer["timings"]}

    def close(self) -> None:
        self._process.terminate()
        self._process.wait()

    def _ask(self, path: str, content: Any = None) -> Any:
        body = content and json.dumps(content).encode()
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"{self.address}/{path}", body) as response:
            return json.load(response)


def llama_cpp(
    peer: str, formats: list[str], folder: Path, tuning_prompts: Prompts, tuner: Tuner
) -> dict[str, Contender]:
    contenders: dict[str, Contender] = {}
    settings, speculations = _LLAMA_SETTINGS[peer]
    if not (folder / "draft-Q8_0.gguf").exists():  # llama.cpp takes none of another family
        speculations = [each for each in speculations if "draft" not in each]
    for weights in formats:

        def trial(flags: str, prompt: list[int], weights: str = weights) -> Trial:
            with contextlib.closing(LlamaServer(folder, weights, flags)) as server:
                return _trial(server, prompt)

        alone = tuner.fastest(weights, settings, tuning_prompts, trial)
        ways = [f"{alone} {each}" for each in speculations]
        speculating = tuner.fastest(f"{weights}, speculating", ways, tuning_prompts, trial)
        for suffix, flags in (("", alone), ("-draft", speculating)):
            contenders[f"{peer}-{weights}{suffix}"] = server = LlamaServer(folder, weights, flags)
            tuner.notes["version"] = server.version
    return contenders


def _trial(contender: Contender, prompt: list[int]) -> Trial:
    contender(prompt[-4:], 2)
    run = timed(contender, prompt, _TUNING_TOKENS)
    return tokens_written(run), round(run["seconds"], 3)
