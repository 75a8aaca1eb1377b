"""Carries a stored run's settings over, so that its new rows are written as its old ones were."""

import dataclasses
import hashlib
import json
from typing import Any, TypeVar

import torch

from hf_ahsd.io.loading.setup import Setup
from hf_ahsd.io.runs.checksums import checksums
from hf_ahsd.io.runs.journal import StoredRun
from hf_ahsd.support.aliases import Json
from hf_ahsd.support.pretrained import find_file

AnySetup = TypeVar("AnySetup", bound=Setup)

_TOP_K_OF_VERSION_1 = 50


def resume(
    setup: AnySetup, stored: StoredRun | None, reads_generation_config: bool
) -> tuple[AnySetup, Json, Json]:
    """The setup to run with, its settings to store, and what to assume of the stored run."""
    assumed: Json = {}
    if stored is not None:
        if stored.version == 1:
            assumed = _implied_by_version_1(setup, stored.settings, reads_generation_config)
        old = stored.settings | assumed
        if setup.temperature and setup.top_k is None:
            setup = dataclasses.replace(setup, top_k=old.get("top_k"))
        if setup.tokenizer is None and old.get("tokenizer") == setup.model:
            setup = dataclasses.replace(setup, tokenizer=setup.model)
    contents = checksums(setup)
    if stored is not None and stored.version == 1:
        assumed |= contents
        if stored.settings.get("weights") != _weights_of_version_1(setup):
            assumed["model_checksum"] = None
    return setup, setup.described() | contents, assumed


def _implied_by_version_1(setup: Setup, settings: Json, reads_generation_config: bool) -> Json:
    """The settings that version 1 left unsaid: transformers' top-k, and the base's tokenizer."""
    implied: Json = {}
    if settings.get("temperature") and settings.get("top_k") is None:
        own = own_setting(setup, "top_k") if reads_generation_config else None
        implied["top_k"] = _TOP_K_OF_VERSION_1 if own is None else own
    if settings.get("adapter") and settings.get("tokenizer") is None:
        implied["tokenizer"] = settings["model"]
    return implied


def own_setting(setup: Setup, name: str) -> Any:
    """A setting of the model's generation config, read before the model is loaded."""
    path = find_file(setup.model, "generation_config.json", setup.revision)
    return None if path is None else json.loads(path.read_bytes()).get(name)


@torch.no_grad()
def _weights_of_version_1(setup: Setup) -> str | None:
    """The sample of a loaded model's weights that runs of version 1 kept."""
    models = [each for each in (setup.model, setup.draft) if isinstance(each, torch.nn.Module)]
    weights = (each for model in models for each in model.parameters())
    plain = (each.data for each in weights if type(each.data) is torch.Tensor and not each.is_meta)
    sums = [int(each.contiguous().view(-1).view(torch.uint8)[::61].sum()) for each in plain]
    return hashlib.sha256(repr(sums).encode()).hexdigest()[:16] if models else None
