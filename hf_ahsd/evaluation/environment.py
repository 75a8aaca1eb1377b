"""What a result was measured on, and how much of that machine's memory it took."""

import contextlib
import gc
import platform
import re
from importlib import metadata
from pathlib import Path

import torch
from transformers import PreTrainedModel

from hf_ahsd import __version__
from hf_ahsd.executor.model.info import model_info
from hf_ahsd.io.loading.pair import Pair
from hf_ahsd.kernels.timings.timing import device_name
from hf_ahsd.quantize.layers import precision_of
from hf_ahsd.support.aliases import Json
from hf_ahsd.support.memory import return_freed_memory
from hf_ahsd.support.model_kinds import unwrap
from hf_ahsd.support.pretrained import auto_class_of

_STATUS = Path("/proc/self/status")


def described(model: PreTrainedModel) -> Json:
    found: dict[str, str | None] = {"hf_ahsd": __version__, "python": platform.python_version()}
    # Stock assisted generation adapts its threshold only if scikit-learn is installed.
    for name in ("torch", "transformers", "scikit-learn"):
        found[name] = None
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    dtype = precision_of(model) or str(model.dtype).removeprefix("torch.")
    device, threads = device_name(model.device), torch.get_num_threads()
    return {"versions": found, "hardware": {"device": device, "threads": threads, "dtype": dtype}}


def described_models(pair: Pair) -> Json:
    """What the options do not say about how to load the same models again."""
    target, draft = unwrap(pair.model), unwrap(pair.source.module)
    draft_class = None
    if draft is not None:  # our own heads have no `Auto` class
        is_ours = not isinstance(draft, PreTrainedModel)
        draft_class = (type(draft) if is_ours else auto_class_of(draft)).__name__
    has_own_tokenizer = pair.setup.adapter and pair.setup.tokenizer_source[0] == pair.setup.adapter
    return {
        "target_class": auto_class_of(target).__name__,
        "draft_class": draft_class,
        "draft_has_own_tokenizer": pair.draft_tokenizer is not None,
        "chosen_draft": pair.chosen_draft,
        "has_adapter": hasattr(pair.model, "peft_config"),
        "adapter_vocabulary": model_info(target).vocabulary if has_own_tokenizer else None,
    }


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
