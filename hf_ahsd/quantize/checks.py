"""Checks of a model that becomes int8, which are the same whichever way it does."""

import warnings

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

from hf_ahsd.kernels.int8_format import group_size
from hf_ahsd.quantize.layers import is_quantized
from hf_ahsd.quantize.quantizing import head_of
from hf_ahsd.quantize.watching import MatrixPath, watched_copy
from hf_ahsd.quantize.weight import QuantizedWeight

_CHECKED_TOKENS = 12
#: What int8 rounding adds to a group of numbers, against their root mean square.
_ROUNDING_NOISE = 0.008
# Mean KL divergence, in nats. Models that take int8 well stay several times below it.
_WORRYING_DIVERGENCE = 0.1


def check_finite(name: str, tensor: Tensor) -> None:
    """One such number would spoil the whole group with which it is rounded."""
    if tensor.is_floating_point() and tensor.numel():
        if not all(extreme.isfinite() for extreme in tensor.detach().aminmax()):
            raise ValueError(f"The tensor {name} holds NaN or infinity, so it cannot be quantized.")


def check_all_finite(model: PreTrainedModel) -> None:
    for name, weight in model.named_parameters():
        check_finite(name, weight)


def warn_if_fragile(model: PreTrainedModel) -> None:
    if not (divergence := estimate_int8_divergence(model)) <= _WORRYING_DIVERGENCE:
        warnings.warn(
            f"This model takes int8 badly: on a short check, rounding moved its predictions by "
            f"about {divergence:.2f} nats a token. Measure it with `hf-ahsd eval --compare int8`, "
            "or load it without quantizing.",
            stacklevel=4,
        )


@torch.no_grad()
def estimate_int8_divergence(model: PreTrainedModel) -> float:
    """The KL divergence of an int8 model from its floats, which need never have been in memory.

    A product gains errors of one size from its rounded weights and from its rounded inputs. So
    two such errors part a pass from the floats. Three part it from a pass whose inputs get that
    much noise: the noise itself, and each one's rounding of its inputs.
    """
    if getattr(model, "main_input_name", None) != "input_ids" or not model.can_generate():
        return 0.0
    generator = torch.Generator().manual_seed(0)

    def dithered(
        place: MatrixPath, weight: QuantizedWeight, inputs: Tensor, bias: Tensor | None
    ) -> Tensor:
        width, size = inputs.shape[-1], group_size(inputs.shape[-1])
        groups = functional.pad(inputs.float(), (0, -width % size)).unflatten(-1, (-1, size))
        spread = _ROUNDING_NOISE * groups.square().mean(-1, keepdim=True).sqrt()
        noise = spread * torch.randn(groups.shape, generator=generator, device="cpu")
        return weight.multiply(inputs + noise.flatten(-2)[..., :width].to(inputs.dtype), bias)

    head = head_of(model)  # whose best tokens are scored again in 16 bits
    layers = [
        name for name, each in model.named_modules() if is_quantized(each) and each is not head
    ]
    first = _sample_predictions(watched_copy(model, (), dithered))
    second = _sample_predictions(watched_copy(model, layers, dithered))
    if first.isnan().any() or second.isnan().any():
        return float("nan")
    divergence = (first.exp() * (first - second)).nansum(-1).mean().item()
    return 2 / 3 * divergence


def _sample_predictions(model: PreTrainedModel) -> Tensor:
    """Log-probabilities after a few tokens."""
    vocabulary = model.config.get_text_config(decoder=True).vocab_size
    # There is no tokenizer to ask. Most put common words right after the 256 bytes.
    ids = (torch.arange(_CHECKED_TOKENS, device="cpu")[None] * 37 + 260) % vocabulary
    inputs = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    # The first position is an attention sink, whose own prediction is noise in any model.
    return model(input_ids=ids, **inputs).logits[0, 1:].float().log_softmax(-1)
