"""What each runner needs of a model. Each check returns what is in the way, or None."""

import inspect

from transformers import GenerationMixin, PreTrainedModel

from hf_ahsd.executor.forward.selection import why_not_core
from hf_ahsd.executor.forward.stock import stock_forward
from hf_ahsd.executor.model.info import model_info
from hf_ahsd.executor.model.stock_code import adapter_name_hooks
from hf_ahsd.executor.runners.base import RunnerKind
from hf_ahsd.executor.trial import passes_on_replica, probe_failure
from hf_ahsd.support.compat import (
    DYNAMIC_INT8_WEIGHTS,
    NEXT_INPUTS,
    SAMPLING_LOOP,
    attention_back_end,
    submodules,
    takes_attention_back_end,
    takes_dynamic_cache,
)
from hf_ahsd.support.model_kinds import is_multimodal, unwrap

_MASKED_LAYERS = frozenset({"full_attention", "sliding_attention", "chunked_attention"})
_MASKED_ATTENTION = ("eager", "sdpa")


class Unsupported(ValueError):
    """Says why the engine cannot run a call, which transformers then decodes from its start."""


def unsupported_model(wrapped: PreTrainedModel) -> str | None:
    """What rules out every runner, and can be seen without a pass."""
    model = unwrap(wrapped)
    config = model.config.get_text_config(decoder=True)
    if not _inherits(model, SAMPLING_LOOP):
        return "has a decoding loop of its own"
    if not takes_dynamic_cache(model):
        return "has a kind of cache that cannot roll back"
    both_ways = getattr(config, "use_bidirectional_attention", None) not in (None, False, "vision")
    if both_ways or not getattr(config, "is_causal", True):
        return "attends in both directions"
    if model.training and model.is_gradient_checkpointing:
        return "is training with gradient checkpointing, which turns its cache off (call `.eval()`)"
    if _adapter_changes_inputs(wrapped, model):
        return "has an adapter that rewrites its inputs, as prompt tuning does"
    return None


def unsupported_runner(model: PreTrainedModel, kind: RunnerKind) -> str | None:
    """Runs a trial of a few short passes: on a tiny replica, for a tested architecture."""
    if kind != "chain" and not _takes_masks_and_positions(model):
        return "cannot run in KV slots"
    attention = attention_back_end(model.config.get_text_config(decoder=True))
    is_known = (
        model_info(model).is_tested and _has_stock_inputs(model) and attention in _MASKED_ATTENTION
    )
    if is_known and passes_on_replica(model, kind, stock_forward):
        return None
    if failure := probe_failure(model, kind, stock_forward):
        advice = ", perhaps through dropout (call `.eval()`)" if model.training else ""
        return f"failed a trial{advice}: {failure}"
    return None


def runs_in_slots(model: PreTrainedModel, kind: RunnerKind) -> bool:
    """Whether the core or its own forward can. A tested architecture's is quicker to ask."""
    is_candidate = not model_info(model).is_tested and _has_stock_inputs(model)
    return (is_candidate and not why_not_core(model)) or not unsupported_runner(model, kind)


def shares_activation_scale(model: PreTrainedModel) -> bool:
    """After torch's `quantize_dynamic`, a token's logits depend on the others in its pass."""
    return any(DYNAMIC_INT8_WEIGHTS in submodules(each) for each in model.modules())


def has_own_generate(model: PreTrainedModel) -> bool:
    return not _inherits(unwrap(model), "generate")


def hands_arguments_on(model: PreTrainedModel) -> bool:
    """Whether a model's own `generate` calls another, with the arguments that it does not know."""
    code = inspect.unwrap(type(unwrap(model)).generate).__code__
    takes_any = bool(code.co_flags & inspect.CO_VARKEYWORDS)
    return takes_any and any(name.startswith("generate") for name in code.co_names)


def _takes_masks_and_positions(model: PreTrainedModel) -> bool:
    config = model.config.get_text_config(decoder=True)
    if attention_back_end(config) not in _MASKED_ATTENTION:
        return False
    if not set(getattr(config, "layer_types", None) or ()) <= _MASKED_LAYERS:
        return False
    # The slot runner calls `forward` itself, which is all that a multimodal class does with text.
    is_known = (model_info(model).is_tested or is_multimodal(model)) and _has_stock_inputs(model)
    if not (is_known or _inherits(model, "prepare_inputs_for_generation")):
        return False
    parameters = inspect.signature(type(model).forward).parameters
    return model_info(model).is_tested or (
        {"position_ids", "cache"} <= set(parameters)
        and takes_attention_back_end(model)
        and _inherits(model, NEXT_INPUTS)
        and not model.config.is_encoder_decoder
        and not (getattr(config, "alibi", False) or getattr(config, "add_cross_attention", False))
    )


def _has_stock_inputs(model: PreTrainedModel) -> bool:
    return bool(type(model).prepare_inputs_for_generation.__module__.startswith("transformers."))


def _inherits(model: PreTrainedModel, method: str) -> bool:
    return getattr(type(model), method) is getattr(GenerationMixin, method)


def _adapter_changes_inputs(wrapped: PreTrainedModel, model: PreTrainedModel) -> bool:
    # During its own `generate`, PEFT puts its input preparation on the bare model.
    if getattr(model.prepare_inputs_for_generation, "__self__", model) is not model:
        return True
    return any(
        adapter.is_prompt_learning or getattr(adapter, "alora_invocation_tokens", None)
        for adapter in getattr(wrapped, "peft_config", {}).values()
    )


def is_tied_to_rows(model: PreTrainedModel, rows: int) -> bool:
    """PEFT's `adapter_names` go by a row's place in the batch, which only a chain keeps."""
    return rows > 1 and any(map(adapter_name_hooks, model.modules()))
