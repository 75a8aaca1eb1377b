"""What a pass costs. Estimated or read from a profile, never timed during a call."""

import bisect
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 512)
_TOY_WEIGHTS = 4_000_000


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
        return min((self(tokens + more) - here) / more for more in (1, 12))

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


#: For pairs that are run to test something, where no estimate holds or none would speculate.
NOMINAL_COSTS = Costs(PassCost((1, 101), (1.0, 2.0)), PassCost((1, 101), (0.05, 0.1)))


def is_toy(model: PreTrainedModel) -> bool:
    """Whether the model is so small that Python, not the model, sets its speed."""
    return _weight_count(model.base_model) < _TOY_WEIGHTS


def estimate_cost(model: PreTrainedModel, precision: str = "stock") -> PassCost:
    """A roofline: dispatch by layer, plus the slower of streaming weights and arithmetic."""
    config = model.config.get_text_config(decoder=True)
    layers, heads = config.num_hidden_layers, config.num_attention_heads
    key_size = config.hidden_size * (getattr(config, "num_key_value_heads", None) or heads) / heads
    cached_bytes = 2 * layers * key_size * model.dtype.itemsize
    weights, size = _weight_count(model), weight_bytes(model, precision)

    if model.device.type not in ("cpu", "meta"):
        dispatch = layers * (0.5 if precision == "stock" else 0.2)
        streaming, per_token = size / 1e9, weights / 5e10
        curve = [math.hypot(dispatch, streaming, per_token * tokens) for tokens in _SIZES]
        return PassCost(_SIZES, tuple(curve), cached_bytes / 1e9)

    dispatch = layers * (1.0 if precision == "stock" else 0.22)
    bytes_per_ms, weights_per_ms = _cpu_rates(model, precision)
    streaming, per_token = size / bytes_per_ms, weights / weights_per_ms
    # For more than one token, BLAS first repacks an fp32 matrix, which streams it a second time.
    repacks = precision != "int8" and model.dtype == torch.float32
    curve = [
        dispatch + _overlap(streaming * (min((1 + n) / 2, 2.2) if repacks else 1), per_token * n)
        for n in _SIZES
    ]
    return PassCost(_SIZES, tuple(curve), cached_bytes / 8e6)


def _overlap(streaming: float, arithmetic: float) -> float:
    """CPU kernels hide only part of the smaller cost behind the larger."""
    return float((streaming**1.4 + arithmetic**1.4) ** (1 / 1.4))


def _cpu_rates(model: PreTrainedModel, precision: str) -> tuple[float, float]:
    """Bytes streamed and weights multiplied per millisecond, as measured on two x86 cores."""
    if precision == "int8":
        return 2e7, 1.4e8
    if model.dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported():
        return 1.8e7, 1.9e8
    return 1.8e7, 5e7


def weight_bytes(model: nn.Module, precision: str) -> int:
    """The size of the matrices that a pass multiplies by."""
    return sum(each.numel() if precision == "int8" else each.nbytes for each in _matrices(model))


def _weight_count(model: nn.Module) -> int:
    return sum(matrix.numel() for matrix in _matrices(model))


def _matrices(model: nn.Module) -> Iterator[Tensor]:
    for module in model.modules():
        if not isinstance(module, nn.Embedding):
            yield from (each for each in module.parameters(recurse=False) if each.dim() > 1)
