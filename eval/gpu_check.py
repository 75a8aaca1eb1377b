"""Proves the GPU path in under eight minutes, with no download and no install.

It races stock, stock compiled, stock assisted, ours and ours compiled on random weights of real
shapes. Then it runs the GPU tests and a sample of the differential test, and times single passes.
Each part has a process of its own, so one that fails stops no other.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
#: The most seconds for each part. What a part has measured by then is kept.
PARTS = {"batch-1": 150, "batch-8": 140, "tests": 80, "differential": 35, "head": 30, "passes": 30}
REHEARSAL_SECONDS = 300  # for each part, since a CPU may be slow even to import torch
LOG_TAIL = 3000


def command(part: str, options: argparse.Namespace) -> list[Any]:
    pytest = [sys.executable, "-m", "pytest", "--quiet", "--tb=short", "-o", "addopts="]
    pytest += ["-p", "no:cacheprovider"]
    if part == "tests":
        return [
            *pytest,
            "tests/executor/forward/test_gpu.py",
            *(["-k", "llama or half"] * options.rehearse),
        ]
    if part == "head":
        chosen = "equals_plain or (pays and stock and not int8)"
        return [
            *pytest,
            "tests/drafts/heads",
            "-k",
            "equals_plain and [1]" if options.rehearse else chosen,
        ]
    if part == "differential":
        return [*pytest, "tests/test_differential.py"]
    pair = "tiny" if options.rehearse else options.pair
    return [sys.executable, ROOT / "eval/gpu/timings.py", part, pair, str(options.agreement)]


def run_part(part: str, options: argparse.Namespace, device: str) -> dict[str, Any]:
    environment = os.environ | {
        "AHSD_TEST_DEVICE": device,
        "AHSD_DIFFERENTIAL_CASES": "4" if options.rehearse else "60",
        "HF_AHSD_ISA": "torch",  # so that a rehearsal takes an accelerator's paths
        "HF_HUB_OFFLINE": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
    }
    limit = REHEARSAL_SECONDS if options.rehearse else options.patience * PARTS[part]
    start = time.monotonic()
    streams: Any = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    try:
        done = subprocess.run(
            command(part, options), cwd=ROOT, env=environment, timeout=limit, **streams
        )
        status, output = "failed" if done.returncode else "passed", done.stdout
    except subprocess.TimeoutExpired as expired:
        status, output = "timed out", expired.stdout or b""
    lines = output.decode(errors="replace").splitlines()
    return {
        "status": status,
        "seconds": round(time.monotonic() - start),
        "figures": [json.loads(line) for line in lines if line.startswith('{"')],
        "log": "\n".join(line for line in lines if not line.startswith('{"'))[-LOG_TAIL:],
    }


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--output", required=True, type=Path, help="the JSON file to write")
    arguments.add_argument("--rehearse", action="store_true", help="on the CPU, at tiny sizes")
    arguments.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    pairs = ("Llama-1B", "Llama-8B-1B", "SmolLM2-1.7B-135M")
    arguments.add_argument("--pair", choices=pairs, default=pairs[0], help="others compile longer")
    arguments.add_argument("--agreement", type=float, default=0.75, help="of the simulated draft")
    arguments.add_argument("--patience", type=float, default=1, help="a factor on the time limits")
    options = arguments.parse_args()

    import torch  # after the arguments, so that --help is quick

    device = (
        torch.device("cpu") if options.rehearse else torch.accelerator.current_accelerator(True)
    )
    if device is None:
        raise SystemExit(
            "There is no accelerator here. To try the parts on the CPU, add --rehearse."
        )
    results: dict[str, Any] = {
        "format": "hf-ahsd-gpu-check",
        "version": 2,
        "rehearsal": options.rehearse,
        "acceptance": f"simulated, {options.agreement} on average: the weights are random",
        "parts": {},
    }
    options.output.parent.mkdir(parents=True, exist_ok=True)
    for part in options.parts:
        found = results["parts"][part] = run_part(part, options, device.type)
        options.output.write_text(json.dumps(results, indent=1) + "\n")
        print(f"== {part}: {found['status']} in {found['seconds']} s", *found["figures"], sep="\n")
        print(found["log"] * (found["status"] != "passed"), flush=True)
    sys.exit(any(found["status"] != "passed" for found in results["parts"].values()))


if __name__ == "__main__":
    main()
