"""Loads a draft by the name that `--draft` takes."""

from typing import Any, NamedTuple

from transformers import AutoConfig, PreTrainedModel, PreTrainedTokenizerBase

from hf_ahsd.config import MTP_DRAFT, NO_DRAFT, SELF_DRAFT
from hf_ahsd.drafts.heads.eagle3 import Eagle3Draft
from hf_ahsd.drafts.heads.eagle3_checkpoint import is_eagle3_checkpoint
from hf_ahsd.drafts.heads.mtp import own_head
from hf_ahsd.executor.prompt import input_device
from hf_ahsd.support.aliases import Keywords
from hf_ahsd.support.model_kinds import unwrap
from hf_ahsd.support.pretrained import load_model, load_pretrained, load_tokenizer, located
from hf_ahsd.support.tokens import added_tokens, same_vocabulary

_FEWEST_TOKENS = 8


class Draft(NamedTuple):
    name: str
    #: What to pass as `assistant_model`.
    model: PreTrainedModel
    #: Only if it differs from the target's.
    tokenizer: PreTrainedTokenizerBase | None = None


def load_draft(
    name: str,
    target: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase | None,
    dtype: Any = "auto",
    local_files_only: bool = False,
    trust_remote_code: bool = False,
) -> Draft:
    """Loads a draft by name. Without the target's `tokenizer`, it is taken to have the same."""
    if name in (NO_DRAFT, SELF_DRAFT):
        return Draft(name, None if name == NO_DRAFT else name)
    if name == MTP_DRAFT:
        if (own := own_head(unwrap(target))) is None:
            raise ValueError(f"The draft {MTP_DRAFT!r} needs a Qwen3.5 model.")
        return Draft(name, own)
    placing: Keywords = {"dtype": dtype, "device_map": input_device(target)}
    source: Keywords = {"local_files_only": local_files_only}
    if located(name)[1] is None and is_eagle3_checkpoint(name, **source):
        head = Eagle3Draft.from_pretrained(name, **placing, **source)
        head.feature_layers(unwrap(target))  # which raises if it does not fit
        return Draft(name, head)
    source["trust_remote_code"] = trust_remote_code
    model = load_model(name, load_pretrained(AutoConfig, name, **source), **placing, **source)
    if tokenizer is None:
        return Draft(name, model)
    theirs = load_own_tokenizer(name, **source)
    return Draft(name, model, None if same_vocabulary(tokenizer, theirs) else theirs)


def load_own_tokenizer(name: str, **options: Any) -> PreTrainedTokenizerBase | None:
    tokenizer = load_tokenizer(name, **options)
    # Where the files are missing, transformers makes one that has little but special tokens.
    if len(tokenizer) < len(added_tokens(tokenizer)) + _FEWEST_TOKENS:
        raise OSError(f"{name} has no tokenizer.")
    return tokenizer
