"""Hands a call to transformers' own decoding, with the draft wherever that changes no result."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from hf_ahsd.drafts.inputs import MEDIA
from hf_ahsd.drafts.sources.base import DraftSource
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
from hf_ahsd.support.aliases import Arguments
from hf_ahsd.support.model_kinds import has_cross_attention, unwrap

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
    stock: Callable[..., Any], model: PreTrainedModel, settings: Settings, arguments: Arguments
) -> tuple[Callable[[], Any], str]:
    """The call to make, and the name of its method."""
    arguments, source, assisting = dict(arguments), settings.source, stock
    draft = source.stock_assistant(model)
    if draft is not None and _stock_can_assist(model, draft, source, arguments):
        assisting = source.assisting(stock, model, settings.block_cap)
    assisted = assisting is not stock
    if assisted and generation_setting(model, arguments, "cache_implementation") == "hybrid":
        arguments["cache_implementation"] = None  # which is what transformers takes it for
    method = "assisted generation" if assisted else "decoding"
    if not assisted and source.noun:
        method += f", without the {source.noun}"
    method += ", and ignoring `prediction`" * bool(settings.prediction)
    return functools.partial(assisting, **arguments), method


def _stock_can_assist(
    model: PreTrainedModel, draft: PreTrainedModel, source: DraftSource, arguments: Arguments
) -> bool:
    """Whether stock assisted generation would run the call, and give plain decoding's result."""

    def setting(name: str) -> Any:
        return generation_setting(model, arguments, name)

    if is_sharded(model) or is_sharded(draft):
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
    if others and not (source.reads_target_outputs or _shares_media(model, draft, others)):
        return False
    # With another tokenizer it fails on some prompts, and under sampling it prunes the draft's
    # head. Whisper's `generate` drops `begin_suppress_tokens` for it.
    sizes = {model_info(each).vocabulary for each in (model, draft)}
    if source.tokenizers_differ or len(sizes) > 1 or has_own_generate(model):
        return False
    length = prompt.shape[-1] + (setting("max_new_tokens") or setting("max_length") or 20)
    models = (model,) if source.reads_target_outputs else (model, draft)
    is_alike = has_cross_attention(model) == has_cross_attention(draft)
    return is_alike and all(_can_roll_back(each, length) for each in models)


def _stock_can_crop(cache_kind: str | None, model: PreTrainedModel) -> bool:
    if cache_kind == "static":
        return not any(model_info(model).windows.values())
    return cache_kind in (None, "dynamic", "hybrid", "offloaded")


def _shares_media(model: PreTrainedModel, draft: PreTrainedModel, names: set[str]) -> bool:
    widths = {each.config.get_text_config(decoder=True).hidden_size for each in (model, draft)}
    is_alike = type(unwrap(model)) is type(unwrap(draft)) and len(widths) == 1
    return is_alike and names <= MEDIA | {"mm_token_type_ids"}


def _can_roll_back(wrapped: PreTrainedModel, length: int) -> bool:
    """Stock's loop works as the chain runner does."""
    model = unwrap(wrapped)
    info = model_info(model)
    fits = has_cross_attention(model) or length <= min(info.context, info.stepwise.start - 1)
    return fits and not unsupported_model(wrapped) and not unsupported_runner(model, "chain")


class OwnRandomStream(TorchFunctionMode):
    """Seeds what `generate` draws in this thread, and leaves torch's global generators alone."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._stream = functools.cache(lambda device: torch.Generator(device).manual_seed(seed))

    def __torch_function__(
        self, function: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.rand_like:
            return torch.empty_like(args[0]).uniform_(generator=self._stream(args[0].device))
        if function is torch.multinomial:
            kwargs = {"generator": self._stream(args[0].device), **(kwargs or {})}
        return function(*args, **(kwargs or {}))
