"""Our formats as some of transformers' quantization methods.

Importing this registers them. That may happen while transformers itself is half imported, so the
rest of the package is imported only once a model is loaded.
"""

import importlib
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer

from hf_ahsd.quantize.configs import (
    METHOD_PREFIX,
    SAVED_CONFIGS,
    ImportedConfig,
    Int4Config,
    Int8Config,
)

if TYPE_CHECKING:
    from transformers import PreTrainedModel

#: With these, transformers is free to choose the CPU.
_CPU_PLACES = ("None", "auto", "balanced", "balanced_low_0", "sequential", "cpu", "cpu:0")


# Pickles of earlier releases look for the two configs in this module.
register_quantization_config(METHOD_PREFIX + "int8")(Int8Config)
register_quantization_config(METHOD_PREFIX + "int4")(Int4Config)
register_quantization_config(METHOD_PREFIX + "imported")(ImportedConfig)


@register_quantizer(METHOD_PREFIX + "imported")
@register_quantizer(METHOD_PREFIX + "int4")
@register_quantizer(METHOD_PREFIX + "int8")
class Quantizer(HfQuantizer):
    """Weights become int8 as they arrive. Int4 is a second step, from the whole int8 model."""

    is_trainable = False
    #: Those that the model was loaded from.
    source_files: Sequence[str] = ()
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

    def _process_model_before_weight_loading(
        self, model: "PreTrainedModel", **options: Any
    ) -> None:
        self.source_files = files = options.get("checkpoint_files") or []
        config, self._arrival = self.quantization_config, _checkpoint().QuantizeOnArrival(files)
        if self.pre_quantized:
            self._names = _checkpoint().prepare_for_saved(model, files, config)
            return
        _checkpoint().check_original(model, files)
        if isinstance(config, Int4Config):
            _int4_conversion().check_convertible(model, config)
        self._names = _checkpoint().untied_weights(model)

    def param_needs_quantization(
        self, model: "PreTrainedModel", param_name: str, **_: object
    ) -> bool:
        return param_name in self._names

    def get_quantize_ops(self) -> Any:
        return self._arrival

    def _process_model_after_weight_loading(self, model: "PreTrainedModel", **_: object) -> None:
        dtype, config = model.config.dtype, self.quantization_config
        if self._arrival.error is not None:
            raise self._arrival.error
        _checkpoint().finish_loading(model, self.source_files, self.pre_quantized)
        attach_quantizer(
            model, config.precision if self.pre_quantized else "int8", self.source_files
        )
        if isinstance(config, Int4Config) and not self.pre_quantized:
            _int4_conversion().convert_to_int4(model, config)
            attach_quantizer(model, "int4", self.source_files)
        if self._accelerator is not None:
            self.dequantize(model, dtype).to(self._accelerator).tie_weights(recompute_mapping=False)

    def _dequantize(
        self, model: "PreTrainedModel", dtype: torch.dtype | None = None
    ) -> "PreTrainedModel":
        importlib.import_module("hf_ahsd.quantize.dequantizing").dequantize(
            model, dtype or model.dtype
        )
        for part in _parts(model):
            self.remove_quantization_config(part)
        return model

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: "PreTrainedModel") -> Any:
        config = model.config.quantization_config = type(self.quantization_config)()
        config.tensors = _checkpoint().count_quantized_tensors(model)
        config.shapes = _checkpoint().quantized_shapes(model)
        return _checkpoint().prepare_to_save(model), {}


def attach_quantizer(
    model: "PreTrainedModel", precision: str, source_files: Sequence[object]
) -> None:
    for part in _parts(model):
        part.hf_quantizer = Quantizer(config := SAVED_CONFIGS[precision]())
        part.hf_quantizer.source_files = list(map(str, source_files))
        part.quantization_method = config.quant_method
        vars(part).pop("is_quantized", None)  # which would forbid `.float()`
        if hasattr(part.config, "quantization_config"):
            part.config.quantization_config = config


def _int4_conversion() -> ModuleType:
    return importlib.import_module("hf_ahsd.quantize.int4.conversion")


def _parts(model: "PreTrainedModel") -> "list[PreTrainedModel]":
    """The models of transformers in it, without their wrappers."""
    return [part for part in model.modules() if hasattr(type(part), "can_generate")]


def _checkpoint() -> ModuleType:
    return importlib.import_module("hf_ahsd.quantize.checkpoint")
