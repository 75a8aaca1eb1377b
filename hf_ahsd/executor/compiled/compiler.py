"""The settings with which passes are compiled, and which models can be."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import CompileConfig, PreTrainedModel

from hf_ahsd.executor.forward.attention import compiled_parts, has_foreign_forward
from hf_ahsd.quantize.layers import quantized_layers
from hf_ahsd.quantize.packed_layers import PackedLayer
from hf_ahsd.support.compat import compiling_context
from hf_ahsd.support.model_kinds import has_cross_attention


@dataclass(frozen=True)
class Compiler:
    """`torch.compile` with some settings. Equal ones share their graphs."""

    config: CompileConfig | None = None
    #: In place of a config: the decorator with which the user has compiled the model.
    users_own: Any = None
    #: Whether a shape's first pass compiles all its other widths too, as a server needs.
    works_ahead: bool = field(default=False, compare=False)

    @classmethod
    def of_user(cls, model: PreTrainedModel, works_ahead: bool) -> "Compiler | None":
        """That of the model's `forward` or of its layers, if the user has compiled them."""
        contexts = filter(None, map(compiling_context, compiled_parts(model)))
        return next((cls(None, each, works_ahead) for each in contexts), None)

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if self.users_own is not None:
            return self.users_own(function)
        config = self.config or CompileConfig()
        # After a break, each layer's pieces would be compiled for every shape.
        return torch.compile(
            function,
            fullgraph=True,
            dynamic=bool(config.dynamic),
            backend=config.backend,
            mode=config.mode,
            options=config.options,
        )


def obstacle_to_compiling(model: PreTrainedModel) -> str | None:
    """What can be seen without trying, in words that follow "the model"."""
    if quantized_layers(model) or any(isinstance(each, PackedLayer) for each in model.modules()):
        return "has weights that only hf_ahsd's own kernels can read"
    if has_cross_attention(model):
        return "has an encoder"
    if has_foreign_forward(model):
        return "is spread over devices, or has a `forward` that other code has replaced"
    quantizer = getattr(model, "hf_quantizer", None)
    if quantizer is not None and not quantizer.is_compileable:
        return "is quantized by a method that does not compile"
    return None
