"""Says why the engine cannot run a call. Each check returns the cause, or None."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import distributed
from transformers import DynamicCache, GenerationMixin, StaticCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.distributed.fsdp import is_fsdp_managed_module
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled

from hf_ahsd.integration.processors import is_stateless
from hf_ahsd.integration.request import Request
from hf_ahsd.integration.settings import generation_setting
from hf_ahsd.integration.stopping import Stopping
from hf_ahsd.models.compat import CACHE_ARGUMENT
from hf_ahsd.models.probe import probe_failure
from hf_ahsd.models.traits import is_tested, read_traits

# Settings that select another way of decoding as soon as they are set.
_OTHER_METHODS = (
    "assistant_early_exit",
    "assistant_ensemble_weight",
    "constraints",
    "dola_layers",
    "force_words_ids",
    "penalty_alpha",
    "speculation_type",
    "token_healing",
    "use_mtp",
)
_OTHER_OUTPUTS = ("output_attentions", "output_hidden_states")
_OTHER_ARGUMENTS = ("custom_generate", "synced_gpus", "adapter_names", "inputs_embeds")
_HANDLED_INPUTS = frozenset({"position_ids", "logits_to_keep", "use_cache"})
_MOST_VOCABULARY_PADDING = 1024  # models of one family pad their embeddings by a few hundred rows


def unwrap(model: Any) -> Any:
    """The transformers model inside `torch.compile` and PEFT wrappers."""
    model = getattr(model, "_orig_mod", model)
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def call_obstacle(model: Any, draft: Any, arguments: Mapping[str, Any]) -> str | None:
    """What can be seen before `generate` has prepared the call."""
    if cause := _model_obstacle(model):
        return f"the model {cause}"
    if is_sharded(model):
        return "the weights are sharded, so all processes have to run the same passes"
    if (generation_setting(model, arguments, "num_beams") or 1) > 1:
        return "`num_beams` asks for beam search"
    for name in (*_OTHER_METHODS, *_OTHER_OUTPUTS):
        if generation_setting(model, arguments, name):
            return f"`{name}` is set"
    for name in _OTHER_ARGUMENTS:
        if arguments.get(name) is not None and arguments[name] is not False:
            return f"`{name}` is set"
    cache_kind = generation_setting(model, arguments, "cache_implementation")
    if cache_kind not in (None, "dynamic", "static", "hybrid", "sliding_window"):
        return f"`cache_implementation` is {cache_kind!r}"
    if draft is not None and has_other_tokenizer(model, draft, arguments):
        return "the draft has a different tokenizer"
    if draft is not None and (cause := _model_obstacle(draft)):
        return f"the draft {cause}"
    return None


def request_obstacle(request: Request, draft: Any) -> str | None:
    """What shows in the prepared call. The only check that runs a pass comes last."""
    if inputs := sorted(set(request.model_inputs) - _HANDLED_INPUTS):
        return f"the model is also given `{'`, `'.join(inputs)}`"
    for processor in request.processors:
        if not is_stateless(processor):
            return (
                f"the logits processor {type(processor).__name__} may keep state "
                "(if it does not, give it the attribute `stateless = True`)"
            )
    traits = read_traits(request.model)
    if Stopping.sort(request.criteria, rows=1).max_length > traits.exact_length:
        return f"{traits.exact_length_cause} changes attention past {traits.exact_length} tokens"
    if cause := _layout_obstacle(request, any(traits.windows.values())) or _cache_obstacle(request):
        return cause
    for role, model in (("model", request.model), ("draft", unwrap(draft))):
        if model is not None and not is_tested(model) and (failure := probe_failure(model)):
            return f"the {role}'s architecture failed a trial pass ({failure})"
    return None


def is_sharded(model: Any) -> bool:
    """Whether `generate` would turn `synced_gpus` on by itself."""
    several = (
        distributed.is_available()
        and distributed.is_initialized()
        and distributed.get_world_size() > 1
    )
    return several and (is_deepspeed_zero3_enabled() or is_fsdp_managed_module(unwrap(model)))


def has_other_tokenizer(model: Any, draft: Any, arguments: Mapping[str, Any]) -> bool:
    ours, theirs = arguments.get("tokenizer"), arguments.get("assistant_tokenizer")
    if theirs is not None:
        return ours is None or (ours is not theirs and ours.get_vocab() != theirs.get_vocab())
    sizes = [each.config.get_text_config(decoder=True).vocab_size for each in (model, draft)]
    return bool(abs(sizes[0] - sizes[1]) > _MOST_VOCABULARY_PADDING)


def _model_obstacle(wrapped: Any) -> str | None:
    model = unwrap(wrapped)
    config = model.config.get_text_config(decoder=True)
    if model.config.is_encoder_decoder or getattr(config, "add_cross_attention", False):
        return "is an encoder-decoder"
    kinds = set(getattr(config, "layer_types", None) or ())
    kinds -= {"full_attention", "sliding_attention", "chunked_attention"}
    if kinds or getattr(model, "_is_stateful", False):
        return f"has recurrent or other special layers ({', '.join(sorted(kinds)) or 'stateful'})"
    if config._attn_implementation not in ("eager", "sdpa"):
        return f"uses {config._attn_implementation} attention, not 'sdpa' or 'eager'"
    if getattr(config, "use_bidirectional_attention", None) or not getattr(
        config, "is_causal", True
    ):
        return "attends in both directions"
    if model.training and model.is_gradient_checkpointing:
        return "is training with gradient checkpointing, which turns its cache off"
    if _adapter_changes_inputs(wrapped, model):
        return "has an adapter that rewrites its inputs, as prompt tuning does"
    for name in ("generate", "prepare_inputs_for_generation"):
        method = getattr(type(model), name)
        is_known = is_tested(model) and method.__module__.startswith("transformers.")
        if method is not getattr(GenerationMixin, name) and not is_known:
            return f"has its own `{name}`"
    if is_tested(model):
        return None
    parameters = inspect.signature(type(model).forward).parameters
    if getattr(config, "alibi", False) or not {"position_ids", CACHE_ARGUMENT} <= set(parameters):
        return "takes no `position_ids` or no cache (ALiBi and recurrent models are like this)"
    if not model._supports_attention_backend:
        return "has attention code that is not known to follow a custom mask"
    return None


def _adapter_changes_inputs(wrapped: Any, model: Any) -> bool:
    # During its own `generate`, PEFT puts its input preparation on the bare model.
    if getattr(model.prepare_inputs_for_generation, "__self__", model) is not model:
        return True
    return any(
        adapter.is_prompt_learning or getattr(adapter, "alora_invocation_tokens", None)
        for adapter in getattr(wrapped, "peft_config", {}).values()
    )


def _layout_obstacle(request: Request, has_window: bool) -> str | None:
    mask, positions = request.mask, request.model_inputs.get("position_ids")
    if mask.shape != request.input_ids.shape or (
        positions is not None and positions.shape[-1] != mask.shape[1]
    ):
        return "`input_ids` does not hold the whole text that the mask or the cache covers"
    if not mask[:, -1].all():
        return "the batch is padded on the right"
    if has_window and (mask[:, :-1] & ~mask[:, 1:]).any():
        return "`attention_mask` has gaps, which a sliding window would count"
    if positions is not None and ((positions.cpu() != mask.cumsum(1) - 1) & mask).any():
        return "`position_ids` do not count the unmasked tokens from 0"
    return None


def _cache_obstacle(request: Request) -> str | None:
    cache = request.cache
    if cache is None:
        return None
    if type(cache) not in (DynamicCache, StaticCache) or cache.offloading:
        return f"the cache is a {type(cache).__name__} that AHSD cannot fill"
    if not request.past_length:
        return None
    if any(type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) for layer in cache.layers):
        return f"the cache is a {type(cache).__name__} that already holds tokens"
    rows, columns = request.input_ids.shape
    if request.past_length >= columns or len(cache.layers[0].keys) != rows:
        return "the cache is not a shorter prefix of every row of `input_ids`"
    return None
