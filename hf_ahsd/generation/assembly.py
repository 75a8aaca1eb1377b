"""Builds the engine and its rows for one call."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from transformers import LogitsProcessorList

from hf_ahsd.accept.coupled import CoupledPolicy
from hf_ahsd.accept.gate import ConfidenceGate, Gatekeeper
from hf_ahsd.accept.greedy import GreedyPolicy
from hf_ahsd.accept.policy import AcceptancePolicy
from hf_ahsd.accept.rules import Rules
from hf_ahsd.accept.sampling import SamplingPolicy
from hf_ahsd.costs.curves import Costs
from hf_ahsd.costs.estimate import Method, estimate_cost
from hf_ahsd.eagle.runner import HeadRunner, head_method, is_head
from hf_ahsd.engine.speculator import Engine
from hf_ahsd.forward.draft import DraftForward, draft_method
from hf_ahsd.generation.callbacks.processors import RowView, is_stateless, row_scorer
from hf_ahsd.generation.callbacks.stateful import BatchCohort
from hf_ahsd.generation.callbacks.stopping import Stopping
from hf_ahsd.generation.inputs import source_rows, token_rows
from hf_ahsd.generation.planning.plan import ExecutionPlan
from hf_ahsd.generation.planning.settings import Settings
from hf_ahsd.generation.runners import build_draft, build_target, holder_of_cache, runs_in_core
from hf_ahsd.introspect.traits import UNBOUNDED, Traits, read_traits, unwrap
from hf_ahsd.propose.draft_model import ModelProposer
from hf_ahsd.propose.generator import GeneratorProposer
from hf_ahsd.propose.lookup import LookupProposer
from hf_ahsd.propose.proposer import Proposer
from hf_ahsd.runner.base import ModelRunner
from hf_ahsd.runner.mapped import MappedRunner
from hf_ahsd.runner.slots import SelfDraftRunner, SlotRunner
from hf_ahsd.schedule.draft_scheduler import DraftScheduler
from hf_ahsd.schedule.horizon import Horizon
from hf_ahsd.schedule.scheduler import Scheduler
from hf_ahsd.sequence.budget import Budget
from hf_ahsd.sequence.estimator import AcceptanceEstimator, LookupEstimator
from hf_ahsd.sequence.ngrams import NgramIndex
from hf_ahsd.sequence.row import Row
from hf_ahsd.support.compat import CANDIDATE_FACTORY

_SIBLINGS = 4  # candidates at a position; a draft's fifth choice is seldom the target's
_LARGE_BUDGET = 0.1
_SHIPPED_BLOCK = 6  # tokens a round, for such a head whose config names no number
# An int8 copy and its target disagree only where the best logits lie within rounding of each other.
# At this temperature the copy's top probability reads as its chance of being right: 0.5 at a tie,
# and 0.99 at a margin of 0.5 nats.
_SELF_DRAFT_TEMPERATURE = 0.11


def build_engine(plan: ExecutionPlan, slots: int = 1, rows: int = 1) -> Engine:
    """An engine for `rows` rows, `slots` of them at a time."""
    model, settings, device = plan.model, plan.settings, plan.device
    if settings.drafts_from_states and settings.generator is None:
        settings = _with_shipped_generator(settings, plan.prompt)
    config, traits = settings.config, read_traits(model)
    horizon = _horizon(traits, settings, plan)
    target = build_target(plan, slots, rows)
    own_method = Method("core" if runs_in_core(target) else "stock")
    cost = settings.costs.target if settings.costs else estimate_cost(model, own_method)
    if config.cuda_graphs and settings.draft is None:
        raise ValueError("cuda_graphs=True needs a draft model, as `assistant_model`.")

    proposer: Proposer = LookupProposer(fixed_blocks=not config.adaptive_blocks)
    scheduler = Scheduler(target, cost, config, horizon)
    if (generator := settings.generator) is not None:
        proposer = GeneratorProposer(generator, rows, traits.vocabulary, device)
        if settings.drafts_from_states:
            proposer.draft_from_states_of(target)
        # The generator sizes its own blocks, so it is asked every round and they are kept whole.
        whole_blocks = dataclasses.replace(config, adaptive_blocks=False, lookup=True)
        scheduler = Scheduler(target, cost, whole_blocks, horizon)
    elif settings.has_draft_model:
        source = unwrap(settings.draft) or model
        method = (
            head_method(source, config)
            if is_head(source)
            else draft_method(source, config, settings.self_draft)
        )
        draft: ModelRunner
        if is_head(source):
            draft = HeadRunner(source, method, model, holder_of_cache(target), slots)
        elif settings.self_draft and plan.draft == "slots" and isinstance(target, SlotRunner):
            draft = SelfDraftRunner(DraftForward(model, method), slots, target)
        else:
            draft = build_draft(plan, method, slots, rows)
        proposer = ModelProposer(draft, config.lookup, device)
        costs = settings.costs or Costs(cost, estimate_cost(source, method))
        # A draft that gets the text in its own tokens watches its own context.
        is_mapped = isinstance(draft, MappedRunner) and plan.draft != "chain"
        context = UNBOUNDED if is_mapped or is_head(source) else read_traits(source).context
        usual = _prior(settings, _policy(plan)).acceptance
        scheduler = DraftScheduler(target, draft, costs, config, horizon, context, usual)
    return Engine(scheduler, proposer, target, slots, horizon, device)


def _horizon(traits: Traits, settings: Settings, plan: ExecutionPlan) -> Horizon:
    if plan.prompt is None or "chain" not in (plan.target, plan.draft):
        return Horizon(settings.max_block, traits.context, prefills=not plan.admits_any_time)
    width = plan.prompt.mask.shape[1]
    return Horizon(settings.max_block, traits.context, True, width, traits.stepwise)


def _with_shipped_generator(settings: Settings, prompt: Any) -> Settings:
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


def _policy(plan: ExecutionPlan) -> AcceptancePolicy:
    settings, config = plan.settings, plan.settings.config
    takes_trees = "chain" not in (plan.target, plan.draft) and settings.generator is None
    branches = takes_trees and config.siblings and config.adaptive_blocks
    choices = _SIBLINGS if branches else 1
    if not plan.generation_config.do_sample:
        return GreedyPolicy(choices, _SELF_DRAFT_TEMPERATURE if settings.self_draft else 1.0)
    # Block verification keeps more of a lone chain, and the target's own copy needs no siblings.
    wants_chain = settings.self_draft or _favours_bypass(settings)
    # A drawn chain depends on its length, and so on what else is in a shared engine.
    is_shared = settings.batcher is not None and config.budget == 0
    is_coupled = plan.keeps_state or is_shared or (branches and not wants_chain)
    return CoupledPolicy(choices) if is_coupled else SamplingPolicy()


def _prior(settings: Settings, policy: AcceptancePolicy) -> AcceptanceEstimator:
    """What a row believes about its guesses before the first verdict."""
    is_drawn = isinstance(policy, SamplingPolicy)
    prior = AcceptanceEstimator.for_sampling() if is_drawn else AcceptanceEstimator()
    if settings.self_draft:
        prior = AcceptanceEstimator.for_copy(right=0.9 if is_drawn else 0.3)
    elif settings.draft is None and settings.generator is None and not settings.drafts_from_states:
        prior = LookupEstimator()
    if settings.profile is not None and isinstance(policy, GreedyPolicy):
        prior.acceptance = settings.profile.acceptance
    return prior


def _favours_bypass(settings: Settings) -> bool:
    """A sampled tree looks at the noise ahead, and so leaves the gate few positions to decide."""
    config = settings.config
    has_own_gate = settings.gate is not None or config.fixed_threshold is not None
    return config.bypass and config.budget > 0 and (has_own_gate or config.budget >= _LARGE_BUDGET)


def draw_seed() -> int:
    """One draw from torch's global stream, from which each row's own stream is derived."""
    return int(torch.randint(2**62, (), device="cpu"))


def start_row(prompt: list[int], max_new_tokens: int, plan: ExecutionPlan, seed: int) -> Row:
    settings, config, policy = plan.settings, plan.settings.config, _policy(plan)
    # A processor with state cannot vouch for a token before it has seen the target's logits.
    budget = Budget(dataclasses.replace(config, max_divergence=0) if plan.keeps_state else config)
    prior = _prior(settings, policy)
    row = Row(prompt, max_new_tokens, budget, prior, dataclasses.replace(prior))
    default_gate = ConfidenceGate(config.fixed_threshold, adaptive=config.fixed_threshold is None)
    row.rules = Rules(policy, Gatekeeper(settings.gate or default_gate, config.bypass))
    if not isinstance(policy, GreedyPolicy):
        row.generator = torch.Generator(plan.device).manual_seed(seed)
    return row


def build_rows(plan: Any, stopping: Stopping, seeds: Sequence[int]) -> list[Row]:
    prompt, settings = plan.prompt, plan.settings
    padded, stateless = prompt.input_ids, list(filter(is_stateless, prompt.processors))
    max_new_tokens = max(stopping.max_length - padded.shape[1], 1)
    starts = zip(token_rows(prompt), seeds, strict=True)
    rows = [start_row(text, max_new_tokens, plan, seed) for text, seed in starts]
    traces = [row.trace for row in rows]
    for at, (row, source) in enumerate(zip(rows, source_rows(prompt), strict=True)):
        row.cache_salt = settings.cache_salt
        row.lookup = NgramIndex(settings.longest_ngram, source, settings.archive, row.cache_salt)
        row.end_tokens, row.pad_token = stopping.end_tokens, prompt.pad_token
        row.should_stop = stopping.for_row(padded[at], len(row.tokens))
        row.outputs = [] if prompt.returns("scores", "logits") else None
        if stateless:
            row.scorer = row_scorer(stateless, RowView(padded, at, len(row.tokens), traces))
    if plan.keeps_state:
        cohort = BatchCohort(prompt, rows)
        for row in rows:
            row.cohort = cohort
    return rows
