"""Int8 as one of transformers' quantization methods.

Importing this registers the method. That may happen while transformers itself is half imported, so
the rest of the package is imported only once a model is loaded.
"""

import importlib
from typing import Any

from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

METHOD = "hf_ahsd_int8"
FORMAT_VERSION = 1


@register_quantization_config(METHOD)
class Int8Config(QuantizationConfigMixin):
    """Pass it to `from_pretrained` as `quantization_config=`, to load a model in int8 on a CPU."""

    def __init__(self) -> None:
        self.quant_method = METHOD
        self.format_version = FORMAT_VERSION
        #: How many int8 tensors a saved model has, so that a missing one is noticed.
        self.tensors = 0

    @classmethod
    def from_dict(cls, content: dict[str, Any], **_: Any) -> "Int8Config":
        if (version := content.get("format_version")) != FORMAT_VERSION:
            raise ValueError(
                f"This int8 model has format version {version}, and this hf_ahsd reads version "
                f"{FORMAT_VERSION}. Upgrade hf_ahsd."
            )
        config = cls()
        config.tensors = content.get("tensors", 0)
        return config


@register_quantizer(METHOD)
class Int8Quantizer(HfQuantizer):
    is_trainable = False
    _names: frozenset[str] = frozenset()

    def update_device_map(self, device_map: Any) -> None:
        places = device_map.values() if isinstance(device_map, dict) else [device_map]
        if others := {str(place) for place in places} - {"None", "auto", "cpu"}:
            raise ValueError(f"Int8 is for CPU models, and the device_map asks for {others}.")

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        self._files = options.get("checkpoint_files") or []
        if self.pre_quantized:
            count = self.quantization_config.tensors
            self._names = _checkpoint().prepare_for_saved(model, self._files, count)
        else:
            self._names = _checkpoint().untied_weights(model)

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self._names

    def get_quantize_ops(self) -> Any:
        return _checkpoint().QuantizeOnArrival(self._files)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        _checkpoint().finish_loading(model, self.pre_quantized)
        mark_as_quantized(model)

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[None, dict[str, str]]:
        count = _checkpoint().prepare_to_save(model)
        model.config.quantization_config = self.quantization_config = Int8Config()
        self.quantization_config.tensors = count
        return None, {}


def mark_as_quantized(model: Any) -> None:
    """Let a model that was packed in memory be saved as one that was loaded in int8."""
    for part in model.modules():
        if hasattr(type(part), "can_generate"):  # of transformers, and not a wrapper
            part.hf_quantizer = Int8Quantizer(Int8Config())
            part.quantization_method = METHOD
            vars(part).pop("is_quantized", None)  # which would forbid `.float()`


def _checkpoint() -> Any:
    return importlib.import_module("hf_ahsd.quantize.checkpoint")
