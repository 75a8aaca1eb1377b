"""Tells models and tokenizers apart by their content, since a name can come to mean another."""

import json
from collections.abc import Iterator
from typing import Any

import torch
import xxhash
from torch import Tensor
from transformers import PreTrainedModel

from hf_ahsd.config import AUTO_DRAFT, MTP_DRAFT, SELF_DRAFT
from hf_ahsd.io.loading.setup import Setup
from hf_ahsd.quantize.imported.gguf.finding import gguf_files
from hf_ahsd.support.pretrained import find_file

#: In the order in which transformers and PEFT prefer them.
_WEIGHTS = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
    *("adapter_model.safetensors", "adapter_model.bin"),
)
_CONFIGS = ("config.json", "generation_config.json", "adapter_config.json")
_TOKENIZER = (
    *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
    *("tokenizer.model", "spiece.model", "vocab.json", "vocab.txt", "merges.txt"),
)
_BYTES_AT_ONCE = 2**24


def checksums(setup: Setup) -> dict[str, str]:
    names_no_files = setup.draft in (AUTO_DRAFT, SELF_DRAFT, MTP_DRAFT)
    contents = {
        "model": _model_bytes(setup.model, setup.revision),
        "draft": _model_bytes(None if names_no_files else setup.draft),
        "adapter": _model_bytes(setup.adapter),
        "tokenizer": _tokenizer_bytes(setup),
    }
    found = {}
    for name, pieces in contents.items():
        digest = xxhash.xxh3_64()
        for piece in pieces:
            digest.update(piece)
        found[f"{name}_checksum"] = digest.hexdigest()
    return found


def _model_bytes(model: PreTrainedModel | None, revision: str | None = None) -> Iterator[Any]:
    if isinstance(model, str):
        parts = gguf_files(model, revision=revision)
        for part in parts:
            yield from _file_bytes(str(part.absolute().parent), part.name, None)
        for name in () if parts else (*_CONFIGS, *_weight_files(model, revision)):
            yield from _file_bytes(model, name, revision)
    elif model is not None:
        yield repr(vars(model).get("active_adapter")).encode()
        for value in model.state_dict().values():
            yield from _tensor_bytes(value)


def _tokenizer_bytes(setup: Setup) -> Iterator[bytes]:
    if setup.tokenizer is None or isinstance(setup.tokenizer, str):
        source, revision = setup.tokenizer_source
        for name in _TOKENIZER:
            yield from _file_bytes(source, name, revision)
    else:
        content = [setup.tokenizer.get_vocab(), setup.tokenizer.chat_template]
        yield json.dumps(content, sort_keys=True).encode()


def _tensor_bytes(tensor: Tensor) -> Iterator[Any]:
    if hasattr(tensor, "__tensor_flatten__"):  # a quantized one, which is made of several
        for name in tensor.__tensor_flatten__()[0]:
            yield from _tensor_bytes(getattr(tensor, name))
    elif isinstance(tensor, torch.Tensor) and not tensor.is_meta:
        plain = tensor.int_repr() if tensor.is_quantized else tensor.data
        yield plain.cpu().contiguous().view(-1).view(torch.uint8).numpy()


def _weight_files(source: str, revision: str | None) -> list[str]:
    for name in _WEIGHTS:
        if (path := find_file(source, name, revision)) is None:
            continue
        if not name.endswith(".index.json"):
            return [name]
        return sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
    return []


def _file_bytes(source: str, name: str, revision: str | None) -> Iterator[bytes]:
    if (path := find_file(source, name, revision)) is not None:
        with path.open("rb") as file:
            while piece := file.read(_BYTES_AT_ONCE):
                yield piece
