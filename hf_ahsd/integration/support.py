"""Decides how a call runs: on which adapters, or else why transformers has to decode it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import distributed
from transformers import DynamicCache, StaticCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.distributed.fsdp import is_fsdp_managed_module
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled

from hf_ahsd.integration.abilities import adapter_obstacle, model_obstacle, unwrap
from hf_ahsd.integration.draft_inputs import MEDIA, encoder_obstacle, sees_media
from hf_ahsd.integration.processors import is_stateless
from hf_ahsd.integration.settings import Settings, generation_setting
from hf_ahsd.integration.stopping import Stopping
from hf_ahsd.models.adapter import AdapterKind, ModelAdapter
from hf_ahsd.models.attention import is_compiled
from hf_ahsd.models.compat import CACHE_ARGUMENT
from hf_ahsd.models.draft import has_lean_form
from hf_ahsd.models.forwards import suits_core
from hf_ahsd.models.prompt import Prompt, is_dynamic, self_attention
from hf_ahsd.models.traits import hears_encoder, is_multimodal, read_traits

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
)
_OTHER_OUTPUTS = ("output_attentions", "output_hidden_states")
_OTHER_ARGUMENTS = ("custom_generate", "synced_gpus", "adapter_names")
_PLAIN_INPUTS = frozenset(
    {"attention_mask", "position_ids", "logits_to_keep", "use_cache", CACHE_ARGUMENT}
)
_TOKEN_TYPES = frozenset({"token_type_ids", "mm_token_type_ids"})
_WHISPER_INPUTS = frozenset({"encoder_outputs", "decoder_attention_mask", "decoder_position_ids"})
_MOST_VOCABULARY_PADDING = 1024  # models of one family pad their embeddings by a few hundred rows


@dataclass(frozen=True)
class Route:
    """How the engine runs one prepared call."""

    target: AdapterKind = "lanes"
    draft: AdapterKind = "lanes"
    #: The call, which any but plain lanes need: as prepared, and as the user gave it.
    prompt: Prompt | None = None
    given: Mapping[str, Any] = field(default_factory=dict)
    #: Takes the target's place, to try a draft on a text that is known.
    stand_in: ModelAdapter | None = None

    @property
    def keeps_state(self) -> bool:
        """Whether a logits processor may, and so has to be called in order."""
        return self.prompt is not None and not all(map(is_stateless, self.prompt.processors))

    @property
    def admits_any_time(self) -> bool:
        """Whether a new row can take a finished one's place."""
        return self.target == self.draft == "lanes"


def call_obstacle(model: Any, settings: Settings, arguments: Mapping[str, Any]) -> str | None:
    """What can be seen before `generate` has prepared the call."""
    if cause := model_obstacle(model):
        return f"the model {cause}"
    if is_sharded(model):
        return "the weights are sharded, so all processes have to run the same passes"
    if (generation_setting(model, arguments, "num_beams") or 1) > 1:
        return "`num_beams` asks for beam search (pass `num_beams=1`)"
    for name in (*_OTHER_METHODS, *_OTHER_OUTPUTS):
        if generation_setting(model, arguments, name):
            return f"`{name}` is set (leave it out)"
    for name in _OTHER_ARGUMENTS:
        if arguments.get(name) is not None and arguments[name] is not False:
            return f"`{name}` is set (leave it out)"
    cache_kind = generation_setting(model, arguments, "cache_implementation")
    if cache_kind not in (None, "dynamic", "static", "hybrid", "sliding_window"):
        return f"`cache_implementation` is {cache_kind!r} (leave it out)"
    if settings.draft is None or settings.drafts_from_states:
        return None
    if has_other_tokenizer(model, settings) and None in (settings.tokenizers or [None]):
        return "the draft has a different tokenizer (pass `tokenizer` and `assistant_tokenizer`)"
    if cause := model_obstacle(settings.draft):
        return f"the draft {cause}"
    return None


def choose_route(prompt: Prompt, settings: Settings, given: Mapping[str, Any]) -> Route | str:
    """The ablest adapters that can run the call, or else what is in the way."""
    for name in _OTHER_OUTPUTS:  # a model's own `generate` may have asked for them
        if getattr(prompt.config, name):
            return f"`{name}` is set, as `return_token_timestamps` sets it (leave it out)"
    if prompt.model._valid_auto_compile_criteria(prompt.inputs, prompt.config) or (
        is_compiled(prompt.model) and type(self_attention(prompt.cache)) is StaticCache
    ):
        return (
            "a static cache asks for a compiled step, which takes passes of one shape "
            "(use a dynamic cache to run AHSD)"
        )
    if cause := _text_obstacle(prompt, settings):
        return cause

    target = None if settings.drafts_from_states else _lanes_for(prompt)
    if target is None or adapter_obstacle(prompt.model, target):
        target = "chain"
        if cause := _chain_obstacle(prompt):
            return cause
    if settings.drafts_from_states or not (settings.draft is not None or settings.self_draft):
        return Route(target, "lanes", prompt, given)

    draft = prompt.model if settings.self_draft else unwrap(settings.draft)
    if cause := encoder_obstacle(draft, prompt, given, settings):
        return cause
    reads_more = hears_encoder(draft) or sees_media(draft, prompt, given, settings)
    kind: AdapterKind = "prefilled lanes" if reads_more else "lanes"
    if (
        settings.config.draft_precision != "stock"
        and not settings.self_draft
        and (suits_core(draft) or has_lean_form(draft))
    ):
        return Route(target, kind, prompt, given)  # whatever attention it was loaded with
    if adapter_obstacle(draft, kind) and (cause := adapter_obstacle(draft, kind := "chain")):
        return f"the draft {cause}"
    return Route(target, kind, prompt, given)


def is_sharded(model: Any) -> bool:
    """Whether `generate` would turn `synced_gpus` on by itself."""
    several = (
        distributed.is_available()
        and distributed.is_initialized()
        and distributed.get_world_size() > 1
    )
    return several and (is_deepspeed_zero3_enabled() or is_fsdp_managed_module(unwrap(model)))


def has_other_tokenizer(model: Any, settings: Settings) -> bool:
    if settings.tokenizers is not None:
        return True
    sizes = [read_traits(each).vocabulary for each in (model, settings.draft)]
    return abs(sizes[0] - sizes[1]) > _MOST_VOCABULARY_PADDING


def _text_obstacle(prompt: Prompt, settings: Settings) -> str | None:
    mask, positions = prompt.mask, prompt.positions
    text = prompt.input_ids if prompt.embeddings is None else prompt.embeddings
    if mask.shape != text.shape[:2] or (
        positions is not None and positions.shape[-1] != mask.shape[1]
    ):
        return "`input_ids` lacks text that the mask or the cache covers (pass the whole text)"
    if prompt.past_length >= mask.shape[1]:
        return "the cache is not shorter than `input_ids`"
    if settings.drafts_from_states and not (len(mask) == 1 and mask.all()):
        return "this kind of draft takes one prompt at a time, with no padding"
    return None


def _lanes_for(prompt: Prompt) -> AdapterKind | None:
    """The kind of lanes that the inputs call for, if any can run them."""
    model, mask, positions = prompt.model, prompt.mask, prompt.positions
    traits = read_traits(model)
    has_gaps = bool((mask[:, :-1] & ~mask[:, 1:]).any())
    if _longest_text(prompt) > traits.exact_length or not _lanes_can_fill(prompt):
        return None
    if not mask[:, -1].all() or (has_gaps and any(traits.windows.values())):
        return None

    others = {name for name, value in prompt.inputs.items() if not _is_blank(model, name, value)}
    others -= _PLAIN_INPUTS
    if hears_encoder(model):
        is_complete = "encoder_outputs" in others and others <= _WHISPER_INPUTS
        return "prefilled lanes" if is_complete and _keeps_dynamic_cache(prompt) else None
    counts = positions is None or not ((positions.cpu() != mask.cumsum(1) - 1) & mask).any()
    if counts and not others:
        return "lanes"
    # These bear on the prompt alone. Any other input may be needed at every step.
    media = MEDIA | _TOKEN_TYPES | {"mm_encoder_outputs"} if is_multimodal(model) else set()
    is_spent = others <= {"inputs_embeds", *media}
    return "prefilled lanes" if is_spent and _keeps_dynamic_cache(prompt) else None


def _is_blank(model: Any, name: str, value: Any) -> bool:
    """Multimodal processors and classes add these to a prompt that has no image."""
    if name in _TOKEN_TYPES and value is not None:
        return is_multimodal(model) and not value.any()
    return value is None or (name == "mm_encoder_outputs" and len(value) == 0)


def _lanes_can_fill(prompt: Prompt) -> bool:
    cache = self_attention(prompt.cache)
    if cache is None:
        return True
    if type(cache) not in (DynamicCache, StaticCache) or cache.offloading:
        return False
    if not prompt.past_length:
        return True
    layers = [layer for layer in cache.layers if getattr(layer, "keys", True) is not None]
    kinds = {type(layer) for layer in layers}
    is_plain = kinds <= {DynamicLayer, DynamicSlidingWindowLayer}
    return is_plain and len(layers[0].keys) == len(prompt.input_ids)


def _keeps_dynamic_cache(prompt: Prompt) -> bool:
    """Whether the cache is dynamic, or nobody would see a dynamic one take its place."""
    cache = prompt.cache
    if cache is None or is_dynamic(cache):
        return True
    is_seen = getattr(cache, "_is_user_defined", False) or prompt.config.return_dict_in_generate
    return not is_seen and type(self_attention(cache)) is StaticCache


def _chain_obstacle(prompt: Prompt) -> str | None:
    if not _keeps_dynamic_cache(prompt):
        name = type(self_attention(prompt.cache)).__name__
        return f"AHSD cannot roll this {name} back (use a DynamicCache)"
    traits = read_traits(prompt.model)
    switches = _longest_text(prompt) >= traits.stepwise.start
    if switches and len(prompt.input_ids) > 1 and prompt.mask.sum(1).max() < traits.stepwise.stop:
        return (
            f"{traits.exact_length_cause} changes a batch's attention past "
            f"{traits.stepwise.start - 1} tokens (pass one prompt at a time)"
        )
    cause = adapter_obstacle(prompt.model, "chain")
    return cause and f"the model {cause}"


def _longest_text(prompt: Prompt) -> int:
    hidden_columns = prompt.mask.shape[1] - prompt.input_ids.shape[1]
    return Stopping.sort(prompt.criteria, rows=1).max_length + hidden_columns
