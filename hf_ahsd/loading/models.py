"""Loads a model by its name, with the class, the precision and the device that suit it."""

import importlib
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from hf_ahsd.loading.setup import Setup, located
from hf_ahsd.quantize.packing import pack_weights
from hf_ahsd.quantize.quantizer import CONFIGS, saved_precision


def load_target(
    setup: Setup, dtype: str, device: torch.device, precision: str | None = None
) -> Any:
    options = {"revision": setup.revision, "trust_remote_code": setup.trust_remote_code}
    model = load_model(setup.model, dtype, device, precision, bool(setup.device), **options)
    if setup.adapter is not None:
        from hf_ahsd.loading.adapter import with_adapter  # PEFT is optional

        model = with_adapter(model, setup.adapter)
    return model


def load_model(
    name: str,
    dtype: str,
    device: torch.device,
    precision: str | None = None,
    insists_on_device: bool = False,
    **options: Any,
) -> Any:
    """A quantized folder stays on the CPU unless one insists, since elsewhere it becomes floats."""
    config = load_pretrained(transformers.AutoConfig, name, **options)
    is_gguf = located(name)[1] is not None
    if saved := saved_precision(config):
        if precision not in (None, saved):
            raise ValueError(f"{name} is in {saved} already. For {precision}, give the original.")
        device = device if insists_on_device else torch.device("cpu")
    elif is_gguf:
        options["quantization_config"] = transformers.GgufConfig(dequantize=True)
    elif precision:
        options["quantization_config"] = CONFIGS[precision]()
    try:
        model = load_pretrained(auto_class(config), name, dtype=dtype, device_map=device, **options)
    except SafetensorError as error:
        raise ValueError(f"The weights of {name} are damaged or cut off: {error}") from error
    if precision and is_gguf:  # transformers takes only one quantizer, and has its own for these
        pack_weights(model, precision)
    return model


def load_pretrained(kind: Any, name: str, **options: Any) -> Any:
    """A config, a tokenizer or a model, from a Hub id, a folder or a GGUF file."""
    source, gguf_file = located(name)
    if gguf_file:
        importlib.import_module("gguf")  # so that the command can name the extra that brings it
        options["gguf_file"] = gguf_file
    return kind.from_pretrained(source, **options)


def auto_class(config: Any) -> Any:
    if hears_speech(config):
        return transformers.AutoModelForSpeechSeq2Seq
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def hears_speech(config: Any) -> bool:
    """Whether it takes audio in place of a prompt."""
    reads_text = type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    return not reads_text and type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING
