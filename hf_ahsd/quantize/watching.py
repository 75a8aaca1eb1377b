"""Runs an int8 model so that each of its products goes through a function of ours."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor
from transformers import PreTrainedModel

from hf_ahsd.quantize.quantizing import bare_copy
from hf_ahsd.quantize.weight import QuantizedWeight


class MatrixPath(NamedTuple):
    """Where a matrix is: a layer's name, and for a stack of experts the number of one."""

    layer: str
    expert: int | None = None

    def __str__(self) -> str:
        return self.layer if self.expert is None else f"{self.layer}.{self.expert}"


#: Gets a matrix with its place, the inputs and the bias, and returns the outputs.
Product = Callable[[MatrixPath, QuantizedWeight, Tensor, Tensor | None], Tensor]


def watched_copy(
    model: PreTrainedModel, layers: Collection[str], product: Product
) -> PreTrainedModel:
    copied = bare_copy(model)
    for name in layers:
        layer = copied.get_submodule(name)
        own = layer.quantized
        layer.quantized = _Watched(own.panels, own.shape, place=MatrixPath(name), product=product)
    return copied


@dataclass(frozen=True, eq=False, kw_only=True)
class _Watched(QuantizedWeight):
    place: MatrixPath
    product: Product

    def expert(self, index: int) -> QuantizedWeight:
        place = MatrixPath(self.place.layer, index)
        return _Watched(self.panels[index], self.shape[1:], place=place, product=self.product)

    def multiply(
        self, inputs: Tensor, bias: Tensor | None = None, exact_rows: Tensor | None = None
    ) -> Tensor:
        return self.product(self.place, QuantizedWeight(self.panels, self.shape), inputs, bias)
