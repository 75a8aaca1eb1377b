"""How much memory a device has left."""

import importlib

import torch

from hf_ahsd.support.control_groups import memory_rooms


def free_memory(device: torch.device) -> int:
    """The device's free bytes. No other is asked, since that takes some of a GPU's for good."""
    module = torch.get_device_module(device)
    if device.type == "cpu" or not hasattr(module, "mem_get_info"):  # MPS shares the host's
        return _free_on_host()
    if getattr(module.get_device_properties(device), "is_integrated", False):
        return _free_on_host()
    return int(module.mem_get_info(device)[0])


def _free_on_host() -> int:
    # An exported folder needs psutil for nothing but `auto`, so it is imported only here.
    available = importlib.import_module("psutil").virtual_memory().available
    return int(min([available, *memory_rooms()]))
