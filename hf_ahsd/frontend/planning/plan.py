"""Decides how a call runs: on which runners, or else why transformers has to decode it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import distributed
from transformers import DynamicCache, GenerationConfig, PreTrainedModel, StaticCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer
from transformers.distributed.fsdp import is_fsdp_managed_module
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled

from hf_ahsd.drafts.inputs import MEDIA
from hf_ahsd.drafts.sources.base import DraftSource
from hf_ahsd.engine.params import SpeculationParams
from hf_ahsd.engine.sampling.processors import is_stateless
from hf_ahsd.executor.abilities import (
    Unsupported,
    is_tied_to_rows,
    runs_in_slots,
    shares_activation_scale,
    unsupported_model,
    unsupported_runner,
)
from hf_ahsd.executor.compiled.compiler import Compiler
from hf_ahsd.executor.kv.padded import self_attention
from hf_ahsd.executor.model.info import model_info
from hf_ahsd.executor.prompt import Prompt, is_dynamic
from hf_ahsd.executor.runners.base import ModelRunner, RunnerKind
from hf_ahsd.frontend.planning.compiling import plan_compiling
from hf_ahsd.frontend.planning.settings import Settings, generation_setting
from hf_ahsd.frontend.stopping import Stopping
from hf_ahsd.support.aliases import Arguments
from hf_ahsd.support.compat import is_parallel
from hf_ahsd.support.model_kinds import has_cross_attention, is_multimodal, unwrap

# Settings that select another way of decoding as soon as they are set.
_OTHER_METHODS = (
    "assistant_early_exit assistant_ensemble_weight constraints dola_layers force_words_ids "
    "penalty_alpha speculation_type token_healing"
).split()
_OTHER_OUTPUTS = ("output_attentions", "output_hidden_states")
_OTHER_ARGUMENTS = ("custom_generate", "synced_gpus")
_PLAIN_INPUTS = {"attention_mask", "position_ids", "logits_to_keep", "use_cache", "cache"}
_TOKEN_TYPES = frozenset({"token_type_ids", "mm_token_type_ids"})
_WHISPER_INPUTS = frozenset({"encoder_outputs", "decoder_attention_mask", "decoder_position_ids"})
_HANDOVER_MARGIN = 2  # so that the chain's first pass still lies below the limit


@dataclass(frozen=True)
class ExecutionPlan:
    """How the engine runs one prepared call."""

    model: PreTrainedModel
    settings: Settings
    generation_config: GenerationConfig
    #: Where scores are processed.
    device: torch.device
    target: RunnerKind = "slots"
    draft: RunnerKind = "slots"
    #: The prepared call, which every runner but plain slots needs.
    prompt: Prompt | None = None
    #: Takes the target's place, to try a draft on a text that is known.
    stand_in: ModelRunner | None = None
    #: If the text gets this long, it has to leave its KV slot and go on as a chain.
    slots_until: int | None = None
    #: Once it has: how many new tokens it had by then, with which `prompt` now ends.
    written_before: int = 0
    #: If the target's passes are compiled.
    compiler: Compiler | None = None
    #: The name of each row's LoRA adapter, if the core is to pick them.
    adapters: Sequence[str] = ()

    @property
    def keeps_state(self) -> bool:
        """Whether a logits processor may, and so has to be called in order."""
        return self.prompt is not None and not all(map(is_stateless, self.prompt.processors))

    @property
    def admits_any_time(self) -> bool:
        """Whether a new row can take a finished one's place."""
        return self.target == self.draft == "slots"

    @property
    def takes_trees(self) -> bool:
        return "chain" not in (self.target, self.draft)

    @property
    def speculation(self) -> SpeculationParams:
        settings, source = self.settings, self.settings.source
        prior = source.prior()
        if settings.profile is not None:
            prior.acceptance = settings.profile.acceptance
        return SpeculationParams(
            config=settings.config,
            gate=settings.gate,
            prior=prior,
            takes_trees=self.takes_trees and source.branches,
            recycles=source.branches,
            draft_temperature=source.temperature,
            longest_ngram=settings.longest_ngram,
            archive=settings.archive,
            cache_salt=settings.cache_salt,
            prediction=settings.prediction,
        )

    def can_share_passes(self, slots: int) -> bool:
        """Whether its rows can run beside those of other calls, in another thread."""
        if self.prompt is None or not self.admits_any_time or self.settings.source.follows_one_text:
            return False
        ids, info = self.prompt.input_ids, model_info(self.model)
        return bool(
            len(ids) <= (1 if self.keeps_state else slots)
            and not torch.is_autocast_enabled(self.device.type)
            # These could break a pass, and with it every row in that pass.
            and not self.prompt.past_length
            and (self.slots_until or longest_text(self.prompt)) <= info.context + 1
            and ((ids >= 0) & (ids < info.vocabulary)).all()
        )


def check_call(model: PreTrainedModel, settings: Settings, arguments: Arguments) -> None:
    """Raises `Unsupported` for what can be seen before `generate` has prepared the call."""
    if cause := unsupported_model(model):
        raise Unsupported(f"the model {cause}")
    if any(map(is_sharded, filter(None, (model, settings.source.module)))):
        raise Unsupported(
            "the weights are sharded (FSDP, ZeRO-3, or tensor or pipeline parallelism), so all "
            "processes have to run the same passes"
        )
    if shares_activation_scale(model):
        raise Unsupported(
            "the model is dynamically quantized, so the tokens of a pass would share one scale "
            "(use hf_ahsd.Int8Config, which scales each token on its own)"
        )
    if (generation_setting(model, arguments, "num_beams") or 1) > 1:
        raise Unsupported("`num_beams` asks for beam search (pass `num_beams=1`)")
    for name in (*_OTHER_METHODS, *_OTHER_OUTPUTS):
        is_native = name == "speculation_type" and settings.source.reads_target_outputs
        if generation_setting(model, arguments, name) and not is_native:
            raise Unsupported(f"`{name}` is set (leave it out)")
    for name in _OTHER_ARGUMENTS:
        if arguments.get(name) is not None and arguments[name] is not False:
            raise Unsupported(f"`{name}` is set (leave it out)")
    cache_kind = generation_setting(model, arguments, "cache_implementation")
    if cache_kind not in (None, "dynamic", "static", "hybrid", "sliding_window"):
        raise Unsupported(f"`cache_implementation` is {cache_kind!r} (leave it out)")
    settings.source.check_call(model)


def plan_execution(prompt: Prompt, settings: Settings) -> ExecutionPlan:
    """The most capable runners for a prepared call. Raises `Unsupported` if there are none."""
    try:
        return _plan(prompt, settings)
    except Unsupported as reason:
        if not (settings.draft_choice and settings.source.noun):
            raise
        # The user did not ask for this draft, so it must not cost the call its speed.
        explanation = f"{settings.draft_choice} This call goes without it, because {reason}."
        alone = replace(settings, source=DraftSource())
        return _plan(prompt, replace(alone, draft_choice=explanation))


def _plan(prompt: Prompt, settings: Settings) -> ExecutionPlan:
    for name in _OTHER_OUTPUTS:  # a model's own `generate` may have asked for them
        if getattr(prompt.config, name):
            raise Unsupported(
                f"`{name}` is set, as `return_token_timestamps` sets it (leave it out)"
            )
    _check_text(prompt, settings)
    device, target = prompt.input_ids.device, _slots_for(prompt)
    slots_until = None
    if longest_text(prompt) > (exact_length := model_info(prompt.model).exact_length):
        slots_until = exact_length - _HANDOVER_MARGIN
        is_lone_text = target == "slots" and len(prompt.mask) == 1 and prompt.mask.all()
        if not (is_lone_text and prompt.mask.shape[1] < slots_until and _can_run_as_chain(prompt)):
            target = slots_until = None
    if settings.source.reads_target_outputs or is_tied_to_rows(prompt.model, len(prompt.input_ids)):
        target = None
    if target is None or not runs_in_slots(prompt.model, target):
        target, slots_until = "chain", None
    compiler = plan_compiling(prompt, settings, target)
    if target == "chain":
        _check_chain(prompt)
    draft = settings.source.runner_for(prompt, settings.config)
    return ExecutionPlan(
        prompt.model,
        settings,
        prompt.config,
        device,
        target,
        draft,
        prompt,
        slots_until=slots_until,
        compiler=compiler,
    )


def is_sharded(model: PreTrainedModel) -> bool:
    """Whether several processes hold a part of the model each, and so have to work in step."""
    if is_parallel(unwrap(model)):
        return True
    is_grouped = distributed.is_available() and distributed.is_initialized()
    several = is_grouped and distributed.get_world_size() > 1
    return several and (is_deepspeed_zero3_enabled() or is_fsdp_managed_module(unwrap(model)))


def _check_text(prompt: Prompt, settings: Settings) -> None:
    mask, positions = prompt.mask, prompt.positions
    text = prompt.input_ids if prompt.embeddings is None else prompt.embeddings
    numbered = mask if positions is None else positions
    if mask.shape != text.shape[:2] or numbered.shape[-1] != mask.shape[1]:
        raise Unsupported(
            "`input_ids` lacks text that the mask or the cache covers (pass the whole text)"
        )
    if prompt.past_length >= mask.shape[1]:
        raise Unsupported("the cache is not shorter than `input_ids`")
    if settings.source.reads_target_outputs and not (len(mask) == 1 and mask.all()):
        raise Unsupported("this kind of draft takes one prompt at a time, with no padding")


def _slots_for(prompt: Prompt) -> RunnerKind | None:
    """The kind of slot runner that the inputs call for, if any can run them."""
    model, mask, positions = prompt.model, prompt.mask, prompt.positions
    info = model_info(model)
    has_gaps = bool((mask[:, :-1] & ~mask[:, 1:]).any())
    counts_gaps = any(info.windows.values()) or model_info(model).recurrent
    if not _slots_can_fill(prompt):
        return None
    if not mask[:, -1].all() or (has_gaps and counts_gaps):
        return None

    others = {name for name, value in prompt.inputs.items() if not _is_blank(model, name, value)}
    others -= _PLAIN_INPUTS
    if has_cross_attention(model):
        is_complete = "encoder_outputs" in others and others <= _WHISPER_INPUTS
        return "prefilled slots" if is_complete and _keeps_dynamic_cache(prompt) else None
    counts = positions is None or not ((positions.cpu() != mask.cumsum(1) - 1) & mask).any()
    if counts and not others:
        return "slots"
    # These bear on the prompt alone. Any other input may be needed at every step.
    media = MEDIA | _TOKEN_TYPES | {"mm_encoder_outputs"} if is_multimodal(model) else set()
    is_spent = others <= {"inputs_embeds", *media}
    return "prefilled slots" if is_spent and _keeps_dynamic_cache(prompt) else None


def _is_blank(model: PreTrainedModel, name: str, value: Any) -> bool:
    """Multimodal processors and classes add these to a prompt that has no image."""
    if name in _TOKEN_TYPES and value is not None:
        return is_multimodal(model) and not value.any()
    return value is None or (name == "mm_encoder_outputs" and len(value) == 0)


def _slots_can_fill(prompt: Prompt) -> bool:
    cache = self_attention(prompt.cache)
    if cache is None:
        return True
    if type(cache) not in (DynamicCache, StaticCache) or cache.offloading:
        return False
    if not prompt.past_length:
        return True
    layers = [layer for layer in cache.layers if getattr(layer, "keys", True) is not None]
    kinds = {type(layer) for layer in layers}
    is_plain = kinds <= {DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer}
    rows = {len(layer.keys) for layer in layers if hasattr(layer, "keys")}
    return is_plain and rows == {len(prompt.input_ids)}


def _keeps_dynamic_cache(prompt: Prompt) -> bool:
    """Whether the cache is dynamic, or nobody would see a dynamic one take its place."""
    cache = prompt.cache
    if cache is None or is_dynamic(cache):
        return True
    return not prompt.shows_cache and type(self_attention(cache)) is StaticCache


def _can_run_as_chain(prompt: Prompt) -> bool:
    return _keeps_dynamic_cache(prompt) and not unsupported_runner(prompt.model, "chain")


def _check_chain(prompt: Prompt) -> None:
    if not _keeps_dynamic_cache(prompt):
        name = type(self_attention(prompt.cache)).__name__
        raise Unsupported(f"AHSD cannot roll this {name} back (use a DynamicCache)")
    info = model_info(prompt.model)
    switches = longest_text(prompt) >= info.stepwise.start
    if switches and len(prompt.input_ids) > 1 and prompt.mask.sum(1).max() < info.stepwise.stop:
        raise Unsupported(
            f"{info.exact_length_cause} changes a batch's attention past "
            f"{info.stepwise.start - 1} tokens (pass one prompt at a time)"
        )
    if cause := unsupported_runner(prompt.model, "chain"):
        raise Unsupported(f"the model {cause}")


def longest_text(prompt: Prompt) -> int:
    hidden_columns = prompt.mask.shape[1] - prompt.input_ids.shape[1]
    return Stopping.sort(prompt.criteria, rows=1).max_length + hidden_columns
