"""Keeps what has been measured on this machine, so that later calls plan with the same figures."""

import contextlib
import functools
import hashlib
import json
import math
import os
import platform
import re
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import torch

from hf_ahsd.kernels.library import core_name
from hf_ahsd.support.cpus import fitting_threads
from hf_ahsd.support.saving import cache_folder, save_files

_METHOD = 4  # rises when figures are measured in a new way, which outdates the stored ones
_STEPS_PER_DOUBLING = 6  # 12% apart, so that measuring again mostly gives the same figures
# These hold the libraries to older instructions than the CPU has.
_ISA_LIMITS = ("ONEDNN_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS", "FBGEMM_ENABLE_INSTRUCTIONS")

_QUIET_SHARE = 0.75  # of the time that threads want to run, and do
_QUIET_CHECK_SECONDS, _SECONDS_BETWEEN_CHECKS = 0.05, 5

_known: dict[Path, list[float]] = {}
#: Figures that were taken on a busy machine, each with the time of the last look at the load.
_disturbed: dict[Path, float] = {}
_lock = threading.RLock()  # two measurements at once would spoil each other


def measured(
    name: str, count: int, measure: Callable[[], list[float]], on_cpu: bool = True
) -> list[float]:
    """`count` rounded timings, from memory or disk if they have been taken before.

    What other work has disturbed is never stored, and serves only until the machine is quiet.
    """
    kernels = f"-{core_name()}" if on_cpu else ""
    path = _folder() / f"{name}{kernels}-{torch.get_num_threads()}-threads.json"
    with _lock:
        if time.monotonic() - _disturbed.get(path, math.inf) > _SECONDS_BETWEEN_CHECKS:
            _disturbed[path] = time.monotonic()
            if is_quiet():
                del _disturbed[path], _known[path]
        if path not in _known:
            _known[path] = _read(path, count) or _take(path, measure, on_cpu)
        return _known[path]


def has_disturbed_timings() -> bool:
    return bool(_disturbed)


def forget_measurements() -> None:
    with _lock:
        _known.clear()
        _disturbed.clear()
        shutil.rmtree(_folder(), ignore_errors=True)


@functools.cache
def cpu_name() -> str:
    with contextlib.suppress(OSError, IndexError):
        return str(re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0])
    if sys.platform == "darwin":  # where Python says only "arm" or "i386"
        return subprocess.getoutput("/usr/sbin/sysctl -n machdep.cpu.brand_string")
    return platform.processor() or platform.machine()


def _folder() -> Path:
    """One for each CPU and build of torch, since machines may share a home."""
    return cache_folder() / _machine_id()


@functools.cache
def _machine_id() -> str:
    # Virtual machines give one name to several CPUs, so their instructions are part of it.
    tests = [getattr(torch.cpu, name) for name in dir(torch.cpu) if name.endswith("_supported")]
    instructions = [torch.backends.cpu.get_cpu_capability(), *(test() for test in tests)]
    limits = [os.environ.get(name) for name in _ISA_LIMITS]
    identity = repr([_METHOD, cpu_name(), instructions, limits, str(torch.__version__)])
    return hashlib.sha256(identity.encode()).hexdigest()[:16]


def _take(path: Path, measure: Callable[[], list[float]], on_cpu: bool) -> list[float]:
    start, own_start = time.perf_counter(), time.thread_time()
    with torch.inference_mode(), torch.autocast("cpu", enabled=False):
        figures = [_rounded(figure) for figure in measure()]
    share = (time.thread_time() - own_start) / max(time.perf_counter() - start, 1e-9)
    # A thread that waits for an accelerator sleeps on a quiet machine too.
    if (on_cpu and share < _QUIET_SHARE) or not is_quiet():
        _disturbed[path] = time.monotonic()
    else:
        _write(path, figures)
    return figures


def is_quiet() -> bool:
    """Whether torch's threads get their cores, on work that keeps them all busy."""
    threads = torch.get_num_threads()
    values = torch.ones(threads * 2**16, dtype=torch.float32, device="cpu")
    start, own_start = time.perf_counter(), time.process_time()
    while (passed := time.perf_counter() - start) < _QUIET_CHECK_SECONDS:
        values.cos_()
    return time.process_time() - own_start >= _QUIET_SHARE * fitting_threads() * passed


def _rounded(figure: float) -> float:
    return 2 ** (round(math.log2(figure) * _STEPS_PER_DOUBLING) / _STEPS_PER_DOUBLING)


def _read(path: Path, count: int) -> list[float] | None:
    with contextlib.suppress(OSError, ValueError, TypeError, OverflowError, RecursionError):
        figures = json.loads(path.read_bytes())
        if len(figures) == count and all(0 < figure < math.inf for figure in figures):
            return [float(figure) for figure in figures]
    return None


def _write(path: Path, figures: list[float]) -> None:
    # With no place to write, each process measures for itself.
    with contextlib.suppress(OSError, ValueError):
        save_files({path: [json.dumps(figures)]}, is_ours=lambda _: True)
