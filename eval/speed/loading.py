"""Times `hf_ahsd.load` up to the first token, each time in a new process, and weighs its memory.

It loads a GGUF file, and a gpt-oss of the published width in MXFP4, with four random layers.
"""

import json
import multiprocessing
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, GptOssConfig

from eval.common import Tally, parser
from eval.speed.block_head import random_weights
from hf_ahsd import generate
from hf_ahsd.quantize.loading import Checkpoint

RUNS = 4  # the first also times this machine's kernels, which it needs only once
PROMPT_TOKENS = 36


def peak_bytes() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def load_and_answer(name: str) -> tuple[float, int]:
    before, start = peak_bytes(), time.perf_counter()
    checkpoint = Checkpoint(name)
    if checkpoint.gguf_files:
        checkpoint.tokenizer()
    generate(checkpoint.model(), torch.arange(1, PROMPT_TOKENS + 1)[None], max_new_tokens=1)
    return time.perf_counter() - start, peak_bytes() - before


def in_new_process(name: Path) -> tuple[float, int]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(load_and_answer, str(name)).result()


def write_gpt_oss(folder: Path) -> Path:
    config = GptOssConfig(num_hidden_layers=4, num_local_experts=32, dtype="bfloat16")
    with torch.device("meta"):
        shapes = AutoModelForCausalLM.from_config(config).state_dict()
    tensors = {}
    for name, empty in shapes.items():
        if empty.dim() < 3:
            tensors[name] = random_weights(*empty.shape)
            continue
        experts, inputs, outputs = empty.shape
        rows = torch.randint(256, (outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_blocks"] = rows.repeat(experts, 1, 1, 1)
        tensors[f"{name}_scales"] = rows.new_full((experts, *rows.shape[:2]), 120)
    save_file(tensors, file := folder / "model.safetensors")
    settings = config.to_dict() | {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(settings))
    return file


def figures(runs: list[tuple[float, int]], file: Path) -> dict[str, float]:
    seconds, peaks = zip(*runs, strict=True)
    return {
        "file, MB": round(file.stat().st_size / 1e6),
        "first run, seconds": round(seconds[0], 1),
        "seconds": round(statistics.median(seconds[1:] or seconds), 1),
        "peak against file": round(max(peaks) / file.stat().st_size, 2),
    }


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--gguf", type=Path, help="the model as a GGUF file")
    tally = Tally(options := arguments.parse_args())
    if options.gguf:
        runs = [in_new_process(options.gguf) for _ in range(RUNS)]
        tally.results["GGUF"] = figures(runs, options.gguf)
        tally.save()
    with tempfile.TemporaryDirectory() as folder:
        file = write_gpt_oss(Path(folder))
        tally.results["gpt-oss in MXFP4"] = figures([in_new_process(Path(folder))], file)
    tally.save()
    tally.report()


if __name__ == "__main__":
    main()
