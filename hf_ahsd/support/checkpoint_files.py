"""Finds the files that a model was loaded from, for the tensors that transformers left in them."""

import contextlib
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from huggingface_hub import constants
from safetensors import SafetensorError, safe_open
from torch import Tensor

from hf_ahsd.support.memory import mapped_bytes

if TYPE_CHECKING:
    from transformers import PreTrainedModel

#: What the names of a head for multi-token prediction begin with.
MTP_PREFIX = "mtp."
_LAST_NORM = "model.norm.weight"
_SCALES = re.compile(
    r"[._](weight_\w*scale\w*|proj_scale|scale_inv|scales|scale_weight|absmax|qweight|SCB)$"
)


def checkpoint_files(model: "PreTrainedModel") -> list[Path]:
    """The model's safetensors files, or none if they are not found. Nothing is downloaded.

    A model does not remember its `revision` or its `cache_dir`, so its weights have to tell.
    """
    if read := getattr(getattr(model, "hf_quantizer", None), "source_files", None):
        return [file for file in map(Path, read) if file.suffix == ".safetensors" and file.exists()]
    if not model.name_or_path:
        return []
    if (folder := Path(model.name_or_path)).is_dir():
        return _weight_files(folder)
    mapped = set(map(Path, mapped_bytes(model)))
    caches = {Path(constants.HF_HUB_CACHE), *(each for file in mapped for each in file.parents)}
    repository = "--".join(["models", *model.name_or_path.split("/")])
    snapshots = [each for cache in caches for each in (cache / repository).glob("snapshots/*")]

    def likelihood(files: list[Path]) -> tuple[bool, bool, float]:
        is_mapped = not mapped.isdisjoint(file.resolve() for file in files)
        return is_mapped, _holds_last_norm(files, model), files[0].stat().st_mtime

    return max(filter(None, map(_weight_files, snapshots)), key=likelihood, default=[])


def check_no_scales(unused_tensors: Iterable[str]) -> None:
    """Weights that were stored with scales are wrong without them."""
    if scales := sorted(filter(_SCALES.search, unused_tensors)):
        raise ValueError(
            f"Nothing uses the tensor {scales[0]}, so the model is quantized in a way that "
            "transformers does not know. Give the original model."
        )


def read_mtp_head(files: Iterable[Path]) -> dict[str, Tensor]:
    """Its tensors, or none if another library has quantized it."""
    tensors = read_tensors(files, lambda name: name.startswith(MTP_PREFIX))
    return {} if any(map(_SCALES.search, tensors)) else tensors


def read_tensors(files: Iterable[Path], is_wanted: Callable[[str], bool]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for file in files:
        with open_weights(file) as stored:
            tensors |= {name: stored.get_tensor(name) for name in filter(is_wanted, stored.keys())}
    return tensors


@contextlib.contextmanager
def open_weights(file: str | Path) -> Any:
    try:
        with safe_open(file, framework="pt") as stored:
            yield stored
    except SafetensorError as error:
        raise ValueError(f"{file} is damaged or cut off: {error}") from error


def _weight_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("model*.safetensors"))


def _holds_last_norm(files: list[Path], model: "PreTrainedModel") -> bool:
    """Any further training has changed it."""
    own = [each for name, each in model.named_parameters() if name.endswith(_LAST_NORM)]
    stored = read_tensors(files, lambda name: name.endswith(_LAST_NORM)).values()
    return any(not a.is_meta and b.to(a).equal(a) for a in own for b in stored)
