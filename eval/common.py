"""What the benchmarks in this folder share."""

import argparse
import json
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_ahsd
from hf_ahsd.evaluation.results.intervals import paired_interval
from hf_ahsd.kernels.library import core_name
from hf_ahsd.kernels.timings.timing import device_name
from hf_ahsd.support.saving import save_files

DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
GROUPS = ("translation", "summarization", "qa", "math_reasoning", "rag")
_FEWEST_RUNS = 4  # for an interval

#: The "tokens" and the "seconds" of each run.
Runs = dict[str, list[float]]


def parser(
    description: str | None, data: str = "Spec-Bench's question.jsonl"
) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--data", required=True, type=Path, help=data)
    arguments.add_argument("--output", required=True, type=Path, help="the JSON file to write")
    arguments.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    arguments.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments.add_argument("--dtype", default="bfloat16")
    return arguments


def load(options: argparse.Namespace) -> tuple[Any, Any, Any]:
    """The target, the draft and the tokenizer."""
    model, draft = (
        AutoModelForCausalLM.from_pretrained(name, dtype=options.dtype).to(DEVICE)
        for name in (options.model, options.draft)
    )
    return model, draft, AutoTokenizer.from_pretrained(options.model)


def spec_bench(path: Path, tokenizer: Any) -> dict[str, list[list[int]]]:
    """The first turn of each question as token ids, by group, in file order."""
    groups = defaultdict(list)
    for line in path.read_text(encoding="utf-8").splitlines():
        row = json.loads(line)
        text = row["turns"][0]
        if tokenizer.chat_template:
            chat = [{"role": "user", "content": text}]
            ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        else:
            ids = tokenizer(text)["input_ids"]
        groups[row["category"] if row["category"] in GROUPS else "chat"].append(ids)
    return groups


def rotated(names: Sequence[Any], turn: int) -> list[Any]:
    """Each turn starts with another contender, so that drift in the machine favours none."""
    return [*names[turn % len(names) :], *names[: turn % len(names)]]


def speed_line(runs: Runs, baseline: Runs) -> str:
    """Tokens a second, and their ratio with a paired 95% bootstrap interval over the runs."""
    columns = [each[key] for each in (runs, baseline) for key in ("tokens", "seconds")]
    ours, theirs = (sum(each["tokens"]) / sum(each["seconds"]) for each in (runs, baseline))
    line = f"{ours:7.2f} tokens/s {ours / theirs:5.2f}x"
    if (count := len(runs["tokens"])) != len(baseline["tokens"]) or count < _FEWEST_RUNS:
        return line
    low, high = paired_interval(lambda a, b, c, d: (a / b) / (c / d), columns)
    return f"{line} [{low:.2f}, {high:.2f}]"


class Tally:
    """Keeps each contender's times and tokens, and saves them after every run, to resume from."""

    def __init__(self, options: argparse.Namespace, timed: bool = True) -> None:
        """Results that are not `timed` hold on another machine, and with other releases."""
        self._output = options.output
        self._header = {
            "format": "hf-ahsd-benchmark",
            "version": 2,
            "settings": {k: v for k, v in vars(options).items() if not isinstance(v, Path | None)},
            "versions": {
                each.__name__: each.__version__ for each in (hf_ahsd, torch, transformers)
            },
            "hardware": {
                "device": device_name(DEVICE),
                "threads": torch.get_num_threads(),
                "kernels": core_name(),
            },
        }
        self.results: dict[str, dict[str, Any]] = defaultdict(dict)
        self._turns: Counter[tuple[str, str]] = Counter()
        if self._output.exists():
            saved = json.loads(self._output.read_text())
            for key in self._header if timed else ("format", "version", "settings"):
                if saved[key] != self._header[key]:
                    raise SystemExit(f"{self._output} has other {key}. Choose another file.")
            self._header = {key: saved[key] for key in self._header}
            self.results.update(saved["results"])

    def time(self, case: str, contender: str, run: Callable[[], int]) -> None:
        """`run` returns how many tokens it wrote, which also waits for the device."""
        runs = self.results[case].setdefault(contender, {"tokens": [], "seconds": []})
        self._turns[case, contender] += 1
        if self._turns[case, contender] <= len(runs["tokens"]):
            return
        start = time.perf_counter()
        runs["tokens"].append(tokens := run())
        runs["seconds"].append(seconds := round(time.perf_counter() - start, 3))
        print(f"{case}, {contender}: {tokens} tokens in {seconds:.1f} s", flush=True)
        self.save()

    def save(self) -> None:
        text = json.dumps({**self._header, "results": self.results}, indent=1) + "\n"
        save_files({self._output: [text]}, is_ours=lambda _: True)  # its header has been checked

    def report(self) -> None:
        """Each contender against the first of its case."""
        for case, contenders in self.results.items():
            if not all(isinstance(x, dict) and "seconds" in x for x in contenders.values()):
                print(case, contenders)
                continue
            for name, runs in contenders.items():
                print(f"{case:<24}{name:<32}{speed_line(runs, next(iter(contenders.values())))}")
