"""Builds the adapters that a route names."""

import functools
import weakref
from typing import Any

from hf_ahsd.integration.abilities import unwrap
from hf_ahsd.integration.draft_inputs import placeholders, prepare_for_draft, sees_media
from hf_ahsd.integration.settings import Settings
from hf_ahsd.integration.support import Route
from hf_ahsd.models.adapter import ModelAdapter
from hf_ahsd.models.chain import ChainAdapter
from hf_ahsd.models.compat import CACHE_ARGUMENT
from hf_ahsd.models.core_forward import CoreForward
from hf_ahsd.models.draft import DraftForward, kept_int8_copy
from hf_ahsd.models.forwards import best_forward
from hf_ahsd.models.lanes import LaneAdapter, TwinAdapter
from hf_ahsd.models.prefill import PrefillAdapter
from hf_ahsd.models.prefixes import PrefixStore, SharingLanes
from hf_ahsd.models.retelling import RetoldAdapter, Translator
from hf_ahsd.models.tokenizer_bridge import TokenizerBridge
from hf_ahsd.models.traits import read_traits

_chats: weakref.WeakKeyDictionary[Any, tuple[Any, PrefixStore]] = weakref.WeakKeyDictionary()


def build_target(model: Any, config: Any, route: Route, slots: int, rows: int) -> ModelAdapter:
    if route.stand_in is not None:
        return route.stand_in
    inner: LaneAdapter | ChainAdapter
    if route.target == "chain":
        inner = ChainAdapter(late_logits=returns_scores(config))
    else:
        lasting = PrefixStore(slots) if rows > slots else None
        inner = SharingLanes(best_forward(model), slots, config.prefill_chunk_size, lasting)
    if (prompt := route.prompt) is None or route.target == "lanes":
        return inner
    return PrefillAdapter(inner, lambda _: prompt)


def holder_of_cache(target: ModelAdapter) -> Any:
    return target.inner if isinstance(target, PrefillAdapter) else target


def runs_in_core(target: ModelAdapter) -> bool:
    return isinstance(getattr(holder_of_cache(target), "runner", None), CoreForward)


def build_draft(
    model: Any,
    settings: Settings,
    route: Route,
    precision: str,
    target: ModelAdapter,
    slots: int,
    rows: int,
) -> ModelAdapter:
    draft = model if settings.self_draft else unwrap(settings.draft)
    sizes = read_traits(model).vocabulary, read_traits(draft).vocabulary
    prompt, graphed = route.prompt, settings.config.cuda_graphs
    media = prompt is not None and sees_media(draft, prompt, route.given, settings)
    unseen = set() if media else placeholders(model)

    adapter: ModelAdapter
    if prompt is None or route.draft == "lanes":
        if settings.self_draft and isinstance(target, LaneAdapter):
            return TwinAdapter(DraftForward(draft, precision, sizes[0]), slots, target)
        is_retold = settings.tokenizers is not None or bool(unseen)
        forward = DraftForward(draft, precision, sizes[is_retold], graphed)
        lasting = (
            PrefixStore(slots) if rows > slots else _chat_store(route, draft, precision, slots)
        )
        adapter = SharingLanes(forward, slots, lasting=lasting)
        if not is_retold:
            return adapter
    else:
        runner = kept_int8_copy(draft) if precision == "copy" else draft
        prepare = functools.partial(prepare_for_draft, runner, prompt, route.given, media)
        lanes = LaneAdapter(DraftForward(draft, precision, sizes[1]), slots)
        inner = ChainAdapter() if route.draft == "chain" else lanes
        adapter = PrefillAdapter(inner, prepare)
        if settings.tokenizers is None and not unseen and sizes[0] == sizes[1]:
            return adapter
    translator = Translator(*sizes, unseen)
    if settings.tokenizers is not None:
        translator = TokenizerBridge(settings.tokenizers, sizes, unseen)
    return RetoldAdapter(adapter, translator, read_traits(draft).context)


def _chat_store(route: Route, draft: Any, precision: str, slots: int) -> PrefixStore | None:
    """The draft's states live as long as a cache that the caller may bring back next turn."""
    if (prompt := route.prompt) is None or prompt.cache is None:
        return None
    if route.given.get(CACHE_ARGUMENT) is None and not prompt.config.return_dict_in_generate:
        return None
    reader = weakref.ref(draft), precision, draft.device
    if _chats.get(prompt.cache, (None,))[0] != reader:
        _chats[prompt.cache] = reader, PrefixStore(slots)
    return _chats[prompt.cache][1]


def returns_scores(config: Any) -> bool:
    return bool(config.return_dict_in_generate and (config.output_scores or config.output_logits))
