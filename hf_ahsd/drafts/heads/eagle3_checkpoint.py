"""Reads the two formats in which EAGLE-3 heads are published. No code of theirs is run."""

import os
import pickle
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from transformers import LlamaConfig, PreTrainedConfig

from hf_ahsd.support.aliases import Json, Keywords

_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")
_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
_SWITCHES = ("norm_before_residual", "norm_output")
# Of the layer's own config. Which norms and biases there are shows in the weights.
_LAYER_SETTINGS = (
    "head_dim hidden_act hidden_size layer_types max_position_embeddings num_attention_heads "
    "num_hidden_layers num_key_value_heads partial_rotary_factor rms_norm_eps rope_parameters "
    "rope_scaling rope_theta sliding_window vocab_size"
).split()
_UNUSED = ("t2d", "verifier")


def is_eagle3_checkpoint(name: str | os.PathLike[str], **options: Any) -> bool:
    return _is_head(PreTrainedConfig.get_config_dict(name, **options)[0])


def read_checkpoint(
    name: str | os.PathLike[str], **options: Any
) -> tuple[PreTrainedConfig, dict[str, Tensor]]:
    """The config, and the weights under the names of the `speculators` format."""
    given = PreTrainedConfig.get_config_dict(name, **options)[0]
    if not _is_head(given):
        raise ValueError(
            f"{name} is no EAGLE-3 head: its config has neither `draft_vocab_size` nor "
            '`speculators_model_type: "eagle3"`.'
        )
    layer = given.get("transformer_layer_config", given)
    settings = {k: layer[k] for k in _LAYER_SETTINGS if layer.get(k) is not None}
    for key in settings.keys() & {"rope_parameters", "rope_scaling"}:
        settings[key] = _on_one_axis(settings[key])
    config = LlamaConfig(**settings)
    config.name_or_path = os.fspath(name)
    for switch in _SWITCHES:
        setattr(config, switch, bool(given.get(switch)))
    config.feature_layers = _feature_layers(given)
    weights = _read_weights(name, options).items()
    return config, {
        k.replace("midlayer.", "layers.0."): v for k, v in weights if not k.startswith(_UNUSED)
    }


def _is_head(config: Json) -> bool:
    if "speculators_model_type" in config:
        return bool(config["speculators_model_type"] == "eagle3")
    return "draft_vocab_size" in config or "eagle3" in str(config.get("architectures")).lower()


def _feature_layers(config: Json) -> list[int] | None:
    """The layers whose inputs it reads. A list that means their outputs begins with 1."""
    layers = config.get(_LAYER_IDS) or (config.get("eagle_config") or {}).get(_LAYER_IDS)
    if layers and layers[0] == 1 and "speculators_model_type" not in config:
        return [layer + 1 for layer in layers]
    return layers


def _on_one_axis(rope: Json) -> Json:
    """A head numbers images as it numbers text, for which all of M-RoPE's axes agree."""
    kind = rope.get("rope_type") or rope.get("type") or "default"
    kept = {k: v for k, v in rope.items() if k != "type" and not k.startswith("mrope")}
    return kept | {"rope_type": "default" if kind == "mrope" else kind}


def _read_weights(name: str | os.PathLike[str], options: Keywords) -> dict[str, Tensor]:
    for pattern in _WEIGHT_FILES:
        folder = Path(name)
        if not folder.is_dir():
            folder = Path(snapshot_download(os.fspath(name), allow_patterns=pattern, **options))
        if files := sorted(folder.glob(pattern)):
            return {key: value for file in files for key, value in _read_file(file).items()}
    raise ValueError(f"{name} has no {' and no '.join(_WEIGHT_FILES)}.")


def _read_file(file: Path) -> dict[str, Tensor]:
    try:
        if file.suffix == ".safetensors":
            return load_file(file)
        return dict(torch.load(file, map_location="cpu", weights_only=True))
    except (SafetensorError, OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise ValueError(
            f"{file} is damaged or cut off, or holds more than tensors: {error}"
        ) from error
