"""The metadata and the tensors of a GGUF model. Four-bit types are read as blocks."""

import functools
import math
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor
from transformers.integrations.gguf import dequant

from hf_ahsd.kernels.block4_format import EVEN_LEVELS, FP4_LEVELS, Blocks
from hf_ahsd.quantize.imported.codes import powers_of_two
from hf_ahsd.quantize.imported.stored import Read, Rows, Stored
from hf_ahsd.support.aliases import Json
from hf_ahsd.support.arithmetic import round_up
from hf_ahsd.support.compat import gguf_header

_FLOATS = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}
_TOKENS = "tokenizer.ggml.tokens"
_LOW_NIBBLES = 0x0F0F0F0F0F0F0F0F


class GgufModel:
    def __init__(self, files: Sequence[Path]) -> None:
        self.files = list(files)
        self.metadata: Json = {}
        self.tensors: dict[str, Stored] = {}
        self.vocabulary: list[str] = []
        self._types: set[Type] = set()
        for file in reversed(self.files):  # the first part's metadata counts
            self._read_header(file)
        if "general.architecture" not in self.metadata:
            raise ValueError(f"{files[0]} does not say what architecture its model has.")
        self.architecture: str = self.metadata["general.architecture"]
        if (wanted := self.metadata.get("split.tensors.count", 0)) > len(self.tensors):
            raise ValueError(
                f"{files[0]} is one part of a model of {wanted} tensors. Keep its name."
            )

    @property
    def dtype(self) -> torch.dtype | None:
        """That of its matrices, or None if any is quantized."""
        return _FLOATS[max(self._types, default=Type.F32)] if self._types <= set(_FLOATS) else None

    def setting(self, key: str, default: object = None) -> Any:
        return self.metadata.get(f"{self.architecture}.{key}", default)

    def _read_header(self, file: Path) -> None:
        try:
            metadata, entries, end = gguf_header(file, [_TOKENS])
        except (struct.error, OverflowError, UnicodeDecodeError) as error:
            raise ValueError(f"The header of {file} is damaged or cut off: {error}") from error
        if _TOKENS in metadata:  # transformers' tables expect its length
            self.vocabulary, metadata[_TOKENS] = metadata[_TOKENS], len(metadata[_TOKENS])
        self.metadata |= metadata
        start = round_up(end, metadata.get("general.alignment") or gguf.GGUF_DEFAULT_ALIGNMENT)
        for name, shape, number, offset in entries:
            kind = _known_type(name, number)
            block, size = gguf.GGML_QUANT_SIZES[kind]
            if shape[-1] % block or not all(shape):
                raise ValueError(f"The tensor {name} cannot have the shape {shape} as {kind.name}.")
            stored = math.prod(shape[:-1]), shape[-1] // block * size
            if start + offset + math.prod(stored) > file.stat().st_size:
                raise ValueError(f"{file} is cut short: it ends before the tensor {name} does.")
            self._types.add(kind)
            opening = functools.partial(_open, file, start + offset, stored, kind)
            self.tensors[name] = Stored(name, shape, opening)


def _known_type(name: str, number: int) -> Type:
    try:
        if (kind := Type(number)) not in _FLOATS:
            gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except (ValueError, NotImplementedError):
        raise ValueError(
            f"The tensor {name} has the GGUF type {number}, which the gguf package cannot read."
        ) from None
    return kind


def _open(file: Path, start: int, shape: tuple[int, int], kind: Type) -> Read:
    # A mapping of its own, so that its pages leave memory with it.
    mapped = torch.from_numpy(np.memmap(file, np.uint8, "c", start, shape))
    return lambda rows: _decode(mapped.index_select(0, rows), kind)


def _decode(rows: Tensor, kind: Type) -> Rows:
    if kind in _FLOATS:
        return rows.view(_FLOATS[kind])
    if kind in _BLOCKS:
        blocks = _BLOCKS[kind](rows.view(-1, gguf.GGML_QUANT_SIZES[kind][1]))
        scales, offsets = (each.view(len(rows), -1) for each in blocks[1:3])
        return Blocks(blocks.nibbles.reshape(len(rows), -1, 16), scales, offsets, blocks.levels)
    if kind in dequant.GGML_BLOCK:  # in torch, which is several times as fast
        return dequant.dequantize(rows, kind).view(len(rows), -1)
    return torch.from_numpy(gguf.dequantize(rows.numpy(), kind))


def _half(blocks: Tensor, start: int) -> Tensor:
    return blocks.view(torch.float16)[:, start // 2, None].float()


def _symmetric(nibbles: Tensor, scales: Tensor, levels: Sequence[int]) -> Blocks:
    return Blocks(nibbles, scales, torch.zeros_like(scales), tuple(levels))


def _with_minimum(nibbles: Tensor, scales: Tensor, minimums: Tensor) -> Blocks:
    return Blocks(nibbles, scales, minimums - EVEN_LEVELS[0] * scales)


def _q4_k(blocks: Tensor) -> Blocks:
    """It has one block in the low nibbles of 32 bytes, and the next in their high ones."""
    factors = map(torch.from_numpy, gguf.quants.Q4_K.get_scale_min(blocks[:, 4:16].numpy()))
    scales, depths = (_half(blocks, at) * each for at, each in zip((0, 2), factors, strict=True))
    first, second = blocks.view(torch.int64)[:, 2:].unflatten(1, (4, 2, 2)).unbind(2)
    first, second = first.contiguous(), second.contiguous()
    swapped = (first >> 4 ^ second) & _LOW_NIBBLES
    nibbles = torch.stack([first ^ swapped << 4, second ^ swapped], 2)
    return _with_minimum(nibbles.view(torch.uint8), scales, -depths)


def _iq4_xs(blocks: Tensor) -> Blocks:
    """Each scale has six bits, of which the upper two lie apart."""
    words, places = blocks.view(torch.int32), torch.arange(8, dtype=torch.int32)
    low, high = words[:, 1:2] >> 4 * places & 15, words[:, :1] >> 16 + 2 * places & 3
    scales = _half(blocks, 0) * ((low | high << 4) - 32)
    return _symmetric(blocks[:, 8:], scales, gguf.quants.IQ4_NL.kvalues)


_BLOCKS: dict[Type, Callable[[Tensor], Blocks]] = {
    Type.Q4_0: lambda x: _symmetric(x[:, 2:], _half(x, 0), EVEN_LEVELS),
    Type.Q4_1: lambda x: _with_minimum(x[:, 4:], _half(x, 0), _half(x, 2)),
    Type.Q4_K: _q4_k,
    Type.IQ4_NL: lambda x: _symmetric(x[:, 2:], _half(x, 0), gguf.quants.IQ4_NL.kvalues),
    Type.IQ4_XS: _iq4_xs,
    Type.MXFP4: lambda x: _symmetric(x[:, 1:], powers_of_two(x[:, :1]) / 2, FP4_LEVELS),
}
