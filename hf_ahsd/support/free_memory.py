"""How much memory a device has left."""

import importlib

import torch

from hf_ahsd.support.control_groups import memory_rooms


def free_memory(device: torch.device) -> int:
    # An exported folder needs accelerate for nothing but `auto`, so it is imported only here.
    free = importlib.import_module("accelerate.utils").get_max_memory()
    own = free.get(device.index, free.get(device.type)) if device.type != "cpu" else None
    return int(own or min([free.get("cpu") or free["mps"], *memory_rooms()]))
