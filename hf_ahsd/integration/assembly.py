"""Builds the engine and its rows for one call."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from transformers import LogitsProcessorList

from hf_ahsd.engine import Engine
from hf_ahsd.integration.abilities import unwrap
from hf_ahsd.integration.adapters import (
    build_draft,
    build_target,
    holder_of_cache,
    returns_scores,
    runs_in_core,
)
from hf_ahsd.integration.cohort import BatchCohort
from hf_ahsd.integration.processors import RowScorer, is_stateless
from hf_ahsd.integration.request import source_rows, token_rows
from hf_ahsd.integration.settings import Settings
from hf_ahsd.integration.stopping import Stopping
from hf_ahsd.integration.support import Route
from hf_ahsd.kernels.library import NO_CORE, core_name
from hf_ahsd.method.budget import Budget
from hf_ahsd.method.coupled import CoupledPolicy
from hf_ahsd.method.draft_scheduler import DraftScheduler
from hf_ahsd.method.gate import ConfidenceGate
from hf_ahsd.method.gatekeeper import Gatekeeper
from hf_ahsd.method.generator_proposer import GeneratorProposer
from hf_ahsd.method.greedy import GreedyPolicy
from hf_ahsd.method.horizon import Horizon
from hf_ahsd.method.lookup import Archive, NgramIndex
from hf_ahsd.method.lookup_proposer import LookupProposer
from hf_ahsd.method.model_proposer import ModelProposer
from hf_ahsd.method.policy import AcceptancePolicy
from hf_ahsd.method.proposer import Proposer
from hf_ahsd.method.row import Row
from hf_ahsd.method.sampling import SamplingPolicy
from hf_ahsd.method.scheduler import Scheduler
from hf_ahsd.method.trust import DraftTrust, LookupTrust
from hf_ahsd.models.chain import ChainAdapter
from hf_ahsd.models.costs import NOMINAL_COSTS, Costs
from hf_ahsd.models.draft import check_graphs, draft_precision
from hf_ahsd.models.estimate import estimate_cost, estimate_draft_cost
from hf_ahsd.models.forwards import uses_our_products
from hf_ahsd.models.lanes import TwinAdapter
from hf_ahsd.models.prompt import Prompt
from hf_ahsd.models.retelling import RetoldAdapter
from hf_ahsd.models.traits import UNBOUNDED, Traits, read_traits
from hf_ahsd.models.workload import is_toy
from hf_ahsd.stats import TokenTrace

_SIBLINGS = 4  # candidates at a position; a draft's fifth choice is seldom the target's
_LARGE_BUDGET = 0.1
_SHIPPED_BLOCK = 6  # tokens a round, for such a head whose config names no number
# An int8 copy and its target disagree only where the best logits lie within rounding of each other.
# At this temperature the copy's top probability reads as its chance of being right: 0.5 at a tie,
# and 0.99 at a margin of 0.5 nats.
_SELF_DRAFT_TEMPERATURE = 0.11


def build_engine(
    model: Any,
    settings: Settings,
    generation_config: Any,
    device: torch.device,
    route: Route,
    slots: int = 1,
    rows: int = 1,
) -> Engine:
    """An engine for `rows` rows, `slots` of them at a time."""
    if settings.drafts_from_states and settings.generator is None:
        settings = _with_shipped_generator(settings, route.prompt)
    config, traits = settings.config, read_traits(model)
    sampling = bool(generation_config.do_sample)
    horizon = _horizon(traits, settings, route)
    target = build_target(model, generation_config, route, slots, rows)
    policy = _policy(settings, sampling, route)
    default_gate = ConfidenceGate(config.fixed_threshold, adaptive=config.fixed_threshold is None)
    gate = Gatekeeper(settings.gate or default_gate, config.bypass)
    in_core = runs_in_core(target)
    precision, costs = _precision_and_costs(model, settings, in_core)

    proposer: Proposer
    if settings.generator is not None:
        proposer = GeneratorProposer(
            settings.generator,
            None if sampling else policy,
            gate.own_confidence,
            several_rows=rows > 1,
            vocabulary=traits.vocabulary,
            device=device,
            target=_sharing_states(target, settings.generator)
            if settings.drafts_from_states
            else None,
        )
        # The generator sizes its own blocks, so it is asked every round and they are kept whole.
        whole_blocks = dataclasses.replace(config, adaptive_blocks=False, lookup=True)
        scheduler = Scheduler(target, costs.target, whole_blocks, horizon)
    elif _has_only_lookup(settings):
        proposer = LookupProposer(fixed_blocks=not config.adaptive_blocks)
        scheduler = Scheduler(target, costs.target, config, horizon)
    else:
        draft = build_draft(model, settings, route, precision, target, slots, rows)
        proposer = ModelProposer(draft, policy, gate.own_confidence, config.lookup, device)
        # A draft that is told the text in its own tokens watches its own context.
        source = model if settings.self_draft else unwrap(settings.draft)
        is_retold = isinstance(draft, RetoldAdapter) and route.draft != "chain"
        scheduler = DraftScheduler(
            target,
            draft,
            costs,
            config,
            horizon,
            draft_context=UNBOUNDED if is_retold else read_traits(source).context,
            usual_acceptance=policy.initial_trust().acceptance,
            waits_for_target=isinstance(draft, TwinAdapter),
        )
    kernels = core_name() if in_core or uses_our_products(model) else NO_CORE
    return Engine(
        scheduler, proposer, gate, target, policy, slots, horizon, device, kernels, in_core
    )


def _horizon(traits: Traits, settings: Settings, route: Route) -> Horizon:
    if route.prompt is None or "chain" not in (route.target, route.draft):
        return Horizon(settings.max_block, traits.context, prefills=not route.admits_any_time)
    width = route.prompt.mask.shape[1]
    return Horizon(settings.max_block, traits.context, True, width, traits.stepwise)


def _with_shipped_generator(settings: Settings, prompt: Any) -> Settings:
    """transformers knows how to draft with the heads that come with a model."""
    generator = prompt.model._get_candidate_generator(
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


def _sharing_states(target: Any, generator: Any) -> ChainAdapter:
    chain: ChainAdapter = holder_of_cache(target)
    target.overrides = chain.overrides = generator.model_kwargs_overrides
    return chain


def _policy(settings: Settings, sampling: bool, route: Route) -> AcceptancePolicy:
    config = settings.config
    prior, chain_prior = _priors(settings)
    takes_trees = "chain" not in (route.target, route.draft) and settings.generator is None
    branches = takes_trees and config.siblings and config.adaptive_blocks
    choices = _SIBLINGS if branches else 1
    if not sampling:
        if settings.profile is not None:
            prior.acceptance = settings.profile.acceptance
        return GreedyPolicy(choices, prior, _SELF_DRAFT_TEMPERATURE if settings.self_draft else 1.0)
    # Block verification keeps more of a lone chain, and the target's own copy needs no siblings.
    wants_chain = settings.self_draft or _favours_bypass(settings)
    if route.keeps_state or (branches and not wants_chain):
        return CoupledPolicy(choices, prior)
    return SamplingPolicy(chain_prior)


def _priors(settings: Settings) -> tuple[DraftTrust, DraftTrust]:
    """The trust that a row starts with: for picked tokens, and for drawn chains."""
    if _has_only_lookup(settings):
        return LookupTrust(), LookupTrust()
    if settings.self_draft:
        return DraftTrust.for_copy(), DraftTrust.for_copy(0.9)
    return DraftTrust(), DraftTrust.for_sampling()


def _has_only_lookup(settings: Settings) -> bool:
    return settings.generator is None and settings.draft is None and not settings.self_draft


def _favours_bypass(settings: Settings) -> bool:
    """A sampled tree looks at the noise ahead, and so leaves the gate few positions to decide."""
    config = settings.config
    has_own_gate = settings.gate is not None or config.fixed_threshold is not None
    return config.bypass and config.budget > 0 and (has_own_gate or config.budget >= _LARGE_BUDGET)


def _precision_and_costs(model: Any, settings: Settings, in_core: bool) -> tuple[str, Costs]:
    config, draft = settings.config, unwrap(settings.draft)
    # Users try the method out on toy models, or on a model as its own draft. Such a pair has no
    # time to gain, and by its true costs it would show nothing of the method.
    tryout = draft is model or (is_toy(model) and (draft is None or is_toy(draft)))
    precision = "copy" if settings.self_draft else "stock"
    if draft is not None:
        precision = draft_precision(draft, config.draft_precision, worth_quantizing=not tryout)
    if config.cuda_graphs:
        check_graphs(draft or model, precision)
    if settings.profile is not None:
        return precision, settings.profile.costs
    if tryout:
        return precision, NOMINAL_COSTS
    target = estimate_cost(model, in_core=in_core)
    if draft is None and not settings.self_draft:
        return precision, Costs(target, target)
    return precision, Costs(
        target, estimate_draft_cost(draft or model, precision, config.cuda_graphs)
    )


def draw_seed() -> int:
    """One draw from torch's global stream, from which each row's own stream is derived."""
    return int(torch.randint(2**62, (), device="cpu"))


def start_row(
    prompt: list[int], max_new_tokens: int, settings: Settings, engine: Engine, seed: int
) -> Row:
    policy = engine.policy
    return Row(
        prompt,
        max_new_tokens,
        Budget(settings.config),
        trust=policy.initial_trust(),
        gate_trust=policy.initial_trust(),
        lookup=NgramIndex(settings.longest_ngram),
        generator=policy.random_stream(seed, engine.device),
    )


def build_rows(
    prompt: Prompt,
    settings: Settings,
    engine: Engine,
    stopping: Stopping,
    seeds: Sequence[int],
    archive: Archive | None = None,
) -> list[Row]:
    padded, stateless = prompt.input_ids, list(filter(is_stateless, prompt.processors))
    if keeps_state := len(stateless) < len(prompt.processors):
        # Such a processor cannot vouch for a token before it has seen the target's logits.
        exact = dataclasses.replace(settings.config, max_divergence=0)
        settings = dataclasses.replace(settings, config=exact)
    max_new_tokens = max(stopping.max_length - padded.shape[1], 1)
    traces: list[list[TokenTrace]] = []
    rows: list[Row] = []
    for text, source, seed in zip(token_rows(prompt), source_rows(prompt), seeds, strict=True):
        row = start_row(text, max_new_tokens, settings, engine, seed)
        row.lookup = NgramIndex(settings.longest_ngram, source, archive)
        row.end_tokens = stopping.end_tokens
        row.should_stop = stopping.for_row(padded[len(rows)], len(text))
        row.outputs = [] if returns_scores(prompt.config) else None
        if stateless:
            row.scorer = RowScorer(stateless, padded, len(rows), len(text), traces)
        traces.append(row.trace)
        rows.append(row)
    if keeps_state:
        cohort = BatchCohort(prompt, rows)
        for row in rows:
            row.cohort = cohort
    return rows
