"""How many threads this process can really run at once."""

import contextlib
import functools
import os
from collections.abc import Collection, Iterator
from pathlib import Path

import torch

from hf_ahsd.support.control_groups import ROOT, cpu_quotas


def allowed_cpus() -> Collection[int]:
    """The logical CPUs in the affinity mask, which only Linux has."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return range(os.cpu_count() or 1)


def physical_cores(cpus: Collection[int], root: Path = ROOT) -> int:
    """Where the system does not tell which CPUs share a core, each counts."""
    folder = root / "sys/devices/system/cpu"
    try:
        return len({(folder / f"cpu{n}/topology/thread_siblings_list").read_text() for n in cpus})
    except OSError:
        return len(cpus)


@functools.cache
def cpu_quota() -> int | None:
    return min(cpu_quotas(), default=None)


def fitting_threads() -> int:
    """torch's number, which by default is the machine's physical cores, if they can all run.

    More would wait for each other at every step, and spin a container's quota away meanwhile.
    """
    asked, cpus = torch.get_num_threads(), allowed_cpus()
    within_mask = asked if asked <= len(cpus) else physical_cores(cpus)
    return min(within_mask, cpu_quota() or within_mask)


@contextlib.contextmanager
def threads_that_fit() -> Iterator[None]:
    """Limits the threads of torch as well as the core, since they share one pool."""
    asked, fitting = torch.get_num_threads(), fitting_threads()
    if fitting == asked:
        yield
        return
    torch.set_num_threads(fitting)
    try:
        yield
    finally:
        torch.set_num_threads(asked)
