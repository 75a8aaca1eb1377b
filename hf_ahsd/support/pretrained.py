"""Loads through transformers, from a Hub id or a folder, with errors that name the cause."""

import contextlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import transformers
from safetensors import SafetensorError
from transformers import (
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.integrations.mistral import convert_tekken_tokenizer
from transformers.utils import (
    GENERATION_CONFIG_NAME,
    SAFE_WEIGHTS_INDEX_NAME,
    SAFE_WEIGHTS_NAME,
    cached_file,
)

from hf_ahsd.support.aliases import Keywords
from hf_ahsd.support.checkpoint_files import check_no_scales

_HUB_OPTIONS = {"cache_dir", "force_download", "local_files_only", "revision", "token"}
_JSON_FILES = (
    *("config.json", "model.safetensors.index.json", "tokenizer_config.json", "tokenizer.json"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.json", "tekken.json"),
)


def check_hub_options(function: str, names: Iterable[str]) -> None:
    if unknown := set(names) - _HUB_OPTIONS:
        raise TypeError(f"{function} does not take {sorted(unknown)}.")


def load_model(
    name: str, config: PreTrainedConfig, kind: Any = None, **options: Any
) -> PreTrainedModel:
    """Loads a model as `kind`, or by its `config`."""
    # transformers would go on without a damaged one, and so without the model's end tokens.
    _check_json_files(name, options, [GENERATION_CONFIG_NAME])
    try:
        model, report = load_pretrained(
            kind or auto_class(config), name, output_loading_info=True, **options
        )
    except SafetensorError as error:
        raise ValueError(f"The weights of {name} are damaged or cut off: {error}") from error
    if not getattr(config, "quantization_config", None):
        check_no_scales(report["unexpected_keys"])
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{name} lacks the tensor {missing[0]}, which would be random numbers.")
    return model


def load_tokenizer(name: str, **options: Any) -> PreTrainedTokenizerBase:
    """Loads a tokenizer with the model's chat template, in whichever file that is."""
    # Mistral's own back end has no template, and none of the methods that a server needs.
    tokenizer = load_pretrained(transformers.AutoTokenizer, name, mistral_format=False, **options)
    if tokenizer.chat_template:
        return tokenizer
    if tekken := _find_own_file(name, "tekken.json", options):
        native = convert_tekken_tokenizer(str(tekken))
        if not _find_own_file(name, "tokenizer_config.json", options):
            return native  # which alone knows the special tokens
        tokenizer.chat_template = native.chat_template
    if processors := _find_own_file(name, "chat_template.json", options):
        tokenizer.chat_template = _read_json(processors).get("chat_template")
    return tokenizer


def load_pretrained(kind: Any, name: str, **options: Any) -> Any:
    """A config, a tokenizer or a model."""
    try:
        return kind.from_pretrained(name, **options)
    except Exception:
        _check_json_files(name, options, _JSON_FILES)  # a parser's own error names no file
        raise


def load_generation_config(name: str, **options: Any) -> GenerationConfig | None:
    path = _find_own_file(name, GENERATION_CONFIG_NAME, options)
    return path and GenerationConfig.from_dict(_read_json(path))


def safetensors_files(name: str, **options: Any) -> list[Path]:
    """A model's weights, downloaded if need be."""
    index = _find_own_file(name, SAFE_WEIGHTS_INDEX_NAME, options)
    files = set(_read_json(index)["weight_map"].values()) if index else {SAFE_WEIGHTS_NAME}
    return [Path(cached_file(name, file, **options)) for file in sorted(files)]


def find_file(source: str, name: str, revision: str | None = None, **options: Any) -> Path | None:
    """A file in a folder or a Hub repository. What is wrong with `source` shows when it loads."""
    with contextlib.suppress(OSError, ValueError):
        if path := cached_file(source, name, revision=revision, **options):
            return Path(path)
    return None


def _find_own_file(name: str, file: str, options: Keywords) -> Path | None:
    return find_file(name, file, **{key: options[key] for key in _HUB_OPTIONS & options.keys()})


def _check_json_files(name: str, options: Keywords, files: Iterable[str]) -> None:
    for file in files:
        if path := _find_own_file(name, file, options):
            _read_json(path)


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged or empty: {error}") from error


def auto_class(config: PreTrainedConfig) -> Any:
    if is_speech_model(config):
        return transformers.AutoModelForSpeechSeq2Seq
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def auto_class_of(model: PreTrainedModel) -> Any:
    """The class that loads it again. Qwen3.5's usual one would leave its vision tower out."""
    kind = type(model.config)
    if transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(kind, None) is not type(model):
        if transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(kind, None) is type(model):
            return transformers.AutoModelForImageTextToText
    return auto_class(model.config)


def is_speech_model(config: PreTrainedConfig) -> bool:
    """Whether it takes audio in place of a prompt."""
    reads_text = type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    return not reads_text and type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING
