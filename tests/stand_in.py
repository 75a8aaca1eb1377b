"""A second torch device, which computes on the CPU and is as strict as an accelerator.

Like CUDA it refuses mixed devices, a generator of another device and NumPy. Like MPS it refuses
two threads at once. Importing this registers it for the whole process, as the accelerator.
"""

import contextlib
import functools
import os
import threading

import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import return_and_correct_aliasing

NAME = "standin"
aten = torch.ops.aten
#: Their indices may be on the host.
_TAKE_HOST_INDICES = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_COPIES = (aten.copy_, aten._copy_from)

in_use = threading.RLock()
_of_this_thread = threading.local()


class _DeviceModule(backend_registration._DummyBackendModule):
    """It becomes `torch.standin`."""

    get_rng_state = staticmethod(lambda device=None: torch.get_rng_state())
    set_rng_state = staticmethod(lambda state, device=None: torch.set_rng_state(state))

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_device_name(self, device=None):
        return "stand-in"

    def synchronize(self, device=None):
        """Its operations end before they return."""

    @contextlib.contextmanager
    def device(self, device):
        before, _of_this_thread.device = self.chosen_device(), device
        try:
            yield
        finally:
            _of_this_thread.device = before

    def chosen_device(self):
        """None if this thread has left the choice to the default."""
        return getattr(_of_this_thread, "device", None)


backend_registration._setup_privateuseone_for_python_backend(NAME, _DeviceModule())
DEVICE = torch.device(NAME, 0)


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = values.shape, values.stride(), values.storage_offset()
        with torch.inference_mode(values.is_inference()):
            tensor = cls._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=DEVICE)
        tensor.on_host = values
        return tensor

    def __tensor_flatten__(self):
        return ["on_host"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return DeviceTensor(parts["on_host"])

    def __deepcopy__(self, memo):
        """torch's own would read the wrapper's storage, which has no memory."""
        copy = DeviceTensor(self.on_host.clone())
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(copy, self.requires_grad) if is_parameter else copy

    def __repr__(self):
        return f"{self.on_host} on {DEVICE}"

    def tolist(self):
        return self.cpu().tolist()

    def data_ptr(self):
        """It tells tensors apart, but reading there would crash."""
        return self.on_host.data_ptr() + 2**60

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _dispatch(operation, *args, **(kwargs or {}))


class DeviceGenerator(torch.Generator):
    """It takes the place of `torch.Generator`, which cannot be made for a device in Python."""

    made_for_device = set()  # noqa: RUF012

    def __new__(cls, device="cpu"):
        generator = super().__new__(cls, "cpu")
        cls.made_for_device.discard(generator._cdata)  # the address may have been another's
        if torch.device(device).type == NAME:
            cls.made_for_device.add(generator._cdata)
        return generator


def _each(visit, value):
    """torch's own trees would take most of a test's time."""
    if isinstance(value, list | tuple):
        return [_each(visit, item) for item in value]
    return visit(value)


def _check_devices(operation, args, kwargs):
    def check(value):
        if isinstance(value, torch.Tensor) and not hasattr(value, "on_host") and value.dim():
            raise RuntimeError(f"{operation} got tensors on {value.device} and on {DEVICE}.")

    if operation.overloadpacket in _TAKE_HOST_INDICES:
        args = args[0], args[2:]
    if operation.overloadpacket not in _COPIES:
        _each(check, [args, list(kwargs.values())])
    generator = kwargs.get("generator")
    if generator is not None and generator._cdata not in DeviceGenerator.made_for_device:
        raise RuntimeError(f"{operation} got a generator that is not on {DEVICE}.")


def _compute(operation, args, kwargs):
    if operation.overloadpacket is aten._copy_from:
        return args[1].copy_(args[0])
    if operation.overloadpacket is aten.histc:  # which takes whole numbers only on accelerators
        return operation(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
    return operation(*args, **kwargs)


def _dispatch(operation, *args, **kwargs):
    _check_devices(operation, args, kwargs)
    destination = torch.device(kwargs.get("device") or DEVICE)
    known = {}  # so that an operation which returns an argument returns that very tensor

    def unwrap(value):
        if isinstance(value, torch.Tensor):
            known[id(inner := getattr(value, "on_host", value))] = value
            return inner
        is_device = isinstance(value, torch.device) and value.type == NAME
        return torch.device("cpu") if is_device else value

    def wrap(values):
        if id(values) in known or not isinstance(values, torch.Tensor):
            return known.get(id(values), values)
        return DeviceTensor(values) if destination.type == NAME else values

    if not in_use.acquire(blocking=False):
        raise RuntimeError(f"{operation} began while another thread was using {DEVICE}.")
    try:
        result = _compute(
            operation, _each(unwrap, args), {k: _each(unwrap, v) for k, v in kwargs.items()}
        )
    finally:
        in_use.release()
    result = _each(wrap, result)
    if torch.Tag.inplace_view in operation.tags:
        return return_and_correct_aliasing(operation, args, kwargs, result)
    return result


# These come by the dispatch key: they have no tensor to ask, or `torch.tensor` does not ask it.
_library = torch.library.Library("aten", "IMPL")
for _operation in (
    *(aten.empty.memory_format, aten.empty_strided.default, aten._copy_from.default),
    *(aten.arange.default, aten.arange.start, aten.arange.start_step),
    aten._local_scalar_dense.default,
):
    _library.impl(_operation, functools.partial(_dispatch, _operation), "PrivateUse1")
os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # or transformers loads weights from several threads
torch.Generator = DeviceGenerator
torch.accelerator.synchronize = torch.standin.synchronize
