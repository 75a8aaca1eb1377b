"""Builds the adapters that a route names."""

import functools
from typing import Any

from hf_ahsd.integration.abilities import unwrap
from hf_ahsd.integration.draft_inputs import placeholders, prepare_for_draft, sees_media
from hf_ahsd.integration.settings import Settings
from hf_ahsd.integration.support import Route
from hf_ahsd.models.adapter import ModelAdapter
from hf_ahsd.models.chain import ChainAdapter
from hf_ahsd.models.draft import DraftForward, kept_int8_copy
from hf_ahsd.models.forwards import best_forward
from hf_ahsd.models.lanes import LaneAdapter, TwinAdapter
from hf_ahsd.models.prefill import PrefillAdapter
from hf_ahsd.models.retelling import RetoldAdapter, Translator
from hf_ahsd.models.tokenizer_bridge import TokenizerBridge
from hf_ahsd.models.traits import read_traits


def build_target(model: Any, config: Any, route: Route, slots: int) -> ModelAdapter:
    inner: LaneAdapter | ChainAdapter
    if route.target == "chain":
        inner = ChainAdapter(late_logits=returns_scores(config))
    else:
        inner = LaneAdapter(best_forward(model), slots, config.prefill_chunk_size)
    if (prompt := route.prompt) is None or route.target == "lanes":
        return inner
    return PrefillAdapter(inner, lambda _: prompt)


def holder_of_cache(target: ModelAdapter) -> Any:
    return target.inner if isinstance(target, PrefillAdapter) else target


def build_draft(
    model: Any, settings: Settings, route: Route, precision: str, target: ModelAdapter, slots: int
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
        if settings.tokenizers is None and not unseen:
            return LaneAdapter(DraftForward(draft, precision, sizes[0], graphed), slots)
        adapter = LaneAdapter(DraftForward(draft, precision, sizes[1], graphed), slots)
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


def returns_scores(config: Any) -> bool:
    return bool(config.return_dict_in_generate and (config.output_scores or config.output_logits))
