"""Finds the build of the core that suits this CPU, and calls it on torch's threads."""

import contextlib
import ctypes
import functools
import importlib.util
import os
import platform
import sys
import warnings
from pathlib import Path
from typing import Any

import torch

from hf_ahsd.kernels.structs import VERSION, Threads
from hf_ahsd.kernels.targets import REFERENCE, library_file, targets
from hf_ahsd.support.compat import TORCH_LIBRARY_PATH

#: As `HF_AHSD_ISA`, and in the statistics: no core, but torch's own kernels.
NO_CORE = "torch"

_HOW_TO_BUILD = "Install hf_ahsd again on a machine that has g++ or clang++."


class Core:
    """One build. ctypes releases the GIL for each call, and the build keeps no state."""

    def __init__(self, name: str, library: ctypes.CDLL) -> None:
        self.name = name
        self._library = library

    def call(self, function: str, *arguments: Any, threaded: bool = True) -> None:
        """The caller has checked the arguments, which are structs, tensors and small numbers."""
        threads = Threads(torch.get_num_threads() if threaded else 1, _openmp.launch)
        if getattr(self._library, f"ahsd_{function}")(*map(_to_c, (threads, *arguments))):
            raise MemoryError("The compiled core could not allocate its scratch memory.")


def load_core() -> Core | None:
    """The build that `HF_AHSD_ISA` names, or else the fastest that runs here."""
    return _choose(os.environ.get("HF_AHSD_ISA", ""))


def core_name() -> str:
    return core.name if (core := load_core()) else NO_CORE


def shares_torchs_threads() -> bool:
    return _openmp.launch is not None


def runnable_builds() -> list[str]:
    """The builds that are installed and that this CPU can run, fastest first."""
    supports = _open(REFERENCE).ahsd_supports
    names = targets(platform.machine())
    return [name for name in names if _path(name).exists() and supports(name.encode())]


@functools.cache
def _choose(wanted: str) -> Core | None:
    if wanted == NO_CORE:
        return None
    try:
        runnable = runnable_builds()
        if wanted and wanted not in runnable:
            choices = ", ".join([*runnable, NO_CORE])
            raise ValueError(f"HF_AHSD_ISA is {wanted!r}, but this CPU has only {choices}.")
        if not wanted and runnable == [REFERENCE]:
            raise OSError("It needs a CPU with AVX2, or Arm NEON with dot products.")
        return Core(name := wanted or runnable[0], _open(name))
    except OSError as error:
        if wanted:
            raise ValueError(f"HF_AHSD_ISA is {wanted!r}, but there is no core. {error}") from None
        warnings.warn(
            f"AHSD runs without its compiled CPU core, and so is much slower. {error} "
            f"HF_AHSD_ISA={NO_CORE} turns this warning off.",
            stacklevel=2,
        )
        return None


def _path(name: str) -> Path:
    # The copy of this module in an exported folder has no `__file__`, and no core beside it.
    package = importlib.util.find_spec("hf_ahsd")
    if package is None or package.origin is None:
        raise OSError("Install the hf_ahsd package, which brings it.")
    return Path(package.origin).parent / "kernels" / "csrc" / library_file(name, sys.platform)


def _open(name: str) -> ctypes.CDLL:
    if not (path := _path(name)).exists():
        raise OSError(f"It was not built when hf_ahsd was installed. {_HOW_TO_BUILD}")
    library = ctypes.CDLL(str(path))
    if library.ahsd_version() != VERSION:
        raise OSError("It is from another release. Install hf_ahsd, or export this folder, again.")
    return library


def _to_c(argument: Any) -> Any:
    if isinstance(argument, ctypes.Structure):
        return ctypes.byref(argument)
    return argument if isinstance(argument, int) else ctypes.c_void_p(argument.data_ptr())


class _OpenMP:
    """torch's own pool. A second one would fight it for the cores, since both spin when idle."""

    def __init__(self) -> None:
        self.launch: int | None = None
        with contextlib.suppress(OSError, AttributeError):  # not every build of torch has OpenMP
            entry = ctypes.CDLL(TORCH_LIBRARY_PATH).GOMP_parallel
            self.launch = ctypes.cast(entry, ctypes.c_void_p).value
            # A child has the pool's records but not its threads, and would wait for them for ever.
            os.register_at_fork(after_in_child=lambda: setattr(self, "launch", None))


_openmp = _OpenMP()
