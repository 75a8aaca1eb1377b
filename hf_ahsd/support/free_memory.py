"""How much memory a device has left."""

import contextlib
import importlib
from pathlib import Path

import torch

#: A control group's limit, its use, and the key of the page cache that it could give up.
_CONTROL_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def free_memory(device: torch.device) -> int:
    # An exported folder needs accelerate for nothing but `auto`, so it is imported only here.
    free = importlib.import_module("accelerate.utils").get_max_memory()
    own = free.get(device.index, free.get(device.type)) if device.type != "cpu" else None
    return int(own or min([free.get("cpu") or free["mps"], *container_room()]))


def container_room(root: Path = Path("/")) -> list[int]:
    """What each control group around this process has left. The system's figures ignore them."""
    rooms = []
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, path = line.split(":", 2)
            if controller in _CONTROL_FILES:
                top, own = root / "sys/fs/cgroup" / controller, Path(path.lstrip("/"))
                rooms += [_room(top / each, controller) for each in (own, *own.parents)]
    return [room for room in rooms if room is not None]


def _room(group: Path, controller: str) -> int | None:
    limit, use, cache = _CONTROL_FILES[controller]
    try:
        counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        used = int((group / use).read_text()) - int(counts[cache])
        return int((group / limit).read_text()) - used
    except (OSError, ValueError, KeyError):  # as for a group whose limit is "max"
        return None
