"""What a thread needs in order to do a model's tensor work."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch

from hf_ahsd.support.cpus import threads_that_fit

if TYPE_CHECKING:
    from transformers import PreTrainedModel

#: On any other kind of device, threads take turns. On MPS, two at once can kill the process.
_THREAD_SAFE = ("cpu", "cuda", "xpu")

#: The first thread in line has the turn. A plain lock could starve the others behind a busy engine.
_line: list[int] = []
_line_has_moved = threading.Condition()


def execution_device(model: "PreTrainedModel") -> torch.device:
    """Where the model runs. With a `device_map`, its first weight may lie somewhere else."""
    places = getattr(model, "hf_device_map", {}).values()
    accelerators = (torch.device(place) for place in places if str(place) not in ("cpu", "disk"))
    return next(accelerators, torch.device("cpu") if model.device.type == "meta" else model.device)


def upload(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Values from the host. A plain copy would first wait for all that the device has to do."""
    if device.type == "cuda":
        values = values.pin_memory()  # which torch keeps until the copy is done
    # MPS would read the values after they have been freed.
    return values.to(device, non_blocking=device.type != "mps")


def upload_ids(ids: Sequence[int] | Sequence[Sequence[int]], device: torch.device) -> torch.Tensor:
    return upload(torch.tensor(ids, dtype=torch.int64, device="cpu"), device)


@contextlib.contextmanager
def working_on(device: torch.device) -> Iterator[None]:
    with contextlib.ExitStack() as held:
        held.enter_context(threads_that_fit())
        if device.type not in _THREAD_SAFE and not _is_in_line():
            held.callback(_leave_line)
            _wait_in_line()
        # Libraries such as xgrammar launch their kernels on the thread's current device.
        if make_current := getattr(getattr(torch, device.type, None), "device", None):
            held.enter_context(make_current(device))
        yield


@contextlib.contextmanager
def stepping_aside() -> Iterator[None]:
    """While this thread waits for another that needs the device."""
    if not _is_in_line():
        yield
        return
    _leave_line()
    try:
        yield
    finally:
        _wait_in_line()


def _is_in_line() -> bool:
    return threading.get_ident() in _line


def _wait_in_line() -> None:
    with _line_has_moved:
        _line.append(me := threading.get_ident())
        _line_has_moved.wait_for(lambda: _line[0] == me)


def _leave_line() -> None:
    with _line_has_moved:
        _line.remove(threading.get_ident())
        _line_has_moved.notify_all()
