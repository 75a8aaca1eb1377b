"""Gives memory that is no longer used back to the system. It does nothing outside Linux."""

import contextlib
import ctypes
import mmap
from collections.abc import Collection
from pathlib import Path

from torch import Tensor

_PAGE_OUT = 21  # MADV_PAGEOUT. It never loses data, even of a page that has been edited.


def return_freed_memory() -> None:
    """glibc keeps what has been freed, unless it is told to hand it back."""
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)


def drop_mapped_pages(tensor: Tensor, files: Collection[str] = ()) -> None:
    """A checkpoint is mapped into memory, and each page that was read would stay there.

    This drops those that hold the tensor, and all those of the `files`.
    """
    with contextlib.suppress(OSError):
        advise = ctypes.CDLL("libc.so.6").madvise
        for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
            if path := line.partition(" /")[2]:
                start, end = (int(each, 16) for each in line.partition(" ")[0].split("-"))
                if f"/{path}" not in files:
                    start = max(start, tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE)
                    end = min(end, tensor.data_ptr() + tensor.nbytes)
                if start < end:
                    advise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _PAGE_OUT)
