"""Gives memory that is no longer used back to the system. It does nothing outside Linux."""

import contextlib
import ctypes
import mmap
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor

from hf_ahsd.support.arithmetic import round_up
from hf_ahsd.support.devices import execution_device
from hf_ahsd.support.free_memory import free_memory

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_PAGE_OUT = 21  # MADV_PAGEOUT. It never loses data, even of a page that has been edited.
_WORTH_DROPPING = 2**16  # bytes. Reading the process's mappings takes milliseconds.


def return_freed_memory() -> None:
    """glibc keeps what has been freed, unless it is told to hand it back."""
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)


def drop_mapped_pages(tensor: Tensor, files: Collection[str] = ()) -> None:
    """A checkpoint is mapped into memory, and each page that was read would stay there.

    This drops those that hold the tensor, and all those of the `files`.
    """
    if tensor.nbytes < _WORTH_DROPPING:
        return
    first = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
    for path, start, end in _mapped_files():
        if path not in files:
            start, end = max(start, first), min(end, tensor.data_ptr() + tensor.nbytes)
        _advise(start, end, _PAGE_OUT)


def drop_unedited_pages(tensor: Tensor) -> None:
    """Frees a tensor that is still as its file has it. The system keeps that file cached."""
    first = round_up(tensor.data_ptr(), mmap.PAGESIZE)
    last = (tensor.data_ptr() + tensor.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
    for _, start, end in _mapped_files() if first < last else ():
        _advise(max(start, first), min(end, last), mmap.MADV_DONTNEED)


def free_memory_beside(model: "PreTrainedModel") -> int:
    """The free bytes on the model's device, less its mapped weights, which count as free."""
    device = execution_device(model)
    mapped = mapped_bytes(model).total() if device.type == "cpu" else 0
    return max(free_memory(device) - mapped, 0)


def mapped_bytes(model: "PreTrainedModel") -> Counter[str]:
    """The bytes of its weights that are still mapped from each file."""
    sizes: Counter[str] = Counter()
    weights = [(each.data_ptr(), each.nbytes) for each in model.parameters()]
    for path, start, end in _mapped_files():
        sizes[path] += sum(size for address, size in weights if start <= address < end)
    return +sizes


def _mapped_files() -> Iterator[tuple[str, int, int]]:
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
            if path := line.partition(" /")[2]:
                start, end = (int(each, 16) for each in line.partition(" ")[0].split("-"))
                yield f"/{path}", start, end


def _advise(start: int, end: int, advice: int) -> None:
    if start < end:
        with contextlib.suppress(OSError):
            advise = ctypes.CDLL("libc.so.6").madvise
            advise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), advice)
