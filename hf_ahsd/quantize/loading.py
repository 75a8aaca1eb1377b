"""Loads any checkpoint by its name, in the precision that it has or in one of ours."""

import functools
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.conversion_mapping import get_model_conversion_mapping

from hf_ahsd.quantize.configs import CONFIGS, saved_precision
from hf_ahsd.quantize.imported.building import empty_model, fill_quantized, fill_with_floats
from hf_ahsd.quantize.imported.conversions import converted
from hf_ahsd.quantize.imported.gguf.finding import gguf_files
from hf_ahsd.quantize.imported.packed import PackedCheckpoint, can_read
from hf_ahsd.quantize.imported.stored import Stored
from hf_ahsd.quantize.packing import pack_weights
from hf_ahsd.support.aliases import Json, Keywords
from hf_ahsd.support.pretrained import (
    auto_class,
    load_generation_config,
    load_model,
    load_pretrained,
    load_tokenizer,
    safetensors_files,
)

if TYPE_CHECKING:
    from hf_ahsd.quantize.imported.gguf.reading import GgufModel

_USUAL_GROWTH = 1.75  # five bits that become eight stay below it
_FREE_PLACES = ("auto", "balanced", "balanced_low_0", "sequential")


class Checkpoint:
    """A model's files, in a folder, on the Hub or in GGUF. Each part is read on first use."""

    def __init__(self, name: str, trust_remote_code: bool = False, **hub_options: Any) -> None:
        self.name, self._hub = name, hub_options
        self._code: Keywords = {"trust_remote_code": trust_remote_code}
        self.gguf_files = gguf_files(name, **hub_options)

    @functools.cached_property
    def config(self) -> PreTrainedConfig:
        if not self.gguf_files:
            return load_pretrained(transformers.AutoConfig, self.name, **self._hub, **self._code)
        from hf_ahsd.quantize.imported.gguf.config import read_config

        return read_config(self._gguf)

    @property
    def is_imported(self) -> bool:
        """Whether it is in another library's format, which hf_ahsd reads by itself."""
        return bool(self.gguf_files) or can_read(self._quantization)

    def tokenizer(self) -> PreTrainedTokenizerBase:
        if not self.gguf_files:
            return load_tokenizer(self.name, **self._hub, **self._code)
        from hf_ahsd.quantize.imported.gguf.tokenizer import read_tokenizer

        return read_tokenizer(self._gguf)

    def model(
        self,
        precision: str | None = None,
        dtype: torch.dtype | str = "auto",
        device_map: Any = None,
        kind: Any = None,
    ) -> PreTrainedModel:
        """As the auto class `kind`, or as its config says. A `dtype` turns imports into floats."""
        kind, options = kind or auto_class(self.config), {**self._hub, **self._code}
        self._check_precision(precision, device_map)
        # An accelerator gets a format that transformers has kernels for as it is.
        is_ours = self.gguf_files or _devices(device_map) == {torch.device("cpu")}
        if self.is_imported and is_ours:
            with torch.device("cpu"):
                return self._imported(kind, precision, dtype, device_map)
        if precision and not saved_precision(self.config):
            options["quantization_config"] = CONFIGS[precision]()
        return load_model(
            self.name, self.config, kind, dtype=dtype, device_map=device_map, **options
        )

    @functools.cached_property
    def _gguf(self) -> "GgufModel":
        from hf_ahsd.quantize.imported.gguf.reading import GgufModel  # which needs that package

        return GgufModel(self.gguf_files)

    @property
    def _quantization(self) -> Json:
        configs = self.config, self.config.get_text_config(decoder=True)
        return next(filter(None, (getattr(x, "quantization_config", None) for x in configs)), {})

    def _check_precision(self, precision: str | None, device_map: Any) -> None:
        if precision is None:
            return
        if precision not in CONFIGS:
            raise ValueError(f"precision must be 'int8', 'int4' or None, not {precision!r}.")
        method = saved_precision(self.config) or self._quantization.get("quant_method")
        if method not in (None, precision) and not self.is_imported:
            raise ValueError(
                f"{self.name} is quantized already ({method}). For {precision}, give the original."
            )
        if (
            method != precision
            and not _is_free(device_map)
            and _devices(device_map) != {torch.device("cpu")}
        ):
            raise ValueError(f"Quantizing is for CPU models, and the device_map is {device_map!r}.")

    def _imported(self, kind: Any, precision: str | None, dtype: Any, device_map: Any) -> Any:
        device, *others = {torch.device("cpu")} if precision else _devices(device_map)
        if others:
            raise ValueError(f"A GGUF model is loaded onto one device, and not onto {device_map}.")
        floats = None if precision else self._float_dtype(dtype, device)
        own = torch.float32 if self.gguf_files else self.config.dtype or torch.bfloat16
        model = empty_model(kind, self.config, floats or own, **self._code)
        model.name_or_path = model.config.name_or_path = self.name
        files, tensors = (
            self._gguf_tensors(model) if self.gguf_files else self._packed_tensors(model)
        )
        if floats:
            fill_with_floats(model, tensors, device)
            return model
        fill_quantized(model, tensors, keeps_blocks=precision is None)
        if precision == "int4":
            pack_weights(model, precision)
        growth = model.get_memory_footprint() / sum(each.stat().st_size for each in files)
        if precision is None and growth > _USUAL_GROWTH:
            warnings.warn(
                f"{self.name} takes {growth:.1f} times the size of its files, since hf_ahsd keeps "
                "most of its types in 8 bits. A file of 4-bit weights would take less.",
                stacklevel=4,
            )
        return model

    def _float_dtype(self, dtype: Any, device: torch.device) -> torch.dtype | None:
        """None if the weights are to stay quantized."""
        if dtype != "auto":
            return getattr(torch, dtype) if isinstance(dtype, str) else dtype
        own = self._gguf.dtype if self.gguf_files else None
        return own or (None if device.type == "cpu" else torch.bfloat16)

    def _gguf_tensors(self, model: PreTrainedModel) -> tuple[list[Path], dict[str, Stored]]:
        from hf_ahsd.quantize.imported.gguf.tensors import named_tensors
        from hf_ahsd.quantize.imported.gguf.tokenizer import end_tokens

        model.generation_config.eos_token_id = end_tokens(self._gguf) or None
        return self.gguf_files, named_tensors(self._gguf, model)

    def _packed_tensors(self, model: PreTrainedModel) -> tuple[list[Path], dict[str, Stored]]:
        model.generation_config = (
            load_generation_config(self.name, **self._hub) or model.generation_config
        )
        files = safetensors_files(self.name, **self._hub)
        stored = PackedCheckpoint(files, self._quantization).tensors()
        return files, converted(stored, model, get_model_conversion_mapping(model))


def _is_free(device_map: Any) -> bool:
    return isinstance(device_map, str) and device_map in _FREE_PLACES


def _devices(device_map: Any) -> set[Any]:
    if _is_free(device_map):
        return {torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")}
    places = device_map.values() if isinstance(device_map, dict) else [device_map]
    named = ("cpu" if str(each) in ("None", "cpu:0") else each for each in places)
    return {each if each == "disk" else torch.device(each) for each in named}
