"""What a pass costs. Estimated or read from a profile, never timed during a call."""

import bisect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_ahsd.models.packing import packed_layers
from hf_ahsd.models.widening import (
    MANY_TOKENS,
    fewest_tokens,
    gains_by_widening,
    multiplies_in_place,
)

_SIZES = (1, 2, 3, 4, 6, 8, 12, 15, 16, 24, 32, 48, 64, 128, 512)
_TOY_WEIGHTS = 4_000_000  # below this, Python and not the model sets the speed


@dataclass(frozen=True)
class PassCost:
    """Milliseconds by the number of tokens in a pass, as a piecewise linear curve."""

    tokens: tuple[int, ...]
    milliseconds: tuple[float, ...]
    #: What attention adds for each token in the cache.
    per_cached_token: float = 0.0

    def __call__(self, tokens: int) -> float:
        right = min(max(bisect.bisect_left(self.tokens, tokens), 1), len(self.tokens) - 1)
        x0, x1 = self.tokens[right - 1 : right + 1]
        y0, y1 = self.milliseconds[right - 1 : right + 1]
        return y0 + (y1 - y0) * (tokens - x0) / (x1 - x0)

    def marginal(self, tokens: int) -> float:
        """What a token adds to a pass of this size. Several may share a jump in the curve."""
        here = self(tokens)
        return min((self(tokens + more) - here) / more for more in (1, 12, 24))

    def over(self, cached_tokens: int) -> "PassCost":
        attention = self.per_cached_token * cached_tokens
        return PassCost(self.tokens, tuple(time + attention for time in self.milliseconds))


@dataclass(frozen=True)
class Costs:
    target: PassCost
    draft: PassCost

    def over(self, cached_tokens: int) -> "Costs":
        """The costs with attention to a cache of this size included."""
        return Costs(self.target.over(cached_tokens), self.draft.over(cached_tokens))


#: For a tryout: the costs of a large target with a small draft.
NOMINAL_COSTS = Costs(PassCost((1, 101), (1.0, 2.0)), PassCost((1, 101), (0.05, 0.1)))


def is_tryout(model: PreTrainedModel, draft: PreTrainedModel | None) -> bool:
    """Whether the user is trying the method out, on toy models or on a model as its own draft.

    Such a pair has no time to gain, and by its true costs it would show nothing of the method.
    """
    pair = (model, draft or model)
    return draft is model or all(_weight_count(each.base_model) < _TOY_WEIGHTS for each in pair)


def estimate_cost(
    model: PreTrainedModel, precision: str = "stock", graphed: bool = False
) -> PassCost:
    """A roofline: dispatch by layer, plus the slower of streaming weights and arithmetic."""
    config = model.config.get_text_config(decoder=True)
    layers, heads = config.num_hidden_layers, config.num_attention_heads
    key_size = config.hidden_size * (getattr(config, "num_key_value_heads", None) or heads) / heads
    cached_bytes = 2 * layers * key_size * model.dtype.itemsize
    weights, size = _weight_count(model), weight_bytes(model, precision)

    if model.device.type not in ("cpu", "meta"):
        dispatch = layers * (0.5 if precision == "stock" else 0.05 if graphed else 0.2)
        streaming, per_token = size / 1e9, weights / 5e10
        curve = [math.hypot(dispatch, streaming, per_token * tokens) for tokens in _SIZES]
        return PassCost(_SIZES, tuple(curve), cached_bytes / 1e9)

    dispatch = layers * (1.0 if precision == "stock" else 0.22)
    kernel = _cpu_kernel(model, precision)
    streaming, per_token = size / kernel.bytes_per_ms, weights / kernel.weights_per_ms
    curve = [dispatch + _overlap(streaming * kernel.streams(n), per_token * n) for n in _SIZES]
    return PassCost(_SIZES, tuple(curve), cached_bytes / 8e6)


def _overlap(streaming: float, arithmetic: float) -> float:
    """CPU kernels hide only part of the smaller cost behind the larger."""
    return float((streaming**1.4 + arithmetic**1.4) ** (1 / 1.4))


class _Kernel(NamedTuple):
    """A matrix product's speed, as measured on two x86 cores."""

    bytes_per_ms: float
    weights_per_ms: float
    #: How many times over a pass of this many tokens pays for streaming the weights.
    streams: Callable[[int], float] = lambda tokens: 1.0


_INT8 = _Kernel(2e7, 1.4e8)
_NATIVE_BF16 = _Kernel(1.8e7, 1.9e8)
# For more than one token, BLAS first repacks an fp32 matrix.
_FP32 = _Kernel(1.8e7, 5e7, lambda tokens: min((1 + tokens) / 2, 2.2))
_EMULATED = _Kernel(1.8e7, 2.2e7)
_WIDENED = _Kernel(1.2e7, 7e7, lambda tokens: min(tokens**0.7, 2.7))
_WIDENED_IN_PLACE = _Kernel(
    1.5e7,
    7e7,
    lambda tokens: 1 if tokens < fewest_tokens() else 1.65 if tokens < MANY_TOKENS else 3,
)
_PACKED_BF16 = _Kernel(2.4e7, 2e8)
_PACKED = _Kernel(1.6e7, 8e7)


def _cpu_kernel(model: PreTrainedModel, precision: str) -> _Kernel:
    is_native_bf16 = model.dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()
    if precision == "int8":
        return _INT8
    if packed_layers(model):
        return _PACKED_BF16 if is_native_bf16 else _PACKED
    if precision == "stock" and gains_by_widening(model):
        return _WIDENED_IN_PLACE if multiplies_in_place() else _WIDENED
    if model.dtype == torch.float32:
        return _FP32
    return _NATIVE_BF16 if is_native_bf16 else _EMULATED


def weight_bytes(model: nn.Module, precision: str) -> int:
    """The size of the matrices that a pass multiplies by."""
    return sum(each.numel() if precision == "int8" else each.nbytes for each in _matrices(model))


def _weight_count(model: nn.Module) -> int:
    return sum(matrix.numel() for matrix in _matrices(model))


def _matrices(model: nn.Module) -> Iterator[Tensor]:
    yield from (layer.matrix.outline for layer in packed_layers(model))
    for module in model.modules():
        if not isinstance(module, nn.Embedding):
            yield from (each for each in module.parameters(recurse=False) if each.dim() > 1)
