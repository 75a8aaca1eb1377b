"""Keeps each finished step of a conversion on disk, so that none is ever done twice."""

import hashlib
import json
import secrets
import shutil
from collections.abc import Callable
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from hf_ahsd.quantize.layers import quantized_layers
from hf_ahsd.quantize.quantizer import Int4Config
from hf_ahsd.support.saving import cache_folder, naming

_METHOD = 1  # rises when the same model would be converted in another way
#: A model is the same one wherever it was loaded from, and however.
_INCIDENTAL = ("name_or_path", "dtype", "quantization_config", "transformers_version")


class Progress:
    """Of one int8 model with one config. Only its owner can read it, since it holds the text."""

    def __init__(self, model: Any, config: Int4Config) -> None:
        self._folder = cache_folder() / "int4" / _fingerprint(model, config)
        with naming(self._folder):
            self._folder.mkdir(0o700, parents=True, exist_ok=True)

    def read(self, step: str) -> Tensor | None:
        """None if the step has not been done, or a crash has damaged its file."""
        try:
            return load((self._folder / step).read_bytes())[step]
        except (FileNotFoundError, SafetensorError):
            return None

    def step(self, name: str, work: Callable[[], Tensor]) -> Tensor:
        if (result := self.read(name)) is None:
            result, draft = work(), self._folder / f".{secrets.token_hex(8)}"
            with naming(self._folder):
                draft.write_bytes(save({name: result}))
                draft.replace(self._folder / name)
        return result

    def delete(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


def _fingerprint(model: Any, config: Int4Config) -> str:
    settings = {k: v for k, v in model.config.to_dict().items() if not k.endswith(_INCIDENTAL)}
    recipe = [_METHOD, config.seed, config.calibration, settings]
    digest = hashlib.sha256(json.dumps(recipe, sort_keys=True, default=str).encode())
    for tensor in (
        *model.parameters(),
        *(each.quantized.panels for each in quantized_layers(model)),
    ):
        digest.update(tensor.detach().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()[:32]
