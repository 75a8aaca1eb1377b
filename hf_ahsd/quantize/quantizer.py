"""Int8 and int4 as two of transformers' quantization methods.

Importing this registers them. That may happen while transformers itself is half imported, so the
rest of the package is imported only once a model is loaded.
"""

import importlib
import operator
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

FORMAT_VERSION = 1
_METHOD_PREFIX = "hf_ahsd_"
_REQUIRES = "the Python package hf_ahsd, which must be imported before this model is loaded"
#: With these, transformers is free to choose the CPU.
_CPU_PLACES = ("None", "auto", "balanced", "balanced_low_0", "sequential", "cpu", "cpu:0")


class _Config(QuantizationConfigMixin):
    precision: ClassVar[str]

    def __init__(self) -> None:
        self.quant_method = _METHOD_PREFIX + self.precision
        self.format_version = FORMAT_VERSION
        #: How many quantized tensors a saved model has, so that a missing one is noticed.
        self.tensors = 0

    @classmethod
    def from_dict(cls, content: dict[str, Any], **_: Any) -> "_Config":
        if (version := content.get("format_version")) != FORMAT_VERSION:
            raise ValueError(
                f"This {cls.precision} model has format version {version}, and this hf_ahsd reads "
                f"version {FORMAT_VERSION}. Upgrade hf_ahsd."
            )
        config = cls()
        config.tensors = content.get("tensors", 0)
        return config

    def to_dict(self) -> dict[str, Any]:
        """Without the calibration text, which may be private."""
        kept = ("quant_method", "format_version", "tensors")
        return {name: getattr(self, name) for name in kept} | {"requires": _REQUIRES}


@register_quantization_config(_METHOD_PREFIX + "int8")
class Int8Config(_Config):
    """Pass it to `from_pretrained` as `quantization_config=`, to load a model in int8 on a CPU."""

    precision = "int8"


@register_quantization_config(_METHOD_PREFIX + "int4")
class Int4Config(_Config):
    """Pass it to `from_pretrained` as `quantization_config=`, to load a model in int4 on a CPU.

    The weights are fitted to sample text, which takes minutes the first time. The model writes
    that text itself, with this `seed`. `calibration` gives it texts to start from, as token ids.
    """

    precision = "int4"

    def __init__(self, calibration: Sequence[Sequence[int]] = (), seed: int = 0) -> None:
        super().__init__()
        if type(seed) is not int:
            raise ValueError(f"seed must be a whole number, not {seed!r}.")
        try:
            self.calibration = [list(map(operator.index, text)) for text in calibration]
        except TypeError as error:
            raise ValueError(
                "calibration takes a list of token ids for each text, such as "
                "tokenizer(texts)['input_ids']."
            ) from error
        self.seed = seed


CONFIGS: dict[str, type[_Config]] = {"int8": Int8Config, "int4": Int4Config}


def saved_precision(config: Any) -> str | None:
    """Of the folder that a model's config comes from, if hf_ahsd quantized it."""
    method = (getattr(config, "quantization_config", None) or {}).get("quant_method", "")
    return method.removeprefix(_METHOD_PREFIX) if method.startswith(_METHOD_PREFIX) else None


@register_quantizer(_METHOD_PREFIX + "int4")
@register_quantizer(_METHOD_PREFIX + "int8")
class Quantizer(HfQuantizer):
    """Weights become int8 as they arrive. Int4 is a second step, from the whole int8 model."""

    is_trainable = False
    _names: frozenset[str] = frozenset()
    #: Where a saved model is wanted, if that is not the CPU. It gets floats there.
    _accelerator: torch.device | None = None

    def update_device_map(self, device_map: Any) -> None:
        places = set(device_map.values()) if isinstance(device_map, dict) else {device_map}
        if not (others := {place for place in places if str(place) not in _CPU_PLACES}):
            return
        if not self.pre_quantized:
            raise ValueError(f"Quantizing is for CPU models, and the device_map asks for {others}.")
        if len(places) > 1 or others == {"disk"}:
            raise ValueError(f"A quantized model runs on one device, and not on {places}.")
        self._accelerator = torch.device(others.pop())

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        self._files, config = options.get("checkpoint_files") or [], self.quantization_config
        if self.pre_quantized:
            self._names = _checkpoint().prepare_for_saved(model, self._files, config)
            return
        if isinstance(config, Int4Config):
            int4_conversion().check_convertible(model, config)
        self._names = _checkpoint().untied_weights(model)

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self._names

    def get_quantize_ops(self) -> Any:
        return _checkpoint().QuantizeOnArrival(self._files)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        dtype, config = model.config.dtype, self.quantization_config
        _checkpoint().finish_loading(model, self.pre_quantized)
        mark_as_quantized(model, config.precision if self.pre_quantized else "int8")
        if isinstance(config, Int4Config) and not self.pre_quantized:
            int4_conversion().convert_to_int4(model, config)
        if self._accelerator is not None:
            self.dequantize(model, dtype).to(self._accelerator).tie_weights(recompute_mapping=False)

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        importlib.import_module("hf_ahsd.quantize.dequantizing").dequantize(
            model, dtype or model.dtype
        )
        for part in _parts(model):
            self.remove_quantization_config(part)
        return model

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[None, dict[str, str]]:
        config = model.config.quantization_config = type(self.quantization_config)()
        config.tensors = _checkpoint().prepare_to_save(model)
        return None, {}


def mark_as_quantized(model: Any, precision: str) -> None:
    """Let a model that was packed in memory be saved as one that was loaded quantized."""
    for part in _parts(model):
        part.hf_quantizer = Quantizer(config := CONFIGS[precision]())
        part.quantization_method = config.quant_method
        vars(part).pop("is_quantized", None)  # which would forbid `.float()`
        if hasattr(part.config, "quantization_config"):
            part.config.quantization_config = config


def int4_conversion() -> Any:
    """It writes text with the model, and so stands on the whole package."""
    return importlib.import_module("hf_ahsd.int4.conversion")


def _parts(model: Any) -> list[Any]:
    """The models of transformers in it, without their wrappers."""
    return [part for part in model.modules() if hasattr(type(part), "can_generate")]


def _checkpoint() -> Any:
    return importlib.import_module("hf_ahsd.quantize.checkpoint")
