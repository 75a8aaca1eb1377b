"""Builds the engine and its rows for one call."""

import dataclasses
from typing import Any

import torch

from hf_ahsd.engine import Engine
from hf_ahsd.integration.processors import RowScorer
from hf_ahsd.integration.request import Request
from hf_ahsd.integration.settings import Settings
from hf_ahsd.integration.stopping import Stopping
from hf_ahsd.integration.support import unwrap
from hf_ahsd.method.budget import Budget
from hf_ahsd.method.draft_scheduler import DraftScheduler
from hf_ahsd.method.gate import ConfidenceGate
from hf_ahsd.method.gatekeeper import Gatekeeper
from hf_ahsd.method.generator_proposer import GeneratorProposer
from hf_ahsd.method.greedy import GreedyPolicy
from hf_ahsd.method.lookup import NgramIndex
from hf_ahsd.method.lookup_proposer import LookupProposer
from hf_ahsd.method.model_proposer import ModelProposer
from hf_ahsd.method.policy import AcceptancePolicy
from hf_ahsd.method.proposer import Proposer
from hf_ahsd.method.row import Row
from hf_ahsd.method.sampling import SamplingPolicy
from hf_ahsd.method.scheduler import Scheduler
from hf_ahsd.method.trust import DraftTrust
from hf_ahsd.models.costs import NOMINAL_COSTS, Costs
from hf_ahsd.models.draft import DraftForward, check_graphs, draft_precision
from hf_ahsd.models.estimate import estimate_cost
from hf_ahsd.models.forwards import best_forward
from hf_ahsd.models.lanes import LaneAdapter
from hf_ahsd.models.traits import read_traits
from hf_ahsd.models.workload import is_toy
from hf_ahsd.stats import TokenTrace

_SIBLINGS = 4  # candidates at a position; a draft's fifth choice is seldom the target's
# An int8 copy and its target disagree only where the best logits lie within rounding of each other.
# At this temperature the copy's top probability reads as its chance of being right: 0.5 at a tie,
# and 0.99 at a margin of 0.5 nats.
_SELF_DRAFT_TEMPERATURE = 0.11


def build_engine(
    model: Any,
    settings: Settings,
    generation_config: Any,
    device: torch.device,
    slots: int = 1,
    rows: int = 1,
) -> Engine:
    """An engine for `rows` rows, `slots` of them at a time."""
    config, traits, max_block = settings.config, read_traits(model), settings.max_block
    sampling = bool(generation_config.do_sample)
    target = LaneAdapter(best_forward(model), slots, generation_config.prefill_chunk_size)
    policy = _policy(settings, sampling)
    default_gate = ConfidenceGate(config.fixed_threshold, adaptive=config.fixed_threshold is None)
    gate = Gatekeeper(settings.gate or default_gate, config.bypass)
    precision, costs = _precision_and_costs(model, settings)

    proposer: Proposer
    if settings.generator is not None:
        proposer = GeneratorProposer(
            settings.generator,
            None if sampling else policy,
            gate.own_confidence,
            several_rows=rows > 1,
            vocabulary=traits.vocabulary,
            device=device,
        )
        # The generator sizes its own blocks, so it is asked every round and they are kept whole.
        whole_blocks = dataclasses.replace(config, adaptive_blocks=False, lookup=True)
        scheduler = Scheduler(target, costs.target, whole_blocks, max_block)
    elif settings.draft is None and not settings.self_draft:
        proposer = LookupProposer(fixed_blocks=not config.adaptive_blocks)
        scheduler = Scheduler(target, costs.target, config, max_block)
    else:
        bare = model if settings.self_draft else unwrap(settings.draft)
        forward = DraftForward(bare, precision, traits.vocabulary, config.cuda_graphs)
        draft = LaneAdapter(forward, slots)
        # The copy's keys and values are the target's but for rounding, so it reads no prompt.
        prompt_source = target if settings.self_draft else None
        proposer = ModelProposer(
            draft, policy, gate.own_confidence, config.lookup, device, prompt_source
        )
        scheduler = DraftScheduler(
            target,
            draft,
            costs,
            config,
            max_block,
            draft_context=read_traits(bare).context,
            usual_acceptance=policy.initial_trust().acceptance,
            waits_for_target=settings.self_draft,
        )
    return Engine(
        scheduler, proposer, gate, target, policy, slots, max_block, traits.context, device
    )


def _policy(settings: Settings, sampling: bool) -> AcceptancePolicy:
    if sampling:
        own_copy = settings.self_draft
        return SamplingPolicy(DraftTrust.for_copy(0.9) if own_copy else DraftTrust.for_sampling())
    config, prior = settings.config, DraftTrust.for_copy() if settings.self_draft else DraftTrust()
    if settings.profile is not None:
        prior.acceptance = settings.profile.acceptance
    branches = config.siblings and config.adaptive_blocks and settings.generator is None
    temperature = _SELF_DRAFT_TEMPERATURE if settings.self_draft else 1.0
    return GreedyPolicy(_SIBLINGS if branches else 1, prior, temperature)


def _precision_and_costs(model: Any, settings: Settings) -> tuple[str, Costs]:
    config, draft = settings.config, unwrap(settings.draft)
    # Users try the method out on toy models, or on a model as its own draft. Such a pair has no
    # time to gain, and by its true costs it would show nothing of the method.
    tryout = draft is model or (is_toy(model) and (draft is None or is_toy(draft)))
    precision = "self" if settings.self_draft else "stock"
    if draft is not None:
        precision = draft_precision(draft, config.draft_precision, worth_quantizing=not tryout)
    if config.cuda_graphs:
        check_graphs(draft or model, precision)
    if settings.profile is not None:
        return precision, settings.profile.costs
    if tryout:
        return precision, NOMINAL_COSTS
    target = estimate_cost(model)
    if draft is None and not settings.self_draft:
        return precision, Costs(target, target)
    return precision, Costs(target, estimate_cost(draft or model, precision, config.cuda_graphs))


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
    request: Request, settings: Settings, engine: Engine, stopping: Stopping, seed: int
) -> list[Row]:
    config, padded = request.config, request.input_ids
    wants_outputs = config.return_dict_in_generate and (
        config.output_scores or config.output_logits
    )
    max_new_tokens = max(stopping.max_length - padded.shape[1], 1)
    traces: list[list[TokenTrace]] = []
    rows = []
    for index, prompt in enumerate(request.prompts()):
        row = start_row(prompt, max_new_tokens, settings, engine, seed + index)
        row.end_tokens = stopping.end_tokens
        row.should_stop = stopping.for_row(padded[index], len(prompt))
        row.outputs = [] if wants_outputs else None
        if request.processors:
            row.scorer = RowScorer(request.processors, padded, index, len(prompt), traces)
        traces.append(row.trace)
        rows.append(row)
    return rows
