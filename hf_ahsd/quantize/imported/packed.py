"""The quantized formats of safetensors files, each of which stores a weight as several tensors."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hf_ahsd.kernels.block4_format import FP4_LEVELS
from hf_ahsd.kernels.int8_format import BLOCK
from hf_ahsd.quantize.imported.codes import (
    BITS,
    even_groups,
    even_rows,
    powers_of_two,
    rows_of_levels,
    unpacked,
)
from hf_ahsd.quantize.imported.stored import Read, Rows, Stored
from hf_ahsd.support.aliases import Json
from hf_ahsd.support.checkpoint_files import check_no_scales, open_weights

_FLOATS = ("F64", "F32", "BF16", "F16")
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble of a word that has each of its outputs
_COMPRESSED_FORMATS = frozenset(
    "pack-quantized float-quantized int-quantized naive-quantized mixed-precision "
    "mxfp4-pack-quantized nvfp4-pack-quantized mxfp8-quantized".split()
)
_BYTES_MAPPED = 2**26  # after so many the files are mapped anew, which frees the pages read


def can_read(settings: Json) -> bool:
    """Whether a checkpoint with this `quantization_config` is in one of these formats."""
    method = settings.get("quant_method")
    if method in ("awq", "gptq"):
        layout = (
            settings.get("checkpoint_format") or settings.get("format") or settings.get("version")
        )
        layouts = ("gemm",) if method == "awq" else ("gptq", "gptq_v2")
        return str(layout or layouts[0]).lower() in layouts and settings.get("bits", 4) in BITS
    if method == "compressed-tensors":
        # Its transforms rotate the inputs as the model runs.
        is_dense = (settings.get("sparsity_config") or {}).get("format", "dense") == "dense"
        is_known = settings.get("format") in _COMPRESSED_FORMATS
        return is_known and is_dense and not settings.get("transform_config")
    return method in ("fp8", "fbgemm_fp8", "mxfp4", "bitsandbytes")


class PackedCheckpoint:
    def __init__(self, files: Sequence[Path], settings: Json) -> None:
        self._settings = settings
        self._files: dict[str, Path] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._kinds: dict[str, str] = {}
        for file in files:
            with open_weights(file) as tensors:
                for name in tensors.offset_keys():
                    own = tensors.get_slice(name)
                    self._files[name], self._kinds[name] = file, own.get_dtype()
                    self._shapes[name] = tuple(own.get_shape())
        self._unused = dict.fromkeys(self._files)
        self._open = contextlib.ExitStack()
        self._handle = functools.cache(lambda file: self._open.enter_context(open_weights(file)))
        self._bytes_read = 0

    def tensors(self) -> dict[str, Stored]:
        """By the names that they would have as floats."""
        found = {}
        for name in self._files:
            with _naming(name):
                if (pair := self._quantized(name)) is not None:
                    found[pair[0]] = pair[1]
        # Those for activations and for the cache may go, since neither is rounded as planned.
        check_no_scales(self._unused)
        for name in self._unused:
            is_matrix = name.endswith(("weight", "proj")) and len(self._shapes[name]) > 1
            if is_matrix and self._kinds[name] not in _FLOATS:
                raise ValueError(
                    f"The tensor {name} is stored as {self._kinds[name]}, with no scales."
                )
            load = functools.partial(self._read, name)
            traits = {"is_quantized": False, "has_outputs_first": False}
            found[name] = Stored.whole(name, self._shapes[name], load, **traits)
        return found

    def _quantized(self, name: str) -> tuple[str, Stored] | None:
        """The weight whose numbers this tensor holds, if it holds any."""
        layer, _, part = name.rpartition(".")
        if part == "qweight":
            read = self._awq if self._settings["quant_method"] == "awq" else self._gptq
            return f"{layer}.weight", read(layer)
        if part == "weight_packed":
            read = self._packed_integers if self._kinds[name] == "I32" else self._packed_fp4
            return f"{layer}.weight", read(layer)
        if part.endswith("_blocks"):
            return name.removesuffix("_blocks"), self._mxfp4(name.removesuffix("_blocks"))
        if f"{name}.absmax" in self._files:
            return name, self._bitsandbytes(name)
        scales = [f"{name}_scale_inv", f"{name}_scale", f"{layer}.SCB" * (part == "weight")]
        scale = next(filter(self._files.__contains__, scales), None)
        if scale is not None and self._kinds[name] not in _FLOATS:
            return name, self._scaled(name, scale)
        return None

    def _awq(self, layer: str) -> Stored:
        weights, zeros, scales = self._take(layer, ".qweight", ".qzeros", ".scales")
        (inputs, _), (count, outputs) = self._shapes[weights], self._shapes[scales]

        def codes(name: str) -> Tensor:
            return unpacked(self._read(name), 4).unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1).T

        def load() -> Rows:
            groups = even_groups(inputs, count, self._settings.get("group_size"))
            return even_rows(codes(weights), 4, self._read(scales).T, codes(zeros), groups)

        return _whole(weights, (outputs, inputs), load)

    def _gptq(self, layer: str) -> Stored:
        weights, zeros, scales = self._take(layer, ".qweight", ".qzeros", ".scales")
        groups_name = self._optional(f"{layer}.g_idx")
        count, outputs = self._shapes[scales]
        bits = _checked_bits(32 * self._shapes[zeros][1] // outputs)  # layers may differ in them
        inputs = self._shapes[weights][0] * 32 // bits
        is_v2 = "gptq_v2" in map(self._settings.get, ("checkpoint_format", "format"))
        # The first version of the format stores each zero point less 1.
        ones = 0 if is_v2 else sum(1 << at for at in range(0, 32, bits))

        def load() -> Rows:
            groups = even_groups(inputs, count, self._settings.get("group_size"))
            groups = groups if groups_name is None else self._read(groups_name)
            points = unpacked(self._read(zeros) + ones, bits)[:, :outputs].T
            codes = unpacked(self._read(weights).T, bits)
            return even_rows(codes, bits, self._read(scales).T, points, groups)

        return _whole(weights, (outputs, inputs), load)

    def _packed_integers(self, layer: str) -> Stored:
        weights, scales, shape = self._take(f"{layer}.weight", "_packed", "_scale", "_shape")
        zeros, groups_name = (
            self._optional(f"{layer}.weight_{x}") for x in ("zero_point", "g_idx")
        )
        outputs, inputs = self._read(shape).tolist()
        bits = _checked_bits(32 * self._shapes[weights][1] // inputs)

        def load() -> Rows:
            own = self._read(scales)
            own = own.view(-1, own.shape[-1] if own.dim() > 1 else 1).expand(outputs, -1)
            points = torch.full(own.shape, 2 ** (bits - 1))
            if zeros is not None and self._kinds[zeros] == "I32":
                points = unpacked(self._read(zeros).T, bits)[:, :outputs].T
            elif zeros is not None:
                points += self._read(zeros)
            groups = even_groups(inputs, own.shape[1], self._scheme("group_size"))
            groups = groups if groups_name is None else self._read(groups_name)
            codes = unpacked(self._read(weights), bits)[:, :inputs]
            return even_rows(codes, bits, own, points, groups)

        return _whole(weights, (outputs, inputs), load)

    def _packed_fp4(self, layer: str) -> Stored:
        weights, scales = self._take(f"{layer}.weight", "_packed", "_scale")
        divisor = self._optional(f"{layer}.weight_global_scale")
        outputs, half = self._shapes[weights]

        def load() -> Rows:
            own = _as_scales(self._read(scales))
            return _fp4_rows(self._read(weights), own / self._read(divisor) if divisor else own)

        return _whole(weights, (outputs, 2 * half), load)

    def _mxfp4(self, name: str) -> Stored:
        """Its experts may take gigabytes, so they are decoded some rows at a time."""
        weights, scales = self._take(name, "_blocks", "_scales")
        *rows, count, _ = self._shapes[weights]

        def open_rows() -> Read:
            with _naming(weights):
                packed = self._read(weights).view(-1, count * BLOCK // 2)
                exponents = self._read(scales).view(len(packed), count)
            return lambda picked: _fp4_rows(packed[picked], powers_of_two(exponents[picked]))

        return Stored(weights, (*rows, count * BLOCK), open_rows)

    def _scaled(self, name: str, scale: str) -> Stored:
        """FP8 or int8, with a scale for the whole, for each row, or for each tile."""
        self._take("", name, scale)
        zeros, (*_, outputs, inputs) = self._optional(f"{name}_zero_point"), self._shapes[name]
        tile = self._settings.get("weight_block_size") or self._scheme("block_structure")
        height, width = tile or (None, self._scheme("group_size"))

        def spread(numbers: Tensor) -> Callable[[Tensor], Tensor]:
            experts = self._shapes[name][0] if len(self._shapes[name]) == 3 else 1
            is_grid = numbers.dim() == len(self._shapes[name])
            grid = numbers.reshape(experts, -1, numbers.shape[-1] if is_grid else 1)
            down = even_groups(outputs, grid.shape[1], height)
            across = even_groups(inputs, grid.shape[2], width)
            return lambda rows: grid[rows // outputs, down[rows % outputs]].index_select(1, across)

        def open_rows() -> Read:
            with _naming(name):
                values = self._read(name).view(-1, inputs)
                scales = spread(
                    _as_scales(self._read(scale)) / (127 if scale.endswith("SCB") else 1)
                )
                points = spread(self._read(zeros).float()) if zeros else lambda _: 0
            return lambda rows: (values[rows].float() - points(rows)) * scales(rows)

        return Stored(name, self._shapes[name], open_rows, has_outputs_first=False)

    def _bitsandbytes(self, name: str) -> Stored:
        states = (f"{name}.quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4"))
        state_name = next(filter(self._files.__contains__, states), f"{name}.quant_state")
        _, peaks, levels, _ = self._take(
            "", name, f"{name}.absmax", f"{name}.quant_map", state_name
        )
        nested = [self._optional(f"{name}.nested_{each}") for each in ("absmax", "quant_map")]
        state = json.loads(self._read(state_name).numpy().tobytes())
        outputs, inputs = state["shape"]

        def load() -> Rows:
            scales = self._read(peaks)
            if nested[0] and nested[1]:  # the scales are quantized in their turn
                outer = self._read(nested[0]).repeat_interleave(state["nested_blocksize"])
                inner = self._read(nested[1])[scales.int()]
                scales = inner * outer[: len(inner)] + state["nested_offset"]
            # Its blocks run on from row to row, and each byte has its first weight on top.
            size = BLOCK if inputs % BLOCK == 0 else 1
            own = scales.repeat_interleave(state["blocksize"] // size)[: outputs * inputs // size]
            packed = self._read(name).view(torch.uint8).flatten()
            codes = unpacked(packed << 4 | packed >> 4, 4)[: outputs * inputs].view(outputs, inputs)
            own, groups = own.view(outputs, -1), torch.arange(inputs) // size
            return rows_of_levels(codes, self._read(levels).tolist(), own, 0 * own, groups)

        return _whole(name, (outputs, inputs), load)

    def _scheme(self, setting: str) -> Any:
        """A setting of compressed-tensors' weights. It is used only where the shapes agree."""
        groups = (self._settings.get("config_groups") or {}).values()
        return next(filter(None, ((x.get("weights") or {}).get(setting) for x in groups)), None)

    def _take(self, prefix: str, *endings: str) -> list[str]:
        for name in (names := [prefix + each for each in endings]):
            if self._optional(name) is None:
                raise ValueError(f"The checkpoint lacks {name}.")
        return names

    def _optional(self, name: str) -> str | None:
        self._unused.pop(name, None)
        return name if name in self._files else None

    def _read(self, name: str) -> Tensor:
        if self._bytes_read > _BYTES_MAPPED:
            self._handle.cache_clear()
            self._open.close()
            self._bytes_read = 0
        tensor: Tensor = self._handle(self._files[name]).get_tensor(name)
        self._bytes_read += tensor.nbytes
        return tensor


def _whole(name: str, shape: tuple[int, int], load: Callable[[], Rows]) -> Stored:
    return Stored.whole(name, shape, _naming(name)(load))


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except (ArithmeticError, LookupError, RuntimeError, ValueError) as error:
        raise ValueError(f"The tensor {name} cannot be read: {error}") from error


def _checked_bits(bits: int) -> int:
    if bits not in BITS:
        raise ValueError(f"It has {bits} bits for a weight, and only 2, 4 and 8 can be read.")
    return bits


def _as_scales(stored: Tensor) -> Tensor:
    return powers_of_two(stored) if stored.dtype == torch.uint8 else stored.float()


def _fp4_rows(packed: Tensor, scales: Tensor) -> Rows:
    codes = unpacked(packed, 4)
    groups = even_groups(codes.shape[1], scales.shape[1])
    return rows_of_levels(codes, FP4_LEVELS, scales / 2, 0 * scales, groups)
