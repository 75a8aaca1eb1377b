"""Builds the model runners that a plan names."""

import functools
import weakref
from typing import Any

from hf_ahsd.drafts.forward import DraftForward, kept_int8_copy
from hf_ahsd.drafts.inputs import placeholders, prepare_for_draft, sees_media
from hf_ahsd.drafts.mapping.runner import MappedRunner, VocabularyMapping
from hf_ahsd.drafts.mapping.tokenizers import TokenizerMapping
from hf_ahsd.executor.costs import Method
from hf_ahsd.executor.forward.core import CoreForward
from hf_ahsd.executor.forward.selection import best_forward
from hf_ahsd.executor.kv.prefixes import PrefixCache, Prefixes
from hf_ahsd.executor.model.info import model_info
from hf_ahsd.executor.prompt import Prompt
from hf_ahsd.executor.runners.base import ModelRunner
from hf_ahsd.executor.runners.chain import ChainRunner
from hf_ahsd.executor.runners.prefill import PrefillRunner
from hf_ahsd.executor.runners.sharing import SharingRunner
from hf_ahsd.executor.runners.slots import SlotRunner
from hf_ahsd.frontend.footprint import longest_whole_text
from hf_ahsd.frontend.planning.plan import ExecutionPlan
from hf_ahsd.support.model_kinds import unwrap

_chats: weakref.WeakKeyDictionary[Any, tuple[Any, PrefixCache]] = weakref.WeakKeyDictionary()


def build_target(plan: ExecutionPlan, slots: int, prefixes: Prefixes | None) -> ModelRunner:
    if plan.stand_in is not None:
        return plan.stand_in
    inner: SlotRunner | ChainRunner = ChainRunner()
    if plan.target != "chain":
        forward, features = best_forward(plan.model), plan.settings.features(plan.model)
        if plan.target == "slots":
            inner = SharingRunner(forward, slots, features, prefixes, is_target=True)
        else:  # equal tokens may stand for other images or sounds, so nothing is shared
            inner = SlotRunner(forward, slots, features)
        inner.keeps_all_up_to = longest_whole_text(plan, slots)
    if (prompt := plan.prompt) is None or plan.target == "slots":
        return inner
    return PrefillRunner(inner, lambda _: prompt)


def holder_of_cache(target: ModelRunner) -> ModelRunner:
    return target.inner if isinstance(target, PrefillRunner) else target


def runs_in_core(target: ModelRunner) -> bool:
    return isinstance(getattr(holder_of_cache(target), "model", None), CoreForward)


def build_draft(
    plan: ExecutionPlan, method: Method, slots: int, prefixes: Prefixes | None
) -> ModelRunner:
    model, settings = plan.model, plan.settings
    draft = unwrap(settings.draft) or model
    sizes = model_info(model).vocabulary, model_info(draft).vocabulary
    prompt, forward = plan.prompt, DraftForward(draft, method)
    media = prompt is not None and sees_media(draft, prompt, settings)
    unseen = set() if media else placeholders(model)

    runner: ModelRunner
    if prompt is None or plan.draft == "slots":
        if prompt is not None and follows_chat(plan):
            prefixes = _chat_prefixes(prompt, draft, method, slots)
        runner = SharingRunner(forward, slots, prefixes=prefixes)
        runner.keeps_all_up_to = longest_whole_text(plan, slots)
    else:
        reader = kept_int8_copy(draft) if method.int8_copy else draft
        prepare = functools.partial(prepare_for_draft, reader, prompt, media)
        inner = ChainRunner() if plan.draft == "chain" else SlotRunner(forward, slots)
        runner = PrefillRunner(inner, prepare)
    if settings.tokenizers is None and not unseen and sizes[0] == sizes[1]:
        return runner
    mapping = VocabularyMapping(*sizes, unseen)
    if settings.tokenizers is not None:
        mapping = TokenizerMapping(settings.tokenizers, sizes, unseen, plan.draft != "chain")
    return MappedRunner(runner, mapping, model_info(draft).context)


def follows_chat(plan: ExecutionPlan) -> bool:
    """Whether the draft's states are to live as long as a cache that the caller may bring back."""
    settings, prompt = plan.settings, plan.prompt
    if prompt is None or settings.draft is None or settings.prefix_cache is not None:
        return False
    return prompt.shows_cache and (bool(prompt.past_length) or not settings.batches_calls)


def _chat_prefixes(prompt: Prompt, draft: Any, method: Method, slots: int) -> Prefixes:
    weights = weakref.ref(draft), method, draft.device
    if _chats.get(prompt.cache, (None,))[0] != weights:
        _chats[prompt.cache] = weights, PrefixCache.for_one_job(slots)
    return Prefixes(_chats[prompt.cache][1], None)
