"""A model, and no measurement, of how much of a pass stays serial on many cores.

One thread runs a pass whose steps are cut for many. That counts each step's tasks, and times its
work. The model deals the tasks out evenly, and adds a barrier. It knows no limit of bandwidth.
"""

import argparse
import ctypes
import platform
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

import hf_ahsd
from eval.common import Tally, load, parser
from hf_ahsd.evaluation.timing import time_passes
from hf_ahsd.executor.forward.core import CoreForward
from hf_ahsd.executor.runners.slots import SlotRunner
from hf_ahsd.kernels import library
from hf_ahsd.kernels.targets import library_flags

THREADS, CACHED_TOKENS, ROUNDS = (8, 16, 64), 256, 7
#: Assumed: the last task's count has to reach every worker, and they all claim from one counter.
BARRIER_SECONDS, SECONDS_PER_WORKER = 0.5e-6, 0.05e-6


def build_probe(sources: Path, output: Path) -> Any:
    flags = library_flags(library.core_name(), sys.platform, platform.machine())
    source = Path(__file__).with_name("step_probe.cpp")
    subprocess.run(["c++", *flags, "-I", sources, source, "-o", output], check=True)
    probe = ctypes.CDLL(str(output))
    probe.probe_steps.restype = ctypes.POINTER(ctypes.c_double)
    return probe


def record_steps(probe: Any, model: Any, tokens: int, threads: int) -> tuple[np.ndarray, int]:
    """The tasks and the seconds of each step of a pass, and the workers that would take part."""
    rounds, workers = [], []

    class Recording(library.Core):
        def call(self, function: str, *arguments: Any, threaded: bool = True) -> None:
            launch = ctypes.cast(probe.probe_launch, ctypes.c_void_p).value
            with (
                mock.patch.object(library._openmp, "launch", launch),
                mock.patch.object(torch, "get_num_threads", lambda: threads),
            ):
                super().call(function, *arguments)
            if function == "decode":
                steps = np.ctypeslib.as_array(probe.probe_steps(), (probe.probe_count(), 2))
                rounds.append([steps[:-1, 0].copy(), np.diff(steps[:, 1])])
                workers.append(probe.probe_workers())

    with mock.patch.object(library, "_choose", lambda _: Recording("probe", probe)):
        runner = SlotRunner(CoreForward(model), slots=1)
        time_passes([runner], [(CACHED_TOKENS, tokens)], model.config.vocab_size, ROUNDS + 1)
    return np.median(rounds[-ROUNDS:], axis=0), workers[-1]


def modelled(steps: np.ndarray, threads: int, workers: int) -> dict[str, float]:
    """The serial share is the time beyond a perfect division of the work among the threads."""
    tasks, seconds = steps
    barrier = BARRIER_SECONDS + SECONDS_PER_WORKER * workers
    total = (np.ceil(tasks / workers) * seconds / tasks + barrier).sum()
    return {
        "workers": workers,
        "barriers": len(tasks),
        "steps of one task": int((tasks == 1).sum()),
        "milliseconds": round(1e3 * total, 3),
        "serial share": round(1 - seconds.sum() / threads / total, 3),
    }


def record(name: str, sources: Path, models: dict[str, tuple[Any, int]], tally: Tally) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        probe = build_probe(sources, Path(scratch, "probe.so"))
        for case, (model, tokens) in models.items():
            for threads in THREADS:
                steps, workers = record_steps(probe, model, tokens, threads)
                figures = modelled(steps, threads, workers)
                tally.results[f"{case}, {threads} threads"][name] = figures
                print(f"{case}, {threads} threads, {name}: {figures}")
    tally.save()


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--release", type=Path, help="a checkout whose core is modelled too")
    options: argparse.Namespace = arguments.parse_args()
    target, draft, _ = load(options)
    for model in (target, draft):
        hf_ahsd.pack_weights(model, precision="int8")
    models = {"target, 1 token": (target, 1), "target, 5 tokens": (target, 5), "draft": (draft, 1)}
    tally = Tally(options)
    record("this core", Path(library.__file__).with_name("csrc"), models, tally)
    if options.release:
        record("the other core", options.release / "hf_ahsd/kernels/csrc", models, tally)


if __name__ == "__main__":
    main()
