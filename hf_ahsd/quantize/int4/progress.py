"""Keeps each finished step of a conversion on disk, so that none is ever done twice."""

import contextlib
import hashlib
import json
import logging
import shutil
from collections.abc import Callable, Iterator

import torch
from filelock import FileLock
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor
from transformers import PreTrainedModel

from hf_ahsd.quantize.configs import Int4Config
from hf_ahsd.quantize.layers import quantized_layers
from hf_ahsd.support.saving import cache_folder, naming

_METHOD = 1  # rises when the same model would be converted in another way
#: A model is the same one wherever it was loaded from, and however.
_INCIDENTAL = ("name_or_path", "dtype", "quantization_config", "transformers_version")

_logger = logging.getLogger("hf_ahsd")


class Progress:
    """The finished steps of converting one int8 model with one config."""

    def __init__(self, model: PreTrainedModel, config: Int4Config) -> None:
        fingerprint = _fingerprint(model, config)
        self._folder = cache_folder() / "int4" / fingerprint
        self._lock = FileLock(cache_folder() / "locks" / fingerprint)
        self._has_users_text = bool(config.calibration)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """A second conversion of the model waits, and then finds its steps done."""
        with naming(self._folder):
            try:
                self._lock.acquire(timeout=0)
            except TimeoutError:
                _logger.warning("This model is being converted to int4 elsewhere. Waiting for it.")
                self._lock.acquire()
        try:
            with naming(self._folder):
                self._folder.mkdir(0o700, parents=True, exist_ok=True)
            yield
            # No finished conversion needs its text, which before 0.4.0 could be the user's.
            for finished in self._folder.parent.glob("*/choice"):
                finished.with_name("text").unlink(missing_ok=True)
        finally:
            self._lock.release()

    def text(self, write: Callable[[], Tensor]) -> Tensor:
        """A user's text may be private, so it never reaches the disk."""
        return write() if self._has_users_text else self.step("text", write)

    def read(self, step: str) -> Tensor | None:
        """A step's result, or None if it has not been done or a crash has damaged its file."""
        try:
            return load((self._folder / step).read_bytes())[step]
        except (FileNotFoundError, SafetensorError):
            return None

    def step(self, name: str, work: Callable[[], Tensor]) -> Tensor:
        if (result := self.read(name)) is None:
            result, unfinished = work(), self._folder / ".unfinished"
            with naming(self._folder):
                unfinished.write_bytes(save({name: result}))
                unfinished.replace(self._folder / name)
        return result

    def delete(self) -> None:
        """Unless another conversion is using the files, which then deletes them at its own end."""
        with contextlib.suppress(TimeoutError), self._lock.acquire(timeout=0):
            shutil.rmtree(self._folder, ignore_errors=True)


def _fingerprint(model: PreTrainedModel, config: Int4Config) -> str:
    settings = {k: v for k, v in model.config.to_dict().items() if not k.endswith(_INCIDENTAL)}
    recipe = [_METHOD, config.seed, config.calibration, settings]
    digest = hashlib.sha256(json.dumps(recipe, sort_keys=True, default=str).encode())
    for tensor in (
        *model.parameters(),
        *(each.quantized.panels for each in quantized_layers(model)),
    ):
        digest.update(tensor.detach().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()[:32]
