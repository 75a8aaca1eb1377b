"""Loads by name: from a Hub id, a folder or a GGUF file."""

import importlib
from pathlib import Path
from typing import Any

import transformers
from safetensors import SafetensorError


def load_model(name: str, config: Any, **options: Any) -> Any:
    """With the class that suits its `config`. A GGUF file's weights become floats."""
    if located(name)[1] is not None:
        options["quantization_config"] = transformers.GgufConfig(dequantize=True)
    try:
        return load_pretrained(auto_class(config), name, **options)
    except SafetensorError as error:
        raise ValueError(f"The weights of {name} are damaged or cut off: {error}") from error


def load_pretrained(kind: Any, name: str, **options: Any) -> Any:
    """A config, a tokenizer or a model."""
    source, gguf_file = located(name)
    if gguf_file:
        importlib.import_module("gguf")  # so that the command can name the extra that brings it
        options["gguf_file"] = gguf_file
    return kind.from_pretrained(source, **options)


def located(name: str) -> tuple[str, str | None]:
    """A model's folder or Hub id, and the GGUF file in it if `name` ends in one."""
    path = Path(name)
    if path.suffix.lower() != ".gguf" or path.is_dir():
        return name, None
    if not path.is_file() and (path.is_absolute() or len(path.parts) < 3 or path.parent.exists()):
        raise ValueError(
            f"There is no file {name}. For one on the Hub, write OWNER/NAME/FILE.gguf."
        )
    if path.is_file():
        return str(path.absolute().parent), path.name
    return "/".join(path.parts[:2]), "/".join(path.parts[2:])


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
