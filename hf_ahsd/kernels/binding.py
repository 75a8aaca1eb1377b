"""The checks that a tensor passes before the core gets its address."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hf_ahsd.kernels.int8_format import Rounded
from hf_ahsd.kernels.structs import FLOATS, MOST_PARTS, TYPES, Adapter, Matrix, Projection

_LARGEST_SIZE = 2**24  # of any dimension, so that the core's 32-bit arithmetic has room


class LoRA(NamedTuple):
    """An adapter that adds `scale` * up @ down to a matrix."""

    down: Tensor
    up: Tensor
    scale: float
    #: A token that picks this name gets this adapter alone. Any other gets the active ones.
    name: str = ""
    is_active: bool = True


class Format(NamedTuple):
    """A way to store a matrix in bytes. The core has its own `prepare` and `multiply`."""

    #: The core's tag for it.
    type: int
    #: Of the bytes, for so many outputs and inputs.
    shape: Callable[[int, int], tuple[int, ...]]
    #: Writes floats into the bytes. It may be given samples of the tokens that they will meet.
    quantize: Callable[[Tensor, Tensor, Tensor | None], None]
    #: Rounds tokens for their product with these bytes.
    prepare: Callable[[Tensor, Tensor], Rounded]
    multiply: Callable[[Tensor, Rounded], Tensor]
    dequantize: Callable[[Tensor, int, int], Tensor]


class Weights(NamedTuple):
    #: Floats as [outputs, inputs], or the bytes of a `format`.
    data: Tensor
    outputs: int
    inputs: int
    bias: Tensor | None = None
    #: For an int8 head: its weights as floats, with which the best tokens are scored again.
    exact_rows: Tensor | None = None
    adapters: Sequence[LoRA] = ()
    format: Format | None = None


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
        self._held: list[object] = []
        #: By name: the number with which a token picks an adapter.
        self.adapter_numbers: dict[str, int] = {}

    def address(
        self,
        name: str,
        tensor: Tensor,
        shape: Sequence[int],
        dtypes: Sequence[torch.dtype] = FLOATS,
    ) -> int:
        # An alias, which keeps the old memory if the tensor's `.data` is replaced.
        self._held.append(alias := check_tensor(name, tensor.detach(), shape, dtypes))
        return alias.data_ptr()

    def vector(self, name: str, values: Tensor, size: int) -> int:
        return self.address(name, values.float().contiguous(), (size,))

    def matrix(self, weights: Weights) -> Matrix:
        _, outputs, inputs, bias, exact_rows, adapters, _ = weights
        matrix = Matrix(self._start(weights), _type_of(weights), outputs, inputs)
        if bias is not None:
            matrix.bias = self.vector("a bias", bias, outputs)
        if exact_rows is not None:
            if adapters:
                raise ValueError("The core has no kernel for an adapter on an int8 head.")
            matrix.exact_rows = self.address("a head's rows", exact_rows, (outputs, inputs))
            matrix.exact_type = TYPES[exact_rows.dtype]
        if adapters:
            bound = [self._adapter(each, outputs, inputs) for each in adapters]
            self._held.append(array := (Adapter * len(bound))(*bound))
            matrix.adapter_count, matrix.adapters = len(bound), array
        return matrix

    def stack(self, weights: Weights, count: int) -> Matrix:
        """The matrices of `count` experts, whose floats may be a transposed view."""
        data, outputs, inputs, bias, *_ = weights
        if is_transposed := not weights.format and not data.is_contiguous():
            start = self.address("experts' weights", data.mT, (count, inputs, outputs))
        else:
            start = self._start(weights, count)
        matrix = Matrix(start, _type_of(weights), outputs, inputs, is_transposed=is_transposed)
        if bias is not None:
            matrix.bias = self.vector("experts' biases", bias.flatten(), count * outputs)
        return matrix

    def projection(self, parts: Sequence[Weights], inputs: int, outputs: int) -> Projection:
        if not 1 <= len(parts) <= MOST_PARTS:
            raise ValueError(f"The core needs up to {MOST_PARTS} matrices, not {len(parts)}.")
        if (found := {part.inputs for part in parts}) != {inputs}:
            raise ValueError(f"The core needs matrices of {inputs} inputs, not {found}.")
        if (total := sum(part.outputs for part in parts)) != outputs:
            raise ValueError(f"The core needs matrices with {outputs} outputs, not {total}.")
        return Projection(len(parts), tuple(map(self.matrix, parts)))

    def _start(self, weights: Weights, *experts: int) -> int:
        data, outputs, inputs, *_ = weights
        if weights.format:
            shape = *experts, *weights.format.shape(outputs, inputs)
            return self.address("quantized weights", data, shape, [torch.uint8])
        return self.address("a weight", data, (*experts, outputs, inputs))

    def _adapter(self, lora: LoRA, outputs: int, inputs: int) -> Adapter:
        rank, dtype = len(lora.down), lora.down.dtype
        down = self.address("LoRA's A", lora.down, (rank, inputs))
        up = self.address("LoRA's B", lora.up, (outputs, rank), [dtype])
        number = self.adapter_numbers.setdefault(lora.name, len(self.adapter_numbers) + 1)
        return Adapter(down, up, TYPES[dtype], rank, lora.scale, number, lora.is_active)


def _type_of(weights: Weights) -> int:
    return weights.format.type if weights.format else TYPES[weights.data.dtype]
