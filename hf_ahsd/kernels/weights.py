"""A linear layer's tensors, and the checks that they pass before the core gets their addresses."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hf_ahsd.kernels.int8_format import panels_shape
from hf_ahsd.kernels.structs import FLOATS, TYPES, Matrix, Projection

_LARGEST_SIZE = 2**24  # of any dimension, so that the core's 32-bit arithmetic has room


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
