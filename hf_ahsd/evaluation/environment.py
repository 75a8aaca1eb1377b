"""What a result was measured on."""

import contextlib
import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from hf_ahsd import __version__


def versions() -> dict[str, str | None]:
    found: dict[str, str | None] = {"hf_ahsd": __version__, "python": platform.python_version()}
    # Stock assisted generation adapts its threshold only if scikit-learn is installed.
    for name in ("torch", "transformers", "scikit-learn"):
        found[name] = None
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def hardware(model: Any) -> dict[str, Any]:
    name = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, IndexError):
        name = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    if model.device.type != "cpu":
        module = torch.get_device_module(model.device)
        name = (
            module.get_device_name(model.device)
            if hasattr(module, "get_device_name")
            else model.device.type
        )
    dtype = str(model.dtype).removeprefix("torch.")
    return {"device": name, "threads": torch.get_num_threads(), "dtype": dtype}
