"""How much memory a piece of work takes at its peak, on top of what was in use before it."""

import contextlib
import gc
import re
from pathlib import Path

import torch

from hf_ahsd.models.packing import return_freed_memory

_STATUS = Path("/proc/self/status")


def peak_bytes(device: torch.device) -> int:
    """The most memory in use since the process began, or since the last `PeakMemory` was made."""
    if device.type != "cpu":
        return int(torch.get_device_module(device).max_memory_allocated(device))
    [kilobytes] = re.findall(r"VmHWM:\s*(\d+)", _STATUS.read_text())
    return 1024 * int(kilobytes)


class PeakMemory:
    """Starts to watch when it is made. It works on accelerators and on Linux."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._before: int | None = None
        gc.collect()
        with contextlib.suppress(OSError, AttributeError, RuntimeError):
            if device.type == "cpu":
                return_freed_memory()  # or it would hide new use
                Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
            else:
                torch.get_device_module(device).reset_peak_memory_stats(device)
            self._before = peak_bytes(device)

    def added_bytes(self) -> int | None:
        return None if self._before is None else peak_bytes(self._device) - self._before
