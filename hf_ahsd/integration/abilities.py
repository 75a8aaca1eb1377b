"""What each adapter needs of a model. Each check returns what is in the way, or None."""

import inspect
from typing import Any

from transformers import GenerationMixin

from hf_ahsd.models.adapter import AdapterKind
from hf_ahsd.models.compat import CACHE_ARGUMENT, RECORDS_STATES
from hf_ahsd.models.forwards import stock_forward
from hf_ahsd.models.probe import passes_on_replica, probe_failure
from hf_ahsd.models.traits import is_multimodal, is_tested

_MASKED_LAYERS = frozenset({"full_attention", "sliding_attention", "chunked_attention"})
_MASKED_ATTENTION = ("eager", "sdpa")


def unwrap(model: Any) -> Any:
    """The transformers model inside `torch.compile` and PEFT wrappers."""
    model = getattr(model, "_orig_mod", model)
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def model_obstacle(wrapped: Any) -> str | None:
    """What rules out every adapter, and can be seen without a pass."""
    model = unwrap(wrapped)
    config = model.config.get_text_config(decoder=True)
    if not _inherits(model, "_sample"):
        return "has a decoding loop of its own"
    if not model._supports_default_dynamic_cache():
        return "has a kind of cache that cannot roll back"
    if getattr(model, "_is_stateful", False) and not RECORDS_STATES:
        return "is recurrent, and this transformers cannot roll its states back (upgrade it)"
    both_ways = getattr(config, "use_bidirectional_attention", None) not in (None, False, "vision")
    if both_ways or not getattr(config, "is_causal", True):
        return "attends in both directions"
    if model.training and model.is_gradient_checkpointing:
        return "is training with gradient checkpointing, which turns its cache off (call `.eval()`)"
    if _adapter_changes_inputs(wrapped, model):
        return "has an adapter that rewrites its inputs, as prompt tuning does"
    return None


def adapter_obstacle(model: Any, kind: AdapterKind) -> str | None:
    """Runs a trial of a few short passes: on a tiny replica, for a tested architecture."""
    if kind != "chain" and not _takes_masks_and_positions(model):
        return "cannot run in lanes"
    own_inputs = type(model).prepare_inputs_for_generation.__module__.startswith("transformers.")
    attention = model.config.get_text_config(decoder=True)._attn_implementation
    is_known = is_tested(model) and own_inputs and attention in _MASKED_ATTENTION
    if is_known and passes_on_replica(model, kind, stock_forward):
        return None
    if failure := probe_failure(model, kind, stock_forward):
        advice = ", perhaps through dropout (call `.eval()`)" if model.training else ""
        return f"failed a trial{advice}: {failure}"
    return None


def has_own_generate(model: Any) -> bool:
    return not _inherits(unwrap(model), "generate")


def hands_arguments_on(model: Any) -> bool:
    """Whether a model's own `generate` calls another, with the arguments that it does not know."""
    code = inspect.unwrap(type(unwrap(model)).generate).__code__
    takes_any = bool(code.co_flags & inspect.CO_VARKEYWORDS)
    return takes_any and any(name.startswith("generate") for name in code.co_names)


def _takes_masks_and_positions(model: Any) -> bool:
    config = model.config.get_text_config(decoder=True)
    if config._attn_implementation not in _MASKED_ATTENTION:
        return False
    if not set(getattr(config, "layer_types", None) or ()) <= _MASKED_LAYERS:
        return False
    # Lanes call `forward` themselves, which is all that a multimodal class does with text.
    prepares = type(model).prepare_inputs_for_generation
    is_known = (is_tested(model) or is_multimodal(model)) and prepares.__module__.startswith(
        "transformers."
    )
    if not (is_known or _inherits(model, "prepare_inputs_for_generation")):
        return False
    parameters = inspect.signature(type(model).forward).parameters
    return is_tested(model) or (
        {"position_ids", CACHE_ARGUMENT} <= set(parameters)
        and model._supports_attention_backend
        and _inherits(model, "_update_model_kwargs_for_generation")
        and not (model.config.is_encoder_decoder or getattr(model, "_is_stateful", False))
        and not (getattr(config, "alibi", False) or getattr(config, "add_cross_attention", False))
    )


def _inherits(model: Any, method: str) -> bool:
    return getattr(type(model), method) is getattr(GenerationMixin, method)


def _adapter_changes_inputs(wrapped: Any, model: Any) -> bool:
    # During its own `generate`, PEFT puts its input preparation on the bare model.
    if getattr(model.prepare_inputs_for_generation, "__self__", model) is not model:
        return True
    return any(
        adapter.is_prompt_learning or getattr(adapter, "alora_invocation_tokens", None)
        for adapter in getattr(wrapped, "peft_config", {}).values()
    )
