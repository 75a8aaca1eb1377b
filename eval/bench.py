"""Runs the benchmarks one after another. Run it again to resume."""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

HERE = Path(__file__).parent
FIRST_RELEASE = HERE.parent / "tests/released/exported.zip"
LONGEST_PIECE = 25 * 60  # seconds; a longer part is stopped, and started again from its file

_LONG = "--contenders assisted exact plain:int8 exact:int8"
_SHORT = (
    "--groups translation math_reasoning qa chat --per-group 1 --contenders plain plain:widened "
    "exact self self-allowance-32 exact:int8"
)
#: Each part's commands, which all get `--output FOLDER/PART.json`.
PARTS = {
    "peers": [f"peers.py {action} {{data}} {{openvino}} {_LONG}" for action in ("time", "recount")],
    "short-prompts": [f"peers.py {action} {{data}} {_SHORT}" for action in ("time", "recount")],
    "int8": ["int8.py"],
    "modalities": [f"modalities.py {kind} {{data}}" for kind in ("speech", "summaries", "images")],
    "calls": [f"calls.py {case} {{data}} {{release}}" for case in ("schema", "prefix", "sampling")],
}


def run_in_pieces(command: list[str], output: Path) -> None:
    while True:
        before = output.exists() and output.read_bytes()
        try:
            subprocess.run([*command, "--output", output], check=True, timeout=LONGEST_PIECE)
            return
        except subprocess.TimeoutExpired:
            if before == (output.exists() and output.read_bytes()):
                raise


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)} (default: all)")
    arguments.add_argument("--data", required=True, type=Path, help="Spec-Bench's question.jsonl")
    arguments.add_argument("--output", required=True, type=Path, help="the folder to write")
    arguments.add_argument("--openvino", type=Path, help="its environment, with model/ and draft/")
    options = arguments.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        arguments.error(f"there is no part {unknown.pop()!r}")

    with tempfile.TemporaryDirectory() as scratch:
        lines = options.data.read_text(encoding="utf-8").splitlines()
        even = [line for line in lines if json.loads(line)["question_id"] % 2 == 0]
        (data := Path(scratch, "question.jsonl")).write_text("\n".join(even), encoding="utf-8")
        zipfile.ZipFile(FIRST_RELEASE).extractall(scratch)
        fields = {
            "data": shlex.quote(f"--data={data}"),
            "release": shlex.quote(f"--baseline={scratch}/exported"),
            "openvino": shlex.quote(f"--openvino={options.openvino}") if options.openvino else "",
        }
        for part in options.parts or PARTS:
            if (done := options.output / f"{part}.done").exists():
                continue
            print(f"== {part} ==", flush=True)
            for command in PARTS[part]:
                script, *rest = shlex.split(command.format(**fields))
                output = options.output / f"{part}.json"
                run_in_pieces([sys.executable, str(HERE / script), *rest], output)
            done.touch()


if __name__ == "__main__":
    main()
