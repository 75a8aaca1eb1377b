"""Tells a head's kind from its config, and reads what all kinds share. No code of theirs is run."""

import os
import pickle
import re
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import LlamaConfig, PreTrainedConfig
from transformers.activations import ACT2FN

from hf_ahsd.support.aliases import Json, Keywords

EAGLE3, BLOCK = "EAGLE-3", "DFlash or DSpark"

_SPECULATORS_KINDS = {"eagle3": EAGLE3, "dflash": BLOCK, "dflash2": BLOCK, "dspark": BLOCK}
_OTHER_HEADS = re.compile(r"eagle|medusa|hydra|speculator|draft|mtp|nextn|xpress|domino", re.I)
_GEMMA4_HEADS = {"Gemma4Eagle3Model", "Gemma4DSparkModel"}
_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")
# Of the layers' own config. Which norms and biases there are shows in the weights.
_LAYER_SETTINGS = (
    "head_dim hidden_act hidden_size layer_types max_position_embeddings num_attention_heads "
    "num_hidden_layers num_key_value_heads partial_rotary_factor rms_norm_eps rope_parameters "
    "rope_scaling rope_theta sliding_window vocab_size"
).split()
_UNUSED = ("t2d", "verifier")


def head_kind(config: Json) -> str | None:
    """`EAGLE3`, `BLOCK`, the name of a kind that we cannot run, or None for a language model."""
    if kind := config.get("speculators_model_type"):
        return _SPECULATORS_KINDS.get(kind, str(kind))
    names = " ".join(config.get("architectures") or [config.get("model_type") or ""])
    if "eagle3" in names.lower():
        return EAGLE3
    if "dflash_config" in config or re.search("dflash|dspark", names, re.I):
        return BLOCK
    if "draft_vocab_size" in config:
        return EAGLE3
    if "medusa_num_heads" in config:
        return "Medusa"
    return names if _OTHER_HEADS.search(names) or "target_layer_ids" in config else None


def layer_config(given: Json) -> PreTrainedConfig:
    """The settings of a head's layers, which are Llama's, Qwen3's or Gemma 4's."""
    layer = given.get("transformer_layer_config", given)
    is_gemma4 = not _GEMMA4_HEADS.isdisjoint(given.get("architectures") or ())
    settings = {k: layer[k] for k in _LAYER_SETTINGS if layer.get(k) is not None}
    for key in settings.keys() & {"rope_parameters", "rope_scaling"}:
        # A head has one RoPE for all its layers, even if its target has one for each type.
        by_type = settings[key].get("full_attention" if is_gemma4 else "sliding_attention")
        settings[key] = _on_one_axis(by_type or settings[key])
    if is_gemma4:
        settings |= {"head_dim": layer["global_head_dim"], "hidden_act": layer["hidden_activation"]}
        if layer["attention_k_eq_v"]:
            settings["num_key_value_heads"] = layer["num_global_key_value_heads"]
    config = LlamaConfig(**settings)
    if config.hidden_act not in ACT2FN:
        raise ValueError(f"This head's config names an unknown activation, {config.hidden_act!r}.")
    config.has_gemma4_layers = is_gemma4
    config.logit_scale = 1.0
    config.logit_cap = layer.get("final_logit_softcapping") if is_gemma4 else None
    return config


def _on_one_axis(rope: Json) -> Json:
    """A head numbers images as it numbers text, for which all of M-RoPE's axes agree."""
    kind = rope.get("rope_type") or rope.get("type") or "default"
    kept = {k: v for k, v in rope.items() if k != "type" and not k.startswith("mrope")}
    return kept | {"rope_type": "default" if kind == "mrope" else kind}


class Parts:
    """Makes modules around a checkpoint's tensors, and takes those out of it."""

    def __init__(self, kind: str, weights: dict[str, Tensor], epsilon: float) -> None:
        self._kind, self._epsilon = kind, epsilon
        self._weights = {k: v for k, v in weights.items() if not k.startswith(_UNUSED)}

    def has(self, name: str) -> bool:
        return name in self._weights or f"{name}.weight" in self._weights

    def take(self, key: str) -> Tensor:
        if key not in self._weights:
            raise ValueError(f"This {self._kind} head lacks the weight {key!r}.")
        return self._weights.pop(key)

    def linear(self, name: str) -> nn.Linear:
        weight = self.take(f"{name}.weight")
        layer = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
        layer.weight = nn.Parameter(weight)
        if self.has(f"{name}.bias"):
            layer.bias = nn.Parameter(self.take(f"{name}.bias"))
        return layer

    def optional_linear(self, name: str) -> nn.Linear | None:
        return self.linear(name) if self.has(name) else None

    def norm(self, name: str) -> nn.RMSNorm:
        gain = self.take(f"{name}.weight")
        norm = nn.RMSNorm(len(gain), self._epsilon, device="meta")
        norm.weight = nn.Parameter(gain)
        return norm

    def optional_norm(self, name: str) -> nn.Module:
        return self.norm(name) if self.has(name) else nn.Identity()

    def table(self, name: str) -> nn.Embedding:
        key = name if name in self._weights else f"{name}.weight"
        return nn.Embedding.from_pretrained(self.take(key))

    def check_all_taken(self) -> None:
        """Without one of its weights, a head would run and guess badly."""
        if left := sorted(self._weights):
            raise ValueError(
                f"This head has weights that {self._kind} has no place for: {left[:8]}."
            )


def read_weights(name: str | os.PathLike[str], options: Keywords) -> dict[str, Tensor]:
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
