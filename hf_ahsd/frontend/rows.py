"""Turns a call's prompts into rows, each with the rules by which its guesses are judged."""

import dataclasses
from collections.abc import Sequence

import torch

from hf_ahsd.engine.accept.gate import ConfidenceGate, Gatekeeper
from hf_ahsd.engine.accept.rules import RuledRow, Rules
from hf_ahsd.engine.sampling.processors import RowView, is_stateless, row_scorer
from hf_ahsd.engine.sequence.budget import Budget
from hf_ahsd.engine.sequence.estimator import AcceptanceEstimator
from hf_ahsd.engine.sequence.ngrams import NgramIndex
from hf_ahsd.engine.sequence.noise import GumbelNoise
from hf_ahsd.engine.sequence.prediction import Prediction
from hf_ahsd.executor.model.info import model_info
from hf_ahsd.executor.prompt import Prompt
from hf_ahsd.frontend.inputs import source_rows, token_rows
from hf_ahsd.frontend.planning.plan import ExecutionPlan
from hf_ahsd.frontend.planning.settings import Settings
from hf_ahsd.frontend.stateful import BatchCohort
from hf_ahsd.frontend.stopping import Stopping

_SIBLINGS = 4  # candidates at a position; a draft's fifth choice is seldom the target's
# An int8 copy and its target disagree only where the best logits lie within rounding of each other.
# At this temperature the copy's top probability reads as its chance of being right: 0.5 at a tie,
# and 0.99 at a margin of 0.5 nats.
_SELF_DRAFT_TEMPERATURE = 0.11


def _rules(plan: ExecutionPlan) -> Rules:
    settings, config = plan.settings, plan.settings.config
    takes_trees = "chain" not in (plan.target, plan.draft) and settings.generator is None
    branches = takes_trees and config.siblings and config.adaptive_blocks
    default_gate = ConfidenceGate(config.fixed_threshold, adaptive=config.fixed_threshold is None)
    return Rules(
        Gatekeeper(settings.gate or default_gate, config.bypass),
        _SIBLINGS if branches else 1,
        _SELF_DRAFT_TEMPERATURE if settings.self_draft else 1.0,
    )


def _prior(settings: Settings) -> AcceptanceEstimator:
    """What a row believes about its guesses before the first verdict."""
    prior = AcceptanceEstimator.for_copy() if settings.self_draft else AcceptanceEstimator()
    if settings.profile is not None:
        prior.acceptance = settings.profile.acceptance
    return prior


def draw_seed() -> int:
    """One draw from torch's global stream, from which each row's own stream is derived."""
    return int(torch.randint(2**62, (), device="cpu"))


def start_row(prompt: list[int], max_new_tokens: int, plan: ExecutionPlan, seed: int) -> RuledRow:
    settings, config = plan.settings, plan.settings.config
    # A processor with state cannot vouch for a token before it has seen the target's logits.
    budget = Budget(dataclasses.replace(config, max_divergence=0) if plan.keeps_state else config)
    priors = _prior(settings), _prior(settings)
    row = RuledRow(prompt, max_new_tokens, budget, *priors, rules=_rules(plan))
    row.estimator.expect_near_ties(budget.widest_margin)
    if plan.generation_config.do_sample:
        row.noise = GumbelNoise(torch.Generator(plan.device).manual_seed(seed))
    return row


def build_rows(
    plan: ExecutionPlan, prompt: Prompt, stopping: Stopping, seeds: Sequence[int]
) -> list[RuledRow]:
    settings = plan.settings
    padded, stateless = prompt.input_ids, list(filter(is_stateless, prompt.processors))
    max_new_tokens = max(stopping.max_length - padded.shape[1], 1)
    starts = zip(token_rows(prompt), seeds, strict=True)
    rows = [start_row(text, max_new_tokens, plan, seed) for text, seed in starts]
    traces, vocabulary = [row.trace for row in rows], model_info(plan.model).vocabulary
    for at, (row, source) in enumerate(zip(rows, source_rows(prompt), strict=True)):
        row.cache_salt = settings.cache_salt
        row.lookup = NgramIndex(
            settings.longest_ngram, source, settings.archive, row.cache_salt, vocabulary
        )
        if settings.prediction:
            row.prediction = Prediction(settings.prediction, len(row.tokens))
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
