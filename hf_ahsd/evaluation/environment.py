"""What a result was measured on."""

import contextlib
import platform
from importlib import metadata
from typing import Any

import torch

from hf_ahsd import __version__
from hf_ahsd.models.accelerator import device_name
from hf_ahsd.models.int8_layers import int8_layers


def versions() -> dict[str, str | None]:
    found: dict[str, str | None] = {"hf_ahsd": __version__, "python": platform.python_version()}
    # Stock assisted generation adapts its threshold only if scikit-learn is installed.
    for name in ("torch", "transformers", "scikit-learn"):
        found[name] = None
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def hardware(model: Any) -> dict[str, Any]:
    dtype = "int8" if int8_layers(model) else str(model.dtype).removeprefix("torch.")
    return {"device": device_name(model.device), "threads": torch.get_num_threads(), "dtype": dtype}
