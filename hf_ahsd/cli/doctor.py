"""`hf-ahsd doctor`. It prints line by line, so that what precedes a crash is in the report too."""

import argparse
import os
import platform
import sys
from collections.abc import Iterator
from importlib import metadata

import torch

from hf_ahsd import __version__
from hf_ahsd.cli.shared import given_options, printable
from hf_ahsd.executor.forward.selection import why_not_core
from hf_ahsd.io.loading.pair import choose_device
from hf_ahsd.io.loading.setup import Setup
from hf_ahsd.io.loading.target import load_target
from hf_ahsd.kernels.library import NO_CORE, core_name, runnable_builds, shares_torchs_threads
from hf_ahsd.kernels.timings.machine import cpu_name, is_quiet
from hf_ahsd.kernels.timings.timing import device_name, memory_bandwidth, peak_products
from hf_ahsd.quantize.layers import precision_of
from hf_ahsd.support.cpus import allowed_cpus, cpu_quota, physical_cores
from hf_ahsd.support.devices import execution_device
from hf_ahsd.support.free_memory import free_memory
from hf_ahsd.support.model_kinds import unwrap

Lines = Iterator[tuple[str, object]]

_PACKAGES = ("transformers", "tokenizers", "accelerate", "peft", "xgrammar", "datasets")
#: Only these are shown, since others may hold keys.
_VARIABLES = (
    *("HF_AHSD_ISA", "HF_HUB_OFFLINE", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS"),
    *("OMP_WAIT_POLICY", "OMP_PROC_BIND", "MKL_NUM_THREADS"),
)


def run(options: argparse.Namespace) -> int:
    setup = options.model and Setup(**given_options(options))
    for lines in (_versions(), _cpu(), _kernels(), _memory(), _model(setup) if setup else ()):
        for name, value in lines:
            print(printable(f"{name + ':':<14}{value}"), flush=True)
    return 0


def _versions() -> Lines:
    yield "hf_ahsd", __version__
    yield "python", platform.python_version()
    yield "torch", torch.__version__  # which names its build, as its metadata may not
    for name in _PACKAGES:
        try:
            yield name, metadata.version(name)
        except metadata.PackageNotFoundError:
            yield name, "not installed"
    yield "system", platform.platform()
    variables = [f"{name}={os.environ[name]}" for name in _VARIABLES if name in os.environ]
    yield "variables", " ".join(variables) or "none that matter"


def _cpu() -> Lines:
    cpus, quota = allowed_cpus(), cpu_quota()
    yield "cpu", f"{cpu_name()} ({torch.backends.cpu.get_cpu_capability()})"
    limits = [f"{len(cpus)} of {os.cpu_count()} logical CPUs"]
    if sys.platform == "linux":
        limits += [f"{physical_cores(cpus)} physical cores", f"a quota of {quota or 'none'}"]
    yield "allowed", ", ".join(limits)
    pool = "torch's OpenMP pool" if shares_torchs_threads() else "the core's own pool"
    yield "threads", f"{torch.get_num_threads()}, in {pool}"
    yield "load", "quiet" if is_quiet() else "other work is taking the cores"


def _kernels() -> Lines:
    try:
        yield "builds", ", ".join(runnable_builds())
    except OSError as error:
        yield "builds", f"none. {error}"
    try:
        name = core_name()
    except ValueError as error:
        yield "kernels", error
    else:
        yield "kernels", "torch's own, with no compiled core" if name == NO_CORE else name
        if peak := peak_products():
            yield "peak", f"{peak / 1e9:.0f} billion int8 products a second"


def _memory() -> Lines:
    yield "memory", f"{free_memory(torch.device('cpu')) / 1e9:.1f} GB free"
    yield "bandwidth", f"{memory_bandwidth() / 1e9:.1f} GB/s"
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    for index in range(torch.accelerator.device_count() if accelerator else 0):
        assert accelerator is not None
        device = torch.device(accelerator.type, index)
        yield str(device), f"{device_name(device)}, {free_memory(device) / 1e9:.1f} GB free"


def _model(setup: Setup) -> Lines:
    model = load_target(setup, setup.dtype, choose_device(setup), setup.target_precision)
    model = unwrap(model)
    precision = precision_of(model) or str(model.dtype).removeprefix("torch.")
    yield "model", f"{type(model).__name__} in {precision} on {execution_device(model)}"
    reason = why_not_core(model)
    yield "on the core", "yes" if reason is None else f"no, because {reason}"
