"""Hands a call to transformers' own decoding, with the draft wherever that changes no result."""

import copy
import functools
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hf_ahsd.config import DEFAULT_MAX_BLOCK
from hf_ahsd.drafts.heads.runner import is_head
from hf_ahsd.drafts.inputs import MEDIA
from hf_ahsd.drafts.proposers.generator import forget_text
from hf_ahsd.engine.sampling.processors import is_stateless
from hf_ahsd.executor.abilities import (
    has_own_generate,
    shares_activation_scale,
    unsupported_model,
    unsupported_runner,
)
from hf_ahsd.executor.model.info import model_info
from hf_ahsd.frontend.planning.plan import is_sharded
from hf_ahsd.frontend.planning.settings import Settings, generation_setting
from hf_ahsd.support.compat import CANDIDATE_FACTORY
from hf_ahsd.support.model_kinds import hears_encoder, unwrap
from hf_ahsd.support.twins import twin_of

# Stock assisted generation refuses these, or applies them to whole blocks and not to each token.
_NEED_PLAIN_DECODING = (
    "adapter_names constraints custom_generate dola_layers force_words_ids guidance_scale max_time "
    "penalty_alpha stop_strings stopping_criteria synced_gpus watermarking_config"
).split()
_PROMPT_ARGUMENTS = ("input_ids", "inputs", "input_features")
_TEXT_ARGUMENTS = (
    *"attention_mask decoder_input_ids decoder_attention_mask".split(),
    *"position_ids token_type_ids".split(),
)


def plan_fallback(
    stock: Callable[..., Any], model: Any, settings: Settings, arguments: Mapping[str, Any]
) -> tuple[Callable[[], Any], str]:
    """The call to make, and the name of its method."""
    arguments, draft, generator = dict(arguments), settings.draft, settings.generator
    assisted = draft is not None and _stock_can_assist(model, draft, settings, arguments)
    if assisted:
        arguments["assistant_model"] = _with_own_generation_config(draft, settings.max_block)
    if generator is not None and isinstance(stock, functools.partial) and unwrap(model) is model:
        if assisted := _stock_can_assist(model, model, settings, arguments):
            stock = functools.partial(stock.func, _drafting_with(model, generator))
            arguments["prompt_lookup_num_tokens"] = settings.max_block  # selects the assisted loop
    if assisted and generation_setting(model, arguments, "cache_implementation") == "hybrid":
        arguments["cache_implementation"] = None  # which is what transformers takes it for
    method = "assisted generation" if assisted else "decoding"
    if not assisted and (settings.has_draft_model or generator is not None):
        method += f", without the {'draft' if generator is None else 'candidate generator'}"
    method += ", and ignoring `prediction`" * bool(settings.prediction)
    return functools.partial(stock, **arguments), method


def _drafting_with(model: Any, generator: Any) -> Any:
    """The same weights behind a model whose assisted loop takes this generator."""
    forget_text(generator)
    if not hasattr(generator, "num_drafting_tokens"):  # the loop asks, but the base class has none
        generator = SimpleNamespace(
            get_candidates=generator.get_candidates,
            update_candidate_strategy=generator.update_candidate_strategy,
            requires_model_outputs=getattr(generator, "requires_model_outputs", False),
            model_kwargs_overrides=getattr(generator, "model_kwargs_overrides", {}),
            num_drafting_tokens=DEFAULT_MAX_BLOCK,
        )
    setattr(twin := twin_of(model), CANDIDATE_FACTORY, lambda **_: generator)
    return twin


def _stock_can_assist(
    model: Any, draft: Any, settings: Settings, arguments: Mapping[str, Any]
) -> bool:
    """Whether stock assisted generation would run the call, and give plain decoding's result."""

    def setting(name: str) -> Any:
        return generation_setting(model, arguments, name)

    if is_sharded(model) or is_sharded(draft) or is_head(draft):
        return False
    if shares_activation_scale(model):
        return False
    if setting("speculation_type"):
        return True  # the user asked for one of transformers' methods that needs this draft
    if any(setting(name) for name in _NEED_PLAIN_DECODING) or setting("use_cache") is False:
        return False
    callbacks = [*(arguments.get("logits_processor") or ()), setting("prefix_allowed_tokens_fn")]
    if not all(is_stateless(each) for each in callbacks if each is not None):
        return False
    if max(setting("num_beams") or 1, setting("num_return_sequences") or 1) > 1:
        return False
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    prompt = next((tensors[name] for name in _PROMPT_ARGUMENTS if name in tensors), None)
    if prompt is None or len(prompt) != 1 or arguments.get("cache") is not None:
        return False
    if not _stock_can_crop(setting("cache_implementation"), model):
        return False
    # Stock gives the draft all the target's inputs, and the target's view of any image.
    others = set(tensors) - {*_PROMPT_ARGUMENTS, *_TEXT_ARGUMENTS}
    if others and not (settings.drafts_from_states or _shares_media(model, draft, others)):
        return False
    # With another tokenizer it fails on some prompts, and under sampling it prunes the draft's
    # head. Whisper's `generate` drops `begin_suppress_tokens` for it.
    sizes = {model_info(each).vocabulary for each in (model, draft)}
    if settings.tokenizers is not None or len(sizes) > 1 or has_own_generate(model):
        return False
    length = prompt.shape[-1] + (setting("max_new_tokens") or setting("max_length") or 20)
    models = (model,) if settings.drafts_from_states else (model, draft)
    is_alike = hears_encoder(model) == hears_encoder(draft)
    return is_alike and all(_can_roll_back(each, length) for each in models)


def _stock_can_crop(cache_kind: str | None, model: Any) -> bool:
    if cache_kind == "static":
        return not any(model_info(model).windows.values())
    return cache_kind in (None, "dynamic", "hybrid", "offloaded")


def _shares_media(model: Any, draft: Any, names: set[str]) -> bool:
    widths = {each.config.get_text_config(decoder=True).hidden_size for each in (model, draft)}
    is_alike = type(unwrap(model)) is type(unwrap(draft)) and len(widths) == 1
    return is_alike and names <= MEDIA | {"mm_token_type_ids"}


def _can_roll_back(wrapped: Any, length: int) -> bool:
    """Stock's loop works as the chain runner does."""
    model = unwrap(wrapped)
    info = model_info(model)
    fits = hears_encoder(model) or length <= min(info.context, info.stepwise.start - 1)
    return fits and not unsupported_model(wrapped) and not unsupported_runner(model, "chain")


def _with_own_generation_config(draft: Any, max_block: int) -> Any:
    """The same weights behind another config, since stock assisted generation writes to it."""
    twin = twin_of(unwrap(draft))
    twin.generation_config = copy.deepcopy(twin.generation_config)
    if max_block != DEFAULT_MAX_BLOCK:  # stock takes the cap from here alone
        twin.generation_config.num_assistant_tokens = max_block
        twin.generation_config.num_assistant_tokens_schedule = "constant"
    return twin


class OwnRandomStream(TorchFunctionMode):
    """Seeds what `generate` draws in this thread, and leaves torch's global generators alone."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._stream = functools.cache(lambda device: torch.Generator(device).manual_seed(seed))

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.rand_like:
            return torch.empty_like(args[0]).uniform_(generator=self._stream(args[0].device))
        if function is torch.multinomial:
            kwargs = {"generator": self._stream(args[0].device), **(kwargs or {})}
        return function(*args, **(kwargs or {}))
