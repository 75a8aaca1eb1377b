"""The time and the memory that `hf-ahsd quantize` takes for int4, and the size of its folder."""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from eval.common import Tally, parser


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--int4", type=Path, required=True, help="the folder to write")
    options = arguments.parse_args()
    tally, start = Tally(options), time.perf_counter()
    command = [sys.executable, "-m", "hf_ahsd", "quantize", "--precision=int4"]
    command += [f"--model={options.model}", f"--output={options.int4}"]
    with tempfile.TemporaryDirectory() as cache:  # so that no step has been done before
        subprocess.run(command, check=True, env=os.environ | {"HF_AHSD_CACHE": cache})
    tally.results["int4"] = {
        "seconds": time.perf_counter() - start,
        "peak MiB": resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024,
        "MB": sum(file.stat().st_size for file in options.int4.glob("*.safetensors")) / 1e6,
    }
    tally.save()
    tally.report()


if __name__ == "__main__":
    main()
