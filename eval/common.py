"""What the benchmarks in this folder share."""

import argparse
import json
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_ahsd.models.accelerator import device_name

DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
GROUPS = ("translation", "summarization", "qa", "math_reasoning", "rag")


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


class Tally:
    """Adds up each contender's time and tokens, and saves them after every run, to resume from."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._output = options.output
        self._header = {
            "format": "hf-ahsd-benchmark",
            "version": 1,
            "settings": {k: v for k, v in vars(options).items() if not isinstance(v, Path)},
            "versions": {name: version(name) for name in ("hf_ahsd", "torch", "transformers")},
            "hardware": {"device": device_name(DEVICE), "threads": torch.get_num_threads()},
        }
        self.results: dict[str, dict[str, dict[str, float]]] = defaultdict(dict)
        self._turns: Counter[tuple[str, str]] = Counter()
        if self._output.exists():
            saved = json.loads(self._output.read_text())
            if saved["settings"] != self._header["settings"]:
                raise SystemExit(f"{self._output} has other settings. Choose another --output.")
            self.results.update(saved["results"])

    def time(self, case: str, contender: str, run: Callable[[], int]) -> None:
        """`run` returns how many tokens it wrote, which also waits for the device."""
        total = self.results[case].get(contender, {"seconds": 0.0, "tokens": 0, "runs": 0})
        self._turns[case, contender] += 1
        if self._turns[case, contender] <= total["runs"]:
            return
        start = time.perf_counter()
        this = {"tokens": run(), "seconds": time.perf_counter() - start, "runs": 1}
        self.results[case][contender] = {key: total[key] + this[key] for key in total}
        print(
            f"{case}, {contender}: {this['tokens']} tokens in {this['seconds']:.1f} s", flush=True
        )
        self.save()

    def save(self) -> None:
        self._output.parent.mkdir(parents=True, exist_ok=True)
        self._output.write_text(
            json.dumps({**self._header, "results": self.results}, indent=1) + "\n"
        )

    def report(self) -> None:
        """Each contender against the first of its case."""
        for case, contenders in self.results.items():
            if not all(isinstance(each, dict) for each in contenders.values()):  # counts
                print(case, contenders)
                continue
            rates = {name: each["tokens"] / each["seconds"] for name, each in contenders.items()}
            baseline = next(iter(rates.values()))
            for name, rate in rates.items():
                print(f"{case:<24}{name:<36}{rate:8.2f} tokens/s {rate / baseline:6.2f}x")
