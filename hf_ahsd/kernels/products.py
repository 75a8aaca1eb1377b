"""Single operations: in the core if there is one, and in torch if not."""

import contextlib
import math
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from hf_ahsd.kernels.binding import Binder, Format, Weights, check_tensor, is_readable
from hf_ahsd.kernels.library import load_core
from hf_ahsd.kernels.structs import FLOATS, TYPES, Nucleus

_RESCORED = 8  # as in csrc/linear.h
_SMALLEST_MAPPED = 2**18  # bytes
_MANY_TOKENS = 16  # from here on BLAS repacks each tile, and larger tiles pay
_TILE_PER_THREAD = 2**17  # half a megabyte of fp32, which stays in a CPU core's own cache


def mapped_zeros(shape: Sequence[int], dtype: torch.dtype, huge_pages: bool = False) -> Tensor:
    """A page takes memory only once it is written, and goes back to the system with the tensor.

    On the heap, large buffers that come and go leave holes, and a server would grow for ever.
    """
    size = math.prod(shape) * dtype.itemsize
    with torch.inference_mode(False):
        if size < _SMALLEST_MAPPED or not hasattr(mmap, "MADV_HUGEPAGE"):
            return torch.zeros(shape, dtype=dtype, device="cpu")
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # a kernel that was built without them
            memory.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
        return torch.frombuffer(memory, dtype=dtype).view(*shape)


def empty_weights(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Memory for weights, in huge pages where Linux grants them, since a pass reads them all."""
    return mapped_zeros(shape, dtype, huge_pages=True)


def quantize_weight(weight: Tensor, format: Format, tokens: Tensor | None = None) -> Tensor:
    """Floats [..., outputs, inputs] to the format's bytes. `tokens` are samples of their inputs."""
    *experts, outputs, inputs = weight.shape
    stored = empty_weights((*experts, *(shape := format.shape(outputs, inputs))), torch.uint8)
    matrices = weight.detach() if experts else weight.detach()[None]
    for matrix, own in zip(matrices, stored.view(-1, *shape), strict=True):
        floats = matrix if matrix.dtype in FLOATS else matrix.float()
        format.quantize(floats.contiguous(), own, tokens)
    return stored


def linear(inputs: Tensor, weights: Weights) -> Tensor:
    """`functional.linear`, with sums in fp32 and no gradient."""
    tokens = inputs.detach().reshape(-1, inputs.shape[-1]).contiguous()
    tokens = tokens if tokens.dtype in FLOATS else tokens.float()
    check_tensor("a layer's input", tokens, (len(tokens), weights.inputs))
    if core := load_core():
        binder, sums = Binder(), tokens.new_empty(len(tokens), weights.outputs, dtype=torch.float32)
        projection = binder.projection([weights], weights.inputs, weights.outputs)
        core.call("linear", projection, tokens, TYPES[tokens.dtype], len(tokens), sums)
    else:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            sums = _linear_in_torch(tokens.float(), weights)
    return sums.to(inputs.dtype).view(*inputs.shape[:-1], -1)


def best_one(scores: Tensor, ranked: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
    """`scores.max(-1)`, which is slow on a CPU. `ranked` is what `best_few` gave, if it has run."""
    if not is_readable(scores, [torch.float32]):
        return scores.max(-1)
    # The core breaks ties as torch does, but passes over NaN.
    if ranked is not None and load_core() and ranked[1].numpy()[:, 0].min() > 0:
        tokens = ranked[0][:, 0]
    else:
        tokens = torch.from_numpy(scores.numpy().argmax(-1))
    return scores.gather(1, tokens[:, None])[:, 0], tokens


def best_few(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The best tokens of each row of scores, and their probabilities."""
    (rows, size), count = scores.shape, min(count, scores.shape[1])
    if count < 1 or not is_readable(scores, [torch.float32]) or not (core := load_core()):
        probabilities, tokens = scores.softmax(-1).topk(count)
        return tokens, probabilities
    tokens = scores.new_empty(rows, count, dtype=torch.int64)
    probabilities = scores.new_empty(rows, count)
    core.call("best_few", scores, rows, size, count, tokens, probabilities, threaded=rows > 1)
    return tokens, probabilities


def keep_nucleus(scores: Tensor, top_p: float, filler: float) -> Tensor | None:
    """Top-p truncation in linear time. Returns None if the core cannot take the scores."""
    if not is_readable(scores, [torch.float32]) or not (core := load_core()):
        return None
    (rows, size), kept = scores.shape, torch.empty_like(scores)
    core.call(
        "keep_nucleus", scores, rows, size, Nucleus(1 - top_p, filler), kept, threaded=rows > 1
    )
    return kept


def _linear_in_torch(tokens: Tensor, weights: Weights) -> Tensor:
    if format := weights.format:
        sums = format.multiply(weights.data, format.prepare(weights.data, tokens))
        sums = sums[:, : weights.outputs].contiguous()
    else:
        sums = _upcast_product(tokens, weights.data)
    bias = sums.new_zeros(weights.outputs) if weights.bias is None else weights.bias
    sums += bias
    if weights.exact_rows is not None:
        best = sums.topk(min(_RESCORED, weights.outputs), sorted=False).indices
        sums.scatter_(1, best, (weights.exact_rows[best] * tokens[:, None]).sum(-1) + bias[best])
    return sums


def _upcast_product(tokens: Tensor, weight: Tensor) -> Tensor:
    """Most CPUs emulate 16-bit arithmetic, so the weights are upcast, one tile at a time."""
    if weight.dtype == torch.float32:
        return functional.linear(tokens, weight)
    size = _TILE_PER_THREAD * torch.get_num_threads() * (1 if len(tokens) < _MANY_TOKENS else 8)
    rows = min(max(size // weight.shape[1] // 16 * 16, 16), len(weight))
    tile = tokens.new_empty(rows, weight.shape[1])
    upcast = (tile[: len(piece)].copy_(piece) for piece in weight.split(rows))
    return torch.cat([functional.linear(tokens, each) for each in upcast], -1)
