"""Loads a draft of any kind by its name."""

import os
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from hf_ahsd.config import MTP_DRAFT, NO_DRAFT, SELF_DRAFT
from hf_ahsd.drafts.heads.block import BlockDraft
from hf_ahsd.drafts.heads.checkpoint import head_kind
from hf_ahsd.drafts.heads.eagle3 import Eagle3Draft
from hf_ahsd.drafts.heads.mtp import own_head
from hf_ahsd.drafts.sources.resolve import resolve_source
from hf_ahsd.executor.prompt import input_device
from hf_ahsd.quantize.loading import Checkpoint
from hf_ahsd.support.aliases import Keywords
from hf_ahsd.support.model_kinds import unwrap
from hf_ahsd.support.pretrained import (
    check_hub_options,
)
from hf_ahsd.support.tokens import added_tokens, same_vocabulary

_FEWEST_TOKENS = 8
_HEADS = {each.kind: each for each in (Eagle3Draft, BlockDraft)}


class Draft(NamedTuple):
    name: str
    #: What to pass as `assistant_model`.
    model: PreTrainedModel
    #: Only if it differs from the target's.
    tokenizer: PreTrainedTokenizerBase | None = None


def load_draft(
    name: str | os.PathLike[str],
    *,
    dtype: torch.dtype | str = "auto",
    device_map: torch.device | str | int | None = None,
    trust_remote_code: bool = False,
    **hub_options: Any,
) -> PreTrainedModel:
    """Loads what `assistant_model` takes: a small model or a head, from a folder or the Hub.

    Its config tells which. `hub_options` are `revision`, `token` and the like. Only a language
    model's own code can ever run, and only with `trust_remote_code`.
    """
    check_hub_options("load_draft", hub_options)
    name = os.fspath(name)
    placing: Keywords = {"dtype": dtype, "device_map": device_map}
    checkpoint, kind = Checkpoint(name, trust_remote_code, **hub_options), None
    if not checkpoint.gguf_files:
        kind = head_kind(PreTrainedConfig.get_config_dict(name, **hub_options)[0])
    if kind in _HEADS:
        return _HEADS[kind].from_pretrained(name, **placing, **hub_options)
    if kind is not None:
        raise ValueError(
            f"{name} is a draft head of the kind {kind}, which hf_ahsd cannot run. It runs "
            "EAGLE-3, DFlash, DFlash 2 and DSpark heads, and Gemma 4's assistants."
        )
    return checkpoint.model(**placing)


def draft_for(
    name: str,
    target: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase | None,
    dtype: Any = "auto",
    local_files_only: bool = False,
    trust_remote_code: bool = False,
) -> Draft:
    """The draft that `--draft` names. Without the target's `tokenizer`, it has the same one."""
    if name in (NO_DRAFT, SELF_DRAFT):
        return Draft(name, None if name == NO_DRAFT else name)
    if name == MTP_DRAFT:
        if (own := own_head(unwrap(target))) is None:
            raise ValueError(f"The draft {MTP_DRAFT!r} needs a Qwen3.5 model.")
        return Draft(name, own)
    options: Keywords = {
        "local_files_only": local_files_only,
        "trust_remote_code": trust_remote_code,
    }
    model = load_draft(name, dtype=dtype, device_map=input_device(target), **options)
    source = resolve_source(model)
    source.features(unwrap(target))  # which raises if a head does not fit
    if tokenizer is None or source.language_model is None:
        return Draft(name, model)
    theirs = load_own_tokenizer(name, **options)
    return Draft(name, model, None if same_vocabulary(tokenizer, theirs) else theirs)


def load_own_tokenizer(name: str, **options: Any) -> PreTrainedTokenizerBase | None:
    tokenizer = Checkpoint(name, **options).tokenizer()
    # Where the files are missing, transformers makes one that has little but special tokens.
    if len(tokenizer) < len(added_tokens(tokenizer)) + _FEWEST_TOKENS:
        raise OSError(f"{name} has no tokenizer.")
    return tokenizer
