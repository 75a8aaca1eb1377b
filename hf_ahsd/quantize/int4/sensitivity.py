"""Estimates what each layer would add to the KL divergence, if it were in int4.

To second order that is half the sum of (gradient * error) squared over the layer's outputs. The
gradient is that of the log-probability of tokens that are drawn from the model's own predictions.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from hf_ahsd.kernels.int8_format import PANEL, dequantize_int8
from hf_ahsd.quantize.layers import is_quantized
from hf_ahsd.quantize.watching import MatrixPath, watched_copy
from hf_ahsd.quantize.weight import QuantizedWeight

_ROW_LENGTH = 96  # a row's activations of all layers are held at once
_PANELS_AT_ONCE = 32


def sensitivities(
    model: PreTrainedModel,
    layers: Sequence[str],
    in_int4: Callable[[MatrixPath, QuantizedWeight], QuantizedWeight],
    text: Tensor,
    seed: int,
) -> Tensor:
    """The loss that each layer would add in int4, in nats a token, on a `text` new to them."""
    totals: dict[str, float] = defaultdict(float)

    def product(
        place: MatrixPath, weight: QuantizedWeight, inputs: Tensor, bias: Tensor | None
    ) -> Tensor:
        outputs: Tensor = _Int8Product.apply(inputs, weight, bias)
        if place.layer in layers and outputs.requires_grad:
            with torch.no_grad():
                errors = (in_int4(place, weight).multiply(inputs, bias) - outputs).bfloat16()

            def add(gradient: Tensor) -> None:
                totals[place.layer] += (gradient.float() * errors).square().sum().item() / 2

            outputs.register_hook(add)
        return outputs

    everywhere = [name for name, layer in model.named_modules() if is_quantized(layer)]
    copied, rows = watched_copy(model, everywhere, product), text[:, :_ROW_LENGTH]
    embedded: list[Tensor] = []

    def start_gradients(table: nn.Module, ids: Tensor, embeddings: Tensor) -> Tensor:
        embedded.append(embeddings.detach().requires_grad_())
        return embedded[-1].clone()  # which the model may edit in place

    copied.get_input_embeddings().register_forward_hook(start_gradients)
    generator = torch.Generator().manual_seed(seed)
    for row in tqdm(rows, desc="Finding the sensitive matrices", unit="row"):
        with torch.enable_grad():
            logits = copied(input_ids=row[None], use_cache=False).logits[0].float()
            drawn = logits.detach().softmax(-1).multinomial(1, generator=generator)[:, 0]
            loss = functional.cross_entropy(logits, drawn, reduction="sum")
            torch.autograd.grad(loss, embedded, allow_unused=True)
        embedded.clear()
        del logits, loss
    return torch.tensor([totals[name] / rows.numel() for name in layers], device="cpu")


class _Int8Product(torch.autograd.Function):
    """Torch's own product would keep the floats of every matrix until the backward pass."""

    @staticmethod
    def forward(
        context: Any, inputs: Tensor, weight: QuantizedWeight, bias: Tensor | None
    ) -> Tensor:
        context.weight = weight
        return weight.multiply(inputs, bias).clone()  # a view could not be edited in place

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        panels, inputs = context.weight.panels, context.weight.shape[1]
        pieces = panels.split(_PANELS_AT_ONCE), gradient.float().split(_PANELS_AT_ONCE * PANEL, -1)
        total = gradient.new_zeros(*gradient.shape[:-1], inputs, dtype=torch.float32)
        for rows, own in zip(*pieces, strict=True):
            total += own @ dequantize_int8(rows, own.shape[-1], inputs)
        return total.to(gradient.dtype), None, None
