"""Turns a call's prompts into rows, each with the rules by which its guesses are judged."""

import dataclasses
from collections.abc import Sequence

import torch

from hf_ahsd.accept.coupled import CoupledPolicy
from hf_ahsd.accept.gate import ConfidenceGate, Gatekeeper
from hf_ahsd.accept.greedy import GreedyPolicy
from hf_ahsd.accept.policy import AcceptancePolicy
from hf_ahsd.accept.rules import RuledRow, Rules
from hf_ahsd.accept.sampling import SamplingPolicy
from hf_ahsd.generation.callbacks.processors import RowView, is_stateless, row_scorer
from hf_ahsd.generation.callbacks.stateful import BatchCohort
from hf_ahsd.generation.callbacks.stopping import Stopping
from hf_ahsd.generation.inputs import source_rows, token_rows
from hf_ahsd.generation.planning.plan import ExecutionPlan
from hf_ahsd.generation.planning.settings import Settings
from hf_ahsd.runner.prompt import Prompt
from hf_ahsd.sequence.budget import Budget
from hf_ahsd.sequence.estimator import AcceptanceEstimator, LookupEstimator
from hf_ahsd.sequence.ngrams import NgramIndex

_SIBLINGS = 4  # candidates at a position; a draft's fifth choice is seldom the target's
_LARGE_BUDGET = 0.1
# An int8 copy and its target disagree only where the best logits lie within rounding of each other.
# At this temperature the copy's top probability reads as its chance of being right: 0.5 at a tie,
# and 0.99 at a margin of 0.5 nats.
_SELF_DRAFT_TEMPERATURE = 0.11


def policy_of(plan: ExecutionPlan) -> AcceptancePolicy:
    settings, config = plan.settings, plan.settings.config
    takes_trees = "chain" not in (plan.target, plan.draft) and settings.generator is None
    branches = takes_trees and config.siblings and config.adaptive_blocks
    choices = _SIBLINGS if branches else 1
    if not plan.generation_config.do_sample:
        return GreedyPolicy(choices, _SELF_DRAFT_TEMPERATURE if settings.self_draft else 1.0)
    # Block verification keeps more of a lone chain, and the target's own copy needs no siblings.
    wants_chain = settings.self_draft or _favours_bypass(settings)
    # A drawn chain depends on its length, and so on what else is in a shared engine.
    is_shared = config.budget == 0 and (
        settings.batches_calls or settings.max_kv_memory is not None
    )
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


def start_row(prompt: list[int], max_new_tokens: int, plan: ExecutionPlan, seed: int) -> RuledRow:
    settings, config, policy = plan.settings, plan.settings.config, policy_of(plan)
    # A processor with state cannot vouch for a token before it has seen the target's logits.
    budget = Budget(dataclasses.replace(config, max_divergence=0) if plan.keeps_state else config)
    prior = _prior(settings, policy)
    default_gate = ConfidenceGate(config.fixed_threshold, adaptive=config.fixed_threshold is None)
    rules = Rules(policy, Gatekeeper(settings.gate or default_gate, config.bypass))
    row = RuledRow(prompt, max_new_tokens, budget, prior, dataclasses.replace(prior), rules=rules)
    if not isinstance(policy, GreedyPolicy):
        row.generator = torch.Generator(plan.device).manual_seed(seed)
    return row


def build_rows(
    plan: ExecutionPlan, prompt: Prompt, stopping: Stopping, seeds: Sequence[int]
) -> list[RuledRow]:
    settings = plan.settings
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
        row.logprobs = [] if settings.keeps_logprobs else None
        if stateless:
            row.scorer = row_scorer(stateless, RowView(padded, at, len(row.tokens), traces))
    if plan.keeps_state:
        cohort = BatchCohort(prompt, rows)
        for row in rows:
            row.cohort = cohort
    return rows
