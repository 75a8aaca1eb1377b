"""Runs the benchmarks one after another. Run it again to resume."""

import argparse
import json
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
PLAIN_SCORES = HERE / "results/quality-plain.json"
CHAT_PROMPTS = HERE / "speed/chat_prompts.txt"
LONGEST_PIECE = 25 * 60  # seconds; a longer part is stopped, and started again from its file

_PEERS = "--per-group 1 --contenders exact:int8 exact:int4 exact"
_GGUF_PEERS = "--formats Q4_K_M --per-group 1 --contenders auto:gguf no-draft:gguf no-draft:int4"
_STOCK = (
    "--groups translation math_reasoning qa chat --per-group 1 --max-new-tokens 64 --contenders "
    "plain plain:fp32 assisted:fp32 plain:packed exact plain:int8 no-draft:int8 exact:int8"
)
_GRANITE = "--model ibm-granite/granite-3.1-1b-a400m-instruct"
_SMOLLM3 = "--model HuggingFaceTB/SmolLM3-3B"
_3B_PEERS = f"{_SMOLLM3} --formats Q4_K_M --per-group 1 --contenders auto:gguf no-draft:gguf"
_EXPERTS_PEERS = f"{_GRANITE} --per-group 1 --contenders auto:gguf auto:int8 auto:int4"
#: Each part's commands, which all get `--output FOLDER/PART.json`.
PARTS = {
    "int4-quantizing": ["speed.quantizing {data} {int4}"],
    "int4-quantizing-experts": [f"speed.quantizing {{data}} {{int4_of_experts}} {_GRANITE}"],
    "loss": ["quality.weights_loss {data} {int4} {gguf}"],
    "loss-3b": [f"quality.weights_loss {{data}} {{gguf_of_3b}} {_SMOLLM3}"],
    "loss-experts": [
        f"quality.weights_loss {{data}} {{int4_of_experts}} {{gguf_of_experts}} {_GRANITE}"
    ],
    "peers": [f"speed.peers {{data}} {{int4}} {{peers}} {_PEERS}"],
    "peers-3b": [f"speed.peers {{data}} {{gguf_of_3b}} {{peers_of_3b}} {_3B_PEERS}"],
    "peers-experts": [
        "speed.peers {data} {int4_of_experts} {gguf_of_experts} {peers_of_experts} "
        + _EXPERTS_PEERS
    ],
    "peers-gguf": [f"speed.peers {{data}} {{int4}} {{gguf}} {{ik}} {_GGUF_PEERS}"],
    "loss-gguf": ["quality.gguf_loss {data} {gguf}"],
    "loading": ["speed.loading {data} {gguf}"],
    "hybrid": ["speed.hybrid {data}"],
    "transformers": [f"speed.peers {{data}} {_STOCK}"],
    "auto": ["speed.auto {data}"],
    "cores": ["speed.cores {data}"],
    "serving": ["speed.serving clients {data} {servers}"],
    "adapters": ["speed.serving adapters {data}"],
    "neighbours": ["speed.serving neighbours {data}"],
    "rollouts": ["speed.rollouts {data}"],
    "long-prompts": ["speed.long_prompts {data} {ik}"],
    "prefill": ["speed.prefill {data} {release}"],
    "disk-cache": ["speed.disk_cache {data}"],
    "soak": ["speed.serving soak {data} --model HuggingFaceTB/SmolLM2-135M-Instruct"],
    "quality": [
        f"quality.task_scores {task} {{{data}}} {{kept}}"
        for task, data in (("gsm8k", "gsm8k"), ("translation", "data"), ("summarization", "data"))
    ],
    "prediction": ["speed.prediction {data}"],
    "recycling": ["speed.recycling {chat_prompts}"],
    "block-head": ["speed.block_head {data}"],
    "budgets": ["speed.budgets {chat_prompts}"],
    "int4-quality": ["quality.task_scores gsm8k {gsm8k} {kept} {int4}"],
}


def run_in_pieces(command: list[str], output: Path) -> None:
    while True:
        before = output.exists() and output.read_bytes()
        piece = subprocess.Popen([*command, "--output", output])
        try:
            if status := piece.wait(LONGEST_PIECE):
                raise subprocess.CalledProcessError(status, command)
            return
        except subprocess.TimeoutExpired:
            piece.send_signal(signal.SIGINT)  # so that it ends the servers that it started
            piece.wait()
            if before == (output.exists() and output.read_bytes()):
                raise


def handed_on(options: argparse.Namespace, *names: str, inside: str = "") -> str:
    given = {name.replace("_", "-"): getattr(options, name) for name in names}
    return shlex.join(f"--{name}={value / inside}" for name, value in given.items() if value)


def peers_file(options: argparse.Namespace, inside: str = "") -> str:
    peer = options.llama_cpp or options.ik_llama
    return shlex.quote(f"--gguf={peer / inside / 'model-Q4_K_M.gguf'}") if peer else ""


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument(
        "parts", nargs="*", help=f"of {', '.join(PARTS)} (default: all but the task scores)"
    )
    arguments.add_argument("--data", required=True, type=Path, help="Spec-Bench's question.jsonl")
    arguments.add_argument("--gsm8k", type=Path, help="GSM8K's test.jsonl, for the part `quality`")
    arguments.add_argument("--output", required=True, type=Path, help="the folder to write")
    arguments.add_argument("--openvino", type=Path, help="its environment, with model/ and draft/")
    arguments.add_argument("--llama-cpp", type=Path, help="a folder with its server and models")
    arguments.add_argument("--ik-llama", type=Path, help="the same for ik_llama.cpp")
    arguments.add_argument(
        "--release", type=Path, help="a checkout of another release, to time too"
    )
    options = arguments.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        arguments.error(f"there is no part {unknown.pop()!r}")
    if any(part.endswith("quality") for part in options.parts) and not options.gsm8k:
        arguments.error("the task scores need --gsm8k")

    with tempfile.TemporaryDirectory() as scratch:
        lines = options.data.read_text(encoding="utf-8").splitlines()
        even = [line for line in lines if json.loads(line)["question_id"] % 2 == 0]
        (data := Path(scratch, "question.jsonl")).write_text("\n".join(even), encoding="utf-8")
        fields = {
            "int4": shlex.quote(f"--int4={options.output / 'int4'}"),
            "int4_of_experts": shlex.quote(f"--int4={options.output / 'int4-experts'}"),
            "gguf": peers_file(options),
            "gguf_of_3b": peers_file(options, inside="3b"),
            "gguf_of_experts": peers_file(options, inside="experts"),
            "data": shlex.quote(f"--data={data}"),
            "chat_prompts": shlex.quote(f"--data={CHAT_PROMPTS}"),
            "gsm8k": shlex.quote(f"--data={options.gsm8k}"),
            "kept": shlex.quote(f"--baseline={PLAIN_SCORES}"),
            "peers": handed_on(options, "openvino", "llama_cpp", "ik_llama", "release"),
            "peers_of_3b": handed_on(options, "llama_cpp", "ik_llama", inside="3b"),
            "peers_of_experts": handed_on(options, "llama_cpp", "ik_llama", inside="experts"),
            "servers": handed_on(options, "llama_cpp", "ik_llama", "release"),
            "release": handed_on(options, "release"),
            "ik": handed_on(options, "ik_llama"),
        }
        for part in options.parts or [name for name in PARTS if not name.endswith("quality")]:
            if (done := options.output / f"{part}.done").exists():
                continue
            print(f"== {part} ==", flush=True)
            for command in PARTS[part]:
                module, *rest = shlex.split(command.format(**fields))
                output = options.output / f"{part}.json"
                run_in_pieces([sys.executable, "-m", f"eval.{module}", *rest], output)
            done.touch()


if __name__ == "__main__":
    main()
