"""Time and memory to an int8 model's first token: by packing, quantizing, or from a folder.

The files are in the page cache, and this machine's timings are stored, as at a second start.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from eval.common import Tally, parser, spec_bench
from eval.runtimes.contenders import LlamaServer

TURNS = 3
_WORKER = Path(__file__).with_name("loading_worker.py")


def size_mib(folder: str | Path) -> float:
    return sum(file.stat().st_size for file in Path(folder).glob("*.safetensors")) / 2**20


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--llama-cpp", type=Path, help="a folder with its server and models")
    arguments.add_argument("--release", type=Path, help="a checkout whose packing runs too")
    options = arguments.parse_args()
    tally = Tally(options)
    prompt = spec_bench(options.data, AutoTokenizer.from_pretrained(options.model))["qa"][0]

    def work(way: str, **environment: str) -> Any:
        command = [sys.executable, _WORKER, way, options.model, folder]
        output = subprocess.check_output([*command, str(prompt)], env=os.environ | environment)
        return json.loads(output.splitlines()[-1])

    def record(name: str, figures: dict[str, Any]) -> None:
        for key, value in figures.items():
            tally.results[name].setdefault(key, []).append(value)
        tally.save()
        print(name, figures, flush=True)

    with tempfile.TemporaryDirectory() as folder:
        tally.results.clear()
        for way in ("pack", "quantize"):
            record(way, work(way))
        if options.release:
            record("the release's pack", work("pack", PYTHONPATH=str(options.release)))
        original = snapshot_download(options.model, allow_patterns="model*.safetensors")
        record("file", {"MiB": size_mib(folder), "original MiB": size_mib(original)})
        for _ in range(TURNS):
            record("load", work("load"))
            if options.llama_cpp:
                start = time.perf_counter()
                server = LlamaServer(options.llama_cpp, "Q8_0", "--flash-attn off --no-warmup")
                with contextlib.closing(server):
                    server(prompt, 1)
                    record("llama.cpp", {"seconds to the first token": time.perf_counter() - start})


if __name__ == "__main__":
    main()
