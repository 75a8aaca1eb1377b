"""Builds the engine and its rows for one call."""

from typing import Any

import torch

from hf_ahsd.engine import Drafter, Engine
from hf_ahsd.integration.processors import RowScorer
from hf_ahsd.integration.request import Request
from hf_ahsd.integration.settings import Settings
from hf_ahsd.integration.stopping import Stopping
from hf_ahsd.integration.support import unwrap
from hf_ahsd.method.calibration import Calibration
from hf_ahsd.method.controller import Controller
from hf_ahsd.method.drafter import ModelDrafter
from hf_ahsd.method.lookup import NgramIndex
from hf_ahsd.method.lookup_drafter import LookupDrafter
from hf_ahsd.method.row import Row
from hf_ahsd.models.costs import NOMINAL_COSTS, Costs, estimate_cost, is_toy
from hf_ahsd.models.draft import DraftForward, check_graphs, draft_precision
from hf_ahsd.models.runner import Runner
from hf_ahsd.models.stock import StockForward
from hf_ahsd.models.traits import read_traits
from hf_ahsd.stats import TokenTrace


def build_engine(request: Request, settings: Settings, slots: int) -> Engine:
    model, device = request.model, request.input_ids.device
    target = Runner(StockForward(model), slots, request.config.prefill_chunk_size)
    drafter = build_drafter(model, settings, slots, bool(request.config.do_sample), device)
    context = read_traits(model).context
    return Engine(target, drafter, settings.config, slots, settings.max_block, context, device)


def build_drafter(
    model: Any, settings: Settings, slots: int, sampling: bool, device: torch.device
) -> Drafter:
    draft = model if settings.draft is None else unwrap(settings.draft)
    is_test = is_toy(model) or (settings.draft is not None and draft is model)
    precision = "stock"
    if settings.draft is not None:
        precision = draft_precision(draft, settings.config.draft_precision, not is_test)
    if graphed := settings.config.cuda_graphs:
        check_graphs(draft, precision)

    if settings.profile is not None:
        costs = settings.profile.costs
    elif is_test:
        costs = NOMINAL_COSTS
    else:
        costs = Costs(estimate_cost(model), estimate_cost(draft, precision, graphed))

    if settings.draft is None:
        return LookupDrafter(costs, settings.config)
    forward = DraftForward(draft, precision, read_traits(model).vocabulary, graphed)
    return ModelDrafter(
        Runner(forward, slots),
        costs,
        settings.config,
        context=read_traits(draft).context,
        prior=prior(settings, sampling),
        device=device,
    )


def prior(settings: Settings, sampling: bool) -> Calibration:
    """What a row believes about the draft before its first verdict."""
    calibration = Calibration.for_sampling() if sampling else Calibration()
    if settings.profile is not None and not sampling:
        calibration.acceptance = settings.profile.acceptance
    return calibration


def draw_seed() -> int:
    """One draw from torch's global stream, from which each row's own stream is derived."""
    return int(torch.randint(2**62, (), device="cpu"))


def build_rows(request: Request, settings: Settings, stopping: Stopping, seed: int) -> list[Row]:
    config, padded = request.config, request.input_ids
    wants_outputs = config.return_dict_in_generate and (
        config.output_scores or config.output_logits
    )
    traces: list[list[TokenTrace]] = []
    rows = []
    for index, prompt in enumerate(request.prompts()):
        row = Row(
            tokens=prompt,
            max_new_tokens=max(stopping.max_length - padded.shape[1], 1),
            controller=Controller(settings.config, prior(settings, config.do_sample)),
            lookup=NgramIndex(settings.longest_ngram),
            end_tokens=stopping.end_tokens,
            should_stop=stopping.for_row(padded[index], len(prompt)),
            outputs=[] if wants_outputs else None,
        )
        if config.do_sample:
            row.generator = torch.Generator(padded.device).manual_seed(seed + index)
        if request.processors:
            row.scorer = RowScorer(request.processors, padded, index, len(prompt), traces)
        traces.append(row.trace)
        rows.append(row)
    return rows
