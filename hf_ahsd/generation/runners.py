"""Builds the model runners that a plan names."""

import functools
import weakref
from typing import Any

from hf_ahsd.costs.estimate import Method
from hf_ahsd.forward.choice import best_forward
from hf_ahsd.forward.core import CoreForward
from hf_ahsd.forward.draft import DraftForward, kept_int8_copy
from hf_ahsd.generation.planning.draft_inputs import placeholders, prepare_for_draft, sees_media
from hf_ahsd.generation.planning.plan import ExecutionPlan
from hf_ahsd.introspect.stock_code import behaviour_of
from hf_ahsd.introspect.traits import read_traits, unwrap
from hf_ahsd.runner.base import ModelRunner
from hf_ahsd.runner.chain import ChainRunner
from hf_ahsd.runner.kv.prefixes import PrefixStore
from hf_ahsd.runner.mapped import MappedRunner, VocabularyMapping
from hf_ahsd.runner.prefill import PrefillRunner
from hf_ahsd.runner.sharing import SharingRunner, small_store
from hf_ahsd.runner.slots import SlotRunner
from hf_ahsd.runner.tokenizer_mapping import TokenizerMapping

_chats: weakref.WeakKeyDictionary[Any, tuple[Any, PrefixStore]] = weakref.WeakKeyDictionary()


def build_target(plan: ExecutionPlan, slots: int, rows: int) -> ModelRunner:
    if plan.stand_in is not None:
        return plan.stand_in
    inner: SlotRunner | ChainRunner = ChainRunner()
    if plan.target != "chain":
        layers = plan.settings.feature_layers(plan.model)
        lasting = _lasting_store(plan, plan.model, layers, slots, rows)
        chunk_size = plan.generation_config.prefill_chunk_size
        inner = SharingRunner(best_forward(plan.model), slots, chunk_size, lasting)
        inner.cache.feature_layers = layers
    if (prompt := plan.prompt) is None or plan.target == "slots":
        return inner
    return PrefillRunner(inner, lambda _: prompt)


def holder_of_cache(target: ModelRunner) -> Any:
    return target.inner if isinstance(target, PrefillRunner) else target


def runs_in_core(target: ModelRunner) -> bool:
    return isinstance(getattr(holder_of_cache(target), "model", None), CoreForward)


def build_draft(plan: ExecutionPlan, method: Method, slots: int, rows: int) -> ModelRunner:
    model, settings = plan.model, plan.settings
    draft = unwrap(settings.draft) or model
    sizes = read_traits(model).vocabulary, read_traits(draft).vocabulary
    prompt, forward = plan.prompt, DraftForward(draft, method)
    media = prompt is not None and sees_media(draft, prompt, settings)
    unseen = set() if media else placeholders(model)

    runner: ModelRunner
    if prompt is None or plan.draft == "slots":
        lasting = _lasting_store(plan, draft, method, slots, rows)
        lasting = lasting or _chat_store(prompt, draft, method, slots)
        runner = SharingRunner(forward, slots, lasting=lasting)
    else:
        reader = kept_int8_copy(draft) if method.int8_copy else draft
        prepare = functools.partial(prepare_for_draft, reader, prompt, media)
        inner = ChainRunner() if plan.draft == "chain" else SlotRunner(forward, slots)
        runner = PrefillRunner(inner, prepare)
    if settings.tokenizers is None and not unseen and sizes[0] == sizes[1]:
        return runner
    mapping = VocabularyMapping(*sizes, unseen)
    if settings.tokenizers is not None:
        mapping = TokenizerMapping(settings.tokenizers, sizes, unseen)
    return MappedRunner(runner, mapping, read_traits(draft).context)


def _lasting_store(
    plan: ExecutionPlan, model: Any, method: object, slots: int, rows: int
) -> PrefixStore | None:
    """Where a row's states go when it ends, if later rows or calls may have a use for them.

    `method` is whatever else tells this model's states from others that it may have left.
    """
    if (cache := plan.settings.prefix_cache) is not None:
        return cache.for_reader((method, behaviour_of(model)))
    return small_store(slots) if rows > slots else None


def _chat_store(prompt: Any, draft: Any, method: Method, slots: int) -> PrefixStore | None:
    """The draft's states live as long as a cache that the caller may bring back next turn."""
    if prompt is None or not prompt.shows_cache:
        return None
    reader = weakref.ref(draft), method, draft.device
    if _chats.get(prompt.cache, (None,))[0] != reader:
        _chats[prompt.cache] = reader, small_store(slots)
    return _chats[prompt.cache][1]
