"""Faster bf16 products over several tokens, on x86 CPUs that have no bf16 instructions.

There torch emulates bf16 at a quarter or less of the speed of fp32. Widening a tile of the weights
at a time gives the same fp32 sums at nearly full speed, and neither changes nor copies the model.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

#: From this many tokens on, BLAS repacks each tile, and larger tiles pay.
MANY_TOKENS = 16
_LANES = 8  # fp32 numbers in an AVX2 register
_MOST_PADDED_TOKENS = 32
_TILE_PER_THREAD = 2**17  # half a megabyte of fp32, which stays in the core's own cache


def emulates_bf16() -> bool:
    is_x86 = torch.cpu._is_avx2_supported()
    return is_x86 and not torch.cpu._is_avx512_bf16_supported()


def multiplies_in_place() -> bool:
    """Whether BLAS multiplies a few tokens by a tile as it lies, with no repacking."""
    return torch.cpu._is_avx512_supported()


def fewest_tokens() -> int:
    """Below this many tokens, torch's own product is the faster one."""
    return 3 if multiplies_in_place() else 4


def gains_by_widening(model: Any) -> bool:
    is_plain_python = "forward" not in vars(model)  # neither compiled nor offloaded
    on_cpu = model.device.type == "cpu"
    return is_plain_python and on_cpu and model.dtype == torch.bfloat16 and emulates_bf16()


def widening(tokens: int) -> contextlib.AbstractContextManager[Any]:
    """A context for one pass over this many tokens. It affects only the calling thread."""
    if tokens < fewest_tokens() or torch.is_autocast_enabled("cpu"):
        return contextlib.nullcontext()
    return _Widening()


class _Widening(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is functional.linear and not kwargs and _is_worth_widening(*args[:2]):
            return _widened_linear(*args)
        return function(*args, **(kwargs or {}))


def _is_worth_widening(inputs: Tensor, weight: Tensor) -> bool:
    return (
        type(weight) in (nn.Parameter, Tensor)  # a quantized weight has its own product
        and inputs.dtype == weight.dtype == torch.bfloat16
        and weight.is_cpu
        and weight.dim() == 2
        and inputs.numel() >= fewest_tokens() * weight.shape[1] > 0
        and not torch.is_grad_enabled()
    )


def _widened_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    wide = inputs.reshape(-1, weight.shape[1]).float()
    if multiplies_in_place():
        tiles = _tiles(weight, 1 if len(wide) < MANY_TOKENS else 8)
        product = torch.cat([functional.linear(wide, tile) for tile in tiles], -1)
    else:
        product = _weights_by_tokens(weight, wide).T
    if bias is not None:
        product += bias
    narrow = product.to(inputs.dtype, memory_format=torch.contiguous_format)
    return narrow.view(*inputs.shape[:-1], -1)


def _weights_by_tokens(weight: Tensor, tokens: Tensor) -> Tensor:
    """The transposed product. In this order the kernels repack the tokens, and not the weights."""
    tiles, count = _tiles(weight, 4), len(tokens)
    if count > _MOST_PADDED_TOKENS or not torch.backends.mkldnn.is_available():
        return torch.cat([functional.linear(tile, tokens) for tile in tiles])
    # A part-filled register takes a slow path: 14 tokens would cost more than 16.
    padded = functional.pad(tokens, (0, 0, 0, -count % _LANES))
    linear = torch.ops.mkldnn._linear_pointwise
    return torch.cat([linear(tile, padded, None, "none", [], "") for tile in tiles])[:, :count]


def _tiles(weight: Tensor, scale: int) -> Iterator[Tensor]:
    """The weight's rows in fp32, a few at a time. Each tile overwrites the one before."""
    size = scale * _TILE_PER_THREAD * torch.get_num_threads()
    rows = min(max(size // weight.shape[1] // 16 * 16, 16), len(weight))
    tile = weight.new_empty(rows, weight.shape[1], dtype=torch.float32)
    for piece in weight.split(rows):
        yield (tile if len(piece) == rows else tile[: len(piece)]).copy_(piece)
