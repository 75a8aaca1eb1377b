"""Turns a request's prompts into rows, each with the rules by which its guesses are judged."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from hf_ahsd.engine.accept.gate import ConfidenceGate, Gatekeeper
from hf_ahsd.engine.accept.rules import RuledRow, Rules
from hf_ahsd.engine.params import RowInput, SamplingParams, SpeculationParams
from hf_ahsd.engine.sampling.lockstep import RequestLockstep
from hf_ahsd.engine.sampling.processors import (
    RowView,
    is_stateless,
    row_scorer,
    takes_all_positions,
)
from hf_ahsd.engine.sequence.budget import Budget
from hf_ahsd.engine.sequence.ngrams import NgramIndex
from hf_ahsd.engine.sequence.noise import GumbelNoise
from hf_ahsd.engine.sequence.prediction import Prediction
from hf_ahsd.engine.sequence.recycling import Recycler, ScoreTable
from hf_ahsd.stats import TokenTrace

_SIBLINGS = 4  # candidates at a position; a draft's fifth choice is seldom the target's


def build_rows(
    inputs: Sequence[RowInput],
    sampling: SamplingParams,
    speculation: SpeculationParams,
    padded: Tensor,
    vocabulary: int,
    keeps_all_states: bool = False,
) -> list[RuledRow]:
    """`padded` is the batch as logits processors see it, on the device where they run."""
    processors, config = sampling.all_processors, speculation.config
    stateless = list(filter(is_stateless, processors))
    keeps_state = len(stateless) < len(processors)
    if keeps_state:  # such a processor cannot vouch for a token before it has the target's logits
        config = dataclasses.replace(config, max_divergence=0)
    traces: list[list[TokenTrace]] = [[] for _ in inputs]
    table = ScoreTable() if speculation.archive is None else speculation.archive.scores
    recycles = speculation.recycles and config.recycle and config.lookup and config.adaptive_blocks
    one_by_one = not all(map(takes_all_positions, stateless))
    rows = []
    for at, (tokens, seed, source, should_stop, adapter) in enumerate(inputs):
        salt, expected = speculation.cache_salt, speculation.prediction
        view = RowView(padded, at, len(tokens), traces)
        stream = torch.Generator(padded.device).manual_seed(seed) if sampling.do_sample else None
        row = RuledRow(
            tokens=list(tokens),
            max_new_tokens=sampling.max_new_tokens,
            budget=Budget(config),
            estimator=dataclasses.replace(speculation.prior),
            gate_estimator=dataclasses.replace(speculation.prior),
            rules=_rules(speculation),
            lookup=NgramIndex(
                speculation.longest_ngram, source, speculation.archive, salt, vocabulary
            ),
            recycler=Recycler(table, salt, vocabulary, one_by_one) if recycles else None,
            prediction=Prediction(expected, len(tokens)) if expected else None,
            cache_salt=salt,
            adapter=adapter,
            end_tokens=sampling.end_tokens,
            pad_token=sampling.pad_token,
            should_stop=should_stop,
            scorer=row_scorer(stateless, view) if stateless else None,
            noise=None if stream is None else GumbelNoise(stream),
            keeps_all_states=keeps_all_states,
            outputs=[] if sampling.keeps_scores else None,
            logprobs=[] if sampling.logprobs else None,
            prompt_logprobs=[] if sampling.prompt_logprobs else None,
            top_logprobs=sampling.top_logprobs,
            trace=traces[at],
        )
        rows.append(row)
    if keeps_state:
        RequestLockstep(processors, padded, rows)
    return rows


def _rules(speculation: SpeculationParams) -> Rules:
    config = speculation.config
    branches = speculation.takes_trees and config.siblings and config.adaptive_blocks
    default_gate = ConfidenceGate(config.fixed_threshold, adaptive=config.fixed_threshold is None)
    return Rules(
        Gatekeeper(speculation.gate or default_gate, config.bypass),
        _SIBLINGS if branches else 1,
        speculation.draft_temperature,
    )
