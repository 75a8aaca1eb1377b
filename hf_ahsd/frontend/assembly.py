"""Builds the speculator that a plan calls for, and tells which calls can use the same one."""

import dataclasses
import functools
import warnings
from typing import Any, NamedTuple, cast

import torch
from transformers import LogitsProcessorList

from hf_ahsd.drafts.forward import DraftForward, draft_method
from hf_ahsd.drafts.heads.runner import HeadRunner, head_cost, head_method, is_head
from hf_ahsd.drafts.mapping.runner import MappedRunner
from hf_ahsd.drafts.proposers.draft_model import ModelProposer
from hf_ahsd.drafts.proposers.generator import GeneratorProposer
from hf_ahsd.drafts.proposers.lookup import LookupProposer
from hf_ahsd.engine.prefill import Prefiller, Reader
from hf_ahsd.engine.proposer import Proposer
from hf_ahsd.engine.request import Blueprint
from hf_ahsd.engine.sampling.processors import is_stateless
from hf_ahsd.engine.schedule.draft_scheduler import DraftScheduler
from hf_ahsd.engine.schedule.horizon import Horizon
from hf_ahsd.engine.schedule.scheduler import Scheduler
from hf_ahsd.engine.speculator import Speculator
from hf_ahsd.executor.costs import Method, estimate_cost
from hf_ahsd.executor.kv.prefixes import Prefixes
from hf_ahsd.executor.model.info import UNBOUNDED, ModelInfo, model_info
from hf_ahsd.executor.model.stock_code import has_hidden_state
from hf_ahsd.executor.prompt import Prompt
from hf_ahsd.executor.runners.base import ModelRunner
from hf_ahsd.executor.runners.slots import SelfDraftRunner, SlotRunner
from hf_ahsd.frontend.footprint import footprint_of
from hf_ahsd.frontend.planning.plan import ExecutionPlan
from hf_ahsd.frontend.planning.settings import Settings
from hf_ahsd.frontend.runners import (
    build_draft,
    build_target,
    follows_chat,
    holder_of_cache,
    runs_in_core,
)
from hf_ahsd.kernels.timings.curves import Costs, PassCost
from hf_ahsd.support.arithmetic import ceil_div
from hf_ahsd.support.compat import CANDIDATE_FACTORY
from hf_ahsd.support.model_kinds import unwrap

_SHIPPED_BLOCK = 6  # tokens a round, for such a head whose config names no number
# A chunk bounds the mask and the activations. A CPU's products are at full speed well below its
# figure, where an accelerator needs thousands of tokens. Other calls wait for each one.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 512, 4096
_SHARED_CPU_CHUNK, _SHARED_ACCELERATOR_CHUNK = 144, 2048
_THREADS_PER_CHUNK = 4
_HOOKED = (
    "AHSD does not use the prefix cache for this model, because a hook or a patched forward could "
    "change its keys and values unseen."
)


class Weights(NamedTuple):
    """What tells the states of this target and this draft from those of any others."""

    target: object = None
    draft: object = None
    #: Whether equal weights are sure to give equal states.
    are_known: bool = True


_ANY_WEIGHTS = Weights()


def blueprint_for(plan: ExecutionPlan, slots: int, has_many_rows: bool = False) -> Blueprint:
    """It reads the weights here, in the caller's thread, so that no running row waits for that."""
    settings, weights = plan.settings, _identify_weights(plan)
    config, chunk_sizes = settings.config, _chunk_sizes(plan)
    mode = torch.is_inference_mode_enabled()
    key = None
    is_bound_to_call = settings.generator is not None or follows_chat(plan) or plan.stand_in
    if settings.shared is not None and plan.admits_any_time and not is_bound_to_call:
        key = (
            *(plan.model, plan.device, slots, chunk_sizes, mode, torch.get_num_threads()),
            *(settings.draft, settings.self_draft, settings.tokenizers, settings.prefix_cache),
            *(settings.costs, settings.max_block, config.adaptive_blocks, config.block_buckets),
            *(config.lookup, config.draft_precision, config.cuda_graphs, weights),
        )
    has_limit = settings.max_kv_memory is not None
    footprint = footprint_of(plan, slots, max(chunk_sizes)) if has_limit else None
    build = functools.partial(build_speculator, plan, slots, weights, has_many_rows, mode)
    return Blueprint(build, slots, plan.device, key, footprint)


def build_speculator(
    plan: ExecutionPlan,
    slots: int = 1,
    weights: Weights = _ANY_WEIGHTS,
    has_many_rows: bool = False,
    in_inference_mode: bool = False,
) -> Speculator:
    model, settings, device = plan.model, plan.settings, plan.device
    if settings.drafts_from_states and settings.generator is None and plan.prompt is not None:
        settings = _with_shipped_generator(settings, plan.prompt)
    config, info = settings.config, model_info(model)
    horizon, (target_chunk, draft_chunk) = _horizon(info, settings, plan), _chunk_sizes(plan)
    prefixes = _prefixes(settings, (settings.features(model), weights.target))
    target = build_target(plan, slots, prefixes if weights.are_known else None)
    own_method = Method("core" if runs_in_core(target) else "stock")
    cost = settings.costs.target if settings.costs else estimate_cost(model, own_method)
    if config.cuda_graphs and settings.draft is None:
        raise ValueError("cuda_graphs=True needs a draft model, as `assistant_model`.")

    proposer: Proposer = LookupProposer(not config.adaptive_blocks, config.lookup)
    scheduler, draft_reader = Scheduler(target, cost, config, horizon), None
    if (generator := settings.generator) is not None:
        proposer = GeneratorProposer(generator, has_many_rows, info.vocabulary, device)
        if settings.drafts_from_states:
            proposer.draft_from_states_of(target)
        # The generator sizes its own blocks, so it is asked every round and they are kept whole.
        whole_blocks = dataclasses.replace(config, adaptive_blocks=False, lookup=True)
        scheduler = Scheduler(target, cost, whole_blocks, horizon)
    elif settings.has_draft_model:
        source = unwrap(settings.draft) or model
        draft, method = _draft_runner(plan, source, target, slots, weights)
        proposer, draft_reader = (
            ModelProposer(draft, config.lookup, device),
            Reader(draft, draft_chunk),
        )
        costs = settings.costs or Costs(cost, _draft_cost(source, method, model))
        # A draft that gets the text in its own tokens watches its own context.
        is_mapped = isinstance(draft, MappedRunner) and plan.draft != "chain"
        context = UNBOUNDED if is_mapped or is_head(source) else model_info(source).context
        scheduler = DraftScheduler(
            target,
            draft,
            LookupProposer(False, config.lookup),
            costs,
            config,
            horizon,
            context,
            draft_chunk,
        )
    prefiller = Prefiller(Reader(target, target_chunk), draft_reader)
    return Speculator(scheduler, proposer, target, prefiller, horizon, device, in_inference_mode)


def _draft_runner(
    plan: ExecutionPlan, source: Any, target: ModelRunner, slots: int, weights: Weights
) -> tuple[ModelRunner, Method]:
    settings = plan.settings
    if is_head(source):
        method = head_method(source, settings.config)
        holder = cast(SlotRunner, holder_of_cache(target))
        return HeadRunner(source, method, plan.model, holder, slots), method
    method = draft_method(source, settings.config, settings.self_draft)
    if settings.self_draft and plan.draft == "slots" and isinstance(target, SlotRunner):
        return SelfDraftRunner(DraftForward(source, method), slots, target), method
    return build_draft(plan, method, slots, _prefixes(settings, (method, weights.draft))), method


def _draft_cost(source: Any, method: Method, model: Any) -> PassCost:
    return head_cost(source, method, model) if is_head(source) else estimate_cost(source, method)


def _prefixes(settings: Settings, weights: object) -> Prefixes | None:
    return None if settings.prefix_cache is None else settings.prefix_cache.for_weights(weights)


def _identify_weights(plan: ExecutionPlan) -> Weights:
    """Only what outlasts a call needs them. Passes read the target's matrices where they lie."""
    settings = plan.settings
    if (shared := settings.shared) is None:
        return _ANY_WEIGHTS
    keeps_states = shared.prefix_cache is not None
    if is_hooked := keeps_states and has_hidden_state(plan.model):
        warnings.warn(_HOOKED, stacklevel=2)
    target = shared.behaviour_of(plan.model, keeps_states or settings.self_draft)
    draft = target if settings.draft is None else shared.behaviour_of(unwrap(settings.draft), True)
    return Weights(target, draft, not is_hooked)


def _chunk_sizes(plan: ExecutionPlan) -> tuple[int, int]:
    """The target's and the draft's."""
    on_cpu = plan.device.type == "cpu"
    usual = own = _CPU_CHUNK if on_cpu else _ACCELERATOR_CHUNK
    if plan.settings.batches_calls:
        # More threads read more tokens in the time for which running answers can be held up.
        on_these_threads = _SHARED_CPU_CHUNK * ceil_div(torch.get_num_threads(), _THREADS_PER_CHUNK)
        own = min(on_these_threads, usual) if on_cpu else _SHARED_ACCELERATOR_CHUNK
    own = plan.generation_config.prefill_chunk_size or own
    return own, usual


def _horizon(info: ModelInfo, settings: Settings, plan: ExecutionPlan) -> Horizon:
    if plan.prompt is None or "chain" not in (plan.target, plan.draft):
        return Horizon(settings.max_block, info.context, prefills=not plan.admits_any_time)
    width = plan.prompt.mask.shape[1]
    return Horizon(
        settings.max_block, info.context, True, width, info.stepwise, plan.written_before
    )


def _with_shipped_generator(settings: Settings, prompt: Prompt) -> Settings:
    """transformers knows how to draft with the heads that come with a model."""
    generator = getattr(prompt.model, CANDIDATE_FACTORY)(
        generation_config=prompt.config,
        input_ids=prompt.input_ids,
        inputs_tensor=prompt.source,
        logits_processor=LogitsProcessorList(filter(is_stateless, prompt.processors)),
        model_kwargs=prompt.inputs,
        assistant_model=settings.draft,
    )
    if getattr(generator, "num_assistant_tokens", 0) is None:
        generator.num_assistant_tokens = min(settings.max_block, _SHIPPED_BLOCK)
    return dataclasses.replace(settings, generator=generator, draft=None)
