"""Tells which kind of draft the user has passed."""

from transformers import PreTrainedModel
from transformers.generation.candidate_generator import CandidateGenerator

from hf_ahsd.config import SELF_DRAFT
from hf_ahsd.drafts.heads.block import BlockDraft
from hf_ahsd.drafts.heads.common import Head
from hf_ahsd.drafts.sources.base import DraftSource
from hf_ahsd.drafts.sources.generators import GeneratorDraft, ShippedDraft
from hf_ahsd.drafts.sources.heads import BlockHeadDraft, HeadDraft
from hf_ahsd.drafts.sources.models import ModelDraft, SelfDraft, Tokenizers

_SHIPPED_HEADS = ("Gemma4Assistant", "Gemma4UnifiedAssistant")  # as transformers tells them


def resolve_source(
    draft: PreTrainedModel | str | None = None,
    tokenizers: Tokenizers | None = None,
    generator: CandidateGenerator | None = None,
    asks_for_shipped_head: bool = False,
) -> DraftSource:
    """`draft` is what `assistant_model` takes, once "auto" has been decided."""
    if generator is not None:
        needs_outputs = asks_for_shipped_head or getattr(generator, "requires_model_outputs", False)
        return GeneratorDraft(generator, bool(needs_outputs))
    if isinstance(draft, BlockDraft):
        return BlockHeadDraft(draft)
    if isinstance(draft, Head):
        return HeadDraft(draft)
    model = None if isinstance(draft, str) else draft
    if asks_for_shipped_head or type(model).__name__.startswith(_SHIPPED_HEADS):
        return ShippedDraft(model)
    if draft == SELF_DRAFT:
        return SelfDraft()
    return DraftSource() if model is None else ModelDraft(model, tokenizers)
