"""The structs of csrc/api.h, and the checks that a tensor passes before one gets its address."""

from collections.abc import Sequence
from ctypes import POINTER, Structure, c_float, c_int32, c_int64, c_void_p
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hf_ahsd.kernels.int8_format import panels_shape

VERSION = 2
TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.uint8: 3}
FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_LARGEST_SIZE = 2**24  # of any dimension, so that the core's 32-bit arithmetic has room


def _each(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Threads(Structure):
    _fields_ = (("count", c_int32), ("launch", c_void_p))


class Matrix(Structure):
    _fields_ = (
        ("weights", c_void_p),
        *_each(c_int32, "type outputs inputs"),
        *_each(c_void_p, "bias exact_rows"),
        ("exact_type", c_int32),
    )


class Projection(Structure):
    _fields_ = (("count", c_int32), ("parts", Matrix * 3))


class Norm(Structure):
    _fields_ = (("gain", c_void_p), ("epsilon", c_float))


class Rope(Structure):
    _fields_ = (("frequencies", c_void_p), ("pairs", c_int32), ("scale", c_float))


class Layer(Structure):
    _fields_ = (
        *_each(Projection, "qkv out gate_up down"),
        *_each(Norm, "before_attention query key after_attention before_mlp after_mlp"),
        *_each(c_int32, "rope window"),
        ("attention_scale", c_float),
        ("uses_gelu", c_int32),
    )


class Decoder(Structure):
    _fields_ = (
        ("embedding", Matrix),
        ("embedding_scale", c_float),
        *_each(c_int32, "heads kv_heads head_size layer_count rope_count"),
        ("layers", POINTER(Layer)),
        ("ropes", POINTER(Rope)),
        ("final_norm", Norm),
        ("head", Projection),
    )


class LayerCache(Structure):
    _fields_ = (*_each(c_int32, "heads head_size table"), ("offset", c_int64))


class Cache(Structure):
    _fields_ = (
        *_each(c_int32, "type is_int16 layer_count table_count"),
        ("layers", POINTER(LayerCache)),
        ("tables", POINTER(c_void_p)),
    )


class Batch(Structure):
    _fields_ = (
        ("token_count", c_int32),
        *_each(c_void_p, "tokens ancestry"),
        ("feature_count", c_int32),
        *_each(c_void_p, "feature_layers features"),
    )


class Weights(NamedTuple):
    #: Floats as [outputs, inputs], or int8 panels.
    data: Tensor
    outputs: int
    inputs: int
    bias: Tensor | None = None
    #: For an int8 head: its weights as floats, with which the best tokens are scored again.
    exact_rows: Tensor | None = None

    @property
    def is_int8(self) -> bool:
        return self.data.dtype == torch.uint8


def is_readable(tensor: Tensor, dtypes: Sequence[torch.dtype] = FLOATS) -> bool:
    """Whether its values lie in memory one after another. A subclass may hold none at all."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.dtype in dtypes
        and tensor.is_cpu
        and tensor.layout == torch.strided
        and tensor.is_contiguous()
        and 0
        < tensor.nbytes
        <= tensor.untyped_storage().nbytes() - tensor.storage_offset() * tensor.itemsize
    )


def check_tensor(
    name: str, tensor: Tensor, shape: Sequence[int], dtypes: Sequence[torch.dtype] = FLOATS
) -> Tensor:
    if not is_readable(tensor, dtypes) or tensor.shape != shape or max(shape) > _LARGEST_SIZE:
        raise ValueError(
            f"The core needs {name} as a contiguous CPU tensor of shape {tuple(shape)} in one of "
            f"{dtypes}, not a {type(tensor).__name__} of {tuple(tensor.shape)} in {tensor.dtype} "
            f"on {tensor.device}."
        )
    return tensor


class Binder:
    """Makes structs, and keeps the memory that they point to alive."""

    def __init__(self) -> None:
        self._held: list[Tensor] = []

    def address(
        self,
        name: str,
        tensor: Tensor,
        shape: Sequence[int],
        dtypes: Sequence[torch.dtype] = FLOATS,
    ) -> int:
        # An alias, which keeps the old memory if the tensor's `.data` is replaced.
        self._held.append(check_tensor(name, tensor.detach(), shape, dtypes))
        return self._held[-1].data_ptr()

    def vector(self, name: str, values: Tensor, size: int) -> int:
        return self.address(name, values.float().contiguous(), (size,))

    def matrix(self, weights: Weights) -> Matrix:
        data, outputs, inputs, bias, exact_rows = weights
        if weights.is_int8:
            start = self.address("int8 panels", data, panels_shape(outputs, inputs), [torch.uint8])
        else:
            start = self.address("a weight", data, (outputs, inputs))
        matrix = Matrix(start, TYPES[data.dtype], outputs, inputs)
        if bias is not None:
            matrix.bias = self.vector("a bias", bias, outputs)
        if exact_rows is not None:
            matrix.exact_rows = self.address("a head's rows", exact_rows, (outputs, inputs))
            matrix.exact_type = TYPES[exact_rows.dtype]
        return matrix

    def projection(self, parts: Sequence[Weights], inputs: int, outputs: int) -> Projection:
        found = [(part.data.dtype, part.inputs) for part in parts]
        if not 1 <= len(parts) <= 3 or set(found) != {(found[0][0], inputs)}:
            raise ValueError(f"The core needs up to 3 like matrices of {inputs} inputs: {found}.")
        if (total := sum(part.outputs for part in parts)) != outputs:
            raise ValueError(f"The core needs matrices with {outputs} outputs, not {total}.")
        return Projection(len(parts), tuple(map(self.matrix, parts)))
