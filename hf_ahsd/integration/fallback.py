"""Hands a call to transformers' own decoding."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from transformers import GenerationMixin

from hf_ahsd.config import DEFAULT_MAX_BLOCK
from hf_ahsd.integration.processors import is_stateless
from hf_ahsd.integration.settings import Settings, generation_setting
from hf_ahsd.integration.support import has_other_tokenizer, is_sharded, unwrap
from hf_ahsd.method.generator_proposer import forget_text
from hf_ahsd.models.compat import CACHE_ARGUMENT
from hf_ahsd.models.traits import is_tested, read_traits

# Stock assisted generation refuses these, or applies them to whole blocks and not to each token.
_NEED_PLAIN_DECODING = (
    "adapter_names",
    "cache_implementation",
    "constraints",
    "custom_generate",
    "dola_layers",
    "force_words_ids",
    "guidance_scale",
    "max_time",
    "penalty_alpha",
    "stop_strings",
    "stopping_criteria",
    "synced_gpus",
    "watermarking_config",
)
_PROMPT_ARGUMENTS = ("inputs", "input_ids", "input_features")
_MASK_ARGUMENTS = ("attention_mask", "decoder_input_ids", "decoder_attention_mask")


def plan_fallback(
    stock: Callable[..., Any], model: Any, settings: Settings, arguments: Mapping[str, Any]
) -> tuple[Callable[[], Any], str]:
    """The call to make, and the name of its method."""
    arguments, draft, generator = dict(arguments), settings.draft, settings.generator
    assisted = draft is not None and _stock_can_assist(model, draft, arguments)
    if assisted:
        arguments["assistant_model"] = _with_own_generation_config(draft)
    if not assisted or _same_vocabulary_size(model, draft):
        arguments.pop("assistant_tokenizer", None)
    if generator is not None and isinstance(stock, functools.partial) and unwrap(model) is model:
        if assisted := _stock_can_assist(model, model, arguments):
            stock = functools.partial(stock.func, _drafting_with(model, generator))
            arguments["prompt_lookup_num_tokens"] = settings.max_block  # selects the assisted loop
    method = "assisted generation" if assisted else "decoding"
    if not assisted and (draft is not None or generator is not None or settings.self_draft):
        method += f", without the {'draft' if generator is None else 'candidate generator'}"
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
    twin = copy.copy(model)
    twin._get_candidate_generator = lambda **_: generator
    return twin


def _stock_can_assist(model: Any, draft: Any, arguments: Mapping[str, Any]) -> bool:
    """Whether stock assisted generation would run the call, and give plain decoding's result."""

    def setting(name: str) -> Any:
        return generation_setting(model, arguments, name)

    if is_sharded(model):
        return False
    if setting("speculation_type"):
        return True  # the user asked for one of transformers' methods that needs this draft
    if any(setting(name) for name in _NEED_PLAIN_DECODING) or setting("use_cache") is False:
        return False
    if not all(map(is_stateless, arguments.get("logits_processor") or ())):
        return False
    if max(setting("num_beams") or 1, setting("num_return_sequences") or 1) > 1:
        return False
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    prompts = [tensors[name] for name in _PROMPT_ARGUMENTS if name in tensors]
    if len(prompts) != 1 or len(prompts[0]) != 1 or arguments.get(CACHE_ARGUMENT) is not None:
        return False
    if set(tensors) - {*_PROMPT_ARGUMENTS, *_MASK_ARGUMENTS}:
        return False
    if has_other_tokenizer(model, draft, arguments) or not _same_vocabulary_size(model, draft):
        tokenizers = (arguments.get("tokenizer"), arguments.get("assistant_tokenizer"))
        if None in tokenizers or _same_vocabulary_size(model, draft):
            return False
    if model.config.is_encoder_decoder and not draft.config.is_encoder_decoder:
        return bool(hasattr(draft.config, "encoder_layers"))  # a distilled decoder
    length = prompts[0].shape[-1] + (setting("max_new_tokens") or setting("max_length") or 20)
    return model.config.is_encoder_decoder == draft.config.is_encoder_decoder and all(
        _can_roll_back(each, length) for each in (model, draft)
    )


def _can_roll_back(wrapped: Any, length: int) -> bool:
    model = unwrap(wrapped)
    if model.config.is_encoder_decoder:
        return True
    traits = read_traits(model)
    adapters = getattr(wrapped, "peft_config", {}).values()
    return (
        length <= min(traits.context, traits.exact_length)
        and set(traits.windows) <= {None, "full_attention", "sliding_attention"}
        and model._supports_default_dynamic_cache()
        and CACHE_ARGUMENT in inspect.signature(type(model).forward).parameters
        and (is_tested(model) or _is_ordinary_decoder(model))
        and not getattr(model, "_is_stateful", False)
        and not (model.training and model.is_gradient_checkpointing)
        and not any(adapter.is_prompt_learning for adapter in adapters)
        and getattr(model.prepare_inputs_for_generation, "__self__", model) is model
    )


def _is_ordinary_decoder(model: Any) -> bool:
    """BERT's kin would see the draft's later tokens, and others ignore where a block starts."""
    prepare = type(model).prepare_inputs_for_generation
    is_causal = getattr(model.config, "is_decoder", True)
    return is_causal and prepare is GenerationMixin.prepare_inputs_for_generation


def _same_vocabulary_size(model: Any, draft: Any) -> bool:
    return bool(
        model.config.get_text_config().vocab_size == draft.config.get_text_config().vocab_size
    )


def _with_own_generation_config(draft: Any) -> Any:
    """The same weights behind another config, since stock assisted generation writes to it."""
    twin = copy.copy(unwrap(draft))
    twin.generation_config = copy.deepcopy(twin.generation_config)
    vars(twin).pop("generate", None)  # left by `enable`, and bound to the original
    return twin
