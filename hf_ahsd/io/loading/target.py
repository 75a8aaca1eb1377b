"""Loads a target by its name, with the precision, the device and the adapter that it is to have."""

import os
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_ahsd.io.loading.setup import Setup
from hf_ahsd.quantize.configs import saved_precision
from hf_ahsd.quantize.loading import Checkpoint
from hf_ahsd.support.pretrained import check_hub_options


def load(
    name: str | os.PathLike[str],
    precision: str | None = None,
    *,
    dtype: torch.dtype | str = "auto",
    device_map: Any = None,
    trust_remote_code: bool = False,
    **hub_options: Any,
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Loads any checkpoint as an ordinary transformers model, with its tokenizer.

    A float checkpoint stays as it is, and a quantized one stays about its size. `precision` may ask
    for "int8" or "int4" instead, and a `dtype` alone for floats. `hub_options` are `revision`,
    `token` and the like.
    """
    check_hub_options("load", hub_options)
    checkpoint = Checkpoint(os.fspath(name), trust_remote_code, **hub_options)
    config, kind = checkpoint.config, None
    # The usual class of some multimodal models would leave their vision tower out.
    seeing = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    if getattr(seeing, "__name__", None) in (config.architectures or ()):
        kind = transformers.AutoModelForImageTextToText
    tokenizer = checkpoint.tokenizer()  # first, since it fails sooner
    return checkpoint.model(precision, dtype, device_map, kind), tokenizer


def checkpoint_of(setup: Setup) -> Checkpoint:
    return Checkpoint(setup.model, setup.trust_remote_code, revision=setup.revision)


def load_target(
    setup: Setup,
    dtype: str,
    device: torch.device,
    precision: str | None = None,
    adapters: Sequence[str] = (),
) -> PreTrainedModel:
    """`adapters` stand side by side, in place of the setup's one."""
    checkpoint = checkpoint_of(setup)
    if saved_precision(checkpoint.config) and not setup.device:
        device = torch.device("cpu")  # anywhere else it would become floats
    if setup.adapter is None and not adapters:
        return checkpoint.model(precision, dtype, device)
    from hf_ahsd.io.loading.adapter import Adapter, side_by_side  # PEFT is optional

    loaded = [Adapter(name) for name in adapters or [str(setup.adapter)]]
    kind = next(filter(None, (each.model_class(checkpoint.config) for each in loaded)), None)
    model = checkpoint.model(precision, dtype, device, kind)
    return side_by_side(model, loaded) if adapters else loaded[0].applied_to(model)
