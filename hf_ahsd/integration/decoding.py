"""Decodes a prepared `generate` call with the engine, and shapes the result as `generate` does."""

from typing import Any

import torch
from torch import Tensor
from transformers.generation.utils import GenerateDecoderOnlyOutput

from hf_ahsd.engine import Engine
from hf_ahsd.integration.assembly import build_engine, build_rows, draw_seed
from hf_ahsd.integration.caches import extend_cache, read_cached_row
from hf_ahsd.integration.columns import Columns
from hf_ahsd.integration.request import Request
from hf_ahsd.integration.settings import Settings
from hf_ahsd.integration.stopping import Stopping
from hf_ahsd.method.row import Row
from hf_ahsd.models.compat import CACHE_ARGUMENT
from hf_ahsd.models.runner import Feed
from hf_ahsd.stats import AHSDStats, summarize

_PADDING_PER_PASS = 64


@torch.no_grad()
def decode(request: Request, settings: Settings, streamer: Any) -> Any:
    config = request.config
    stopping = Stopping.sort(request.criteria, len(request.input_ids))
    rows = build_rows(request, settings, stopping, draw_seed() if config.do_sample else 0)
    engine = build_engine(request, settings, slots=len(rows))
    columns = Columns(request, rows, stopping, streamer)
    if past := request.past_length:
        for index, row in enumerate(rows):
            engine.target.cache.load(
                row, read_cached_row(request.cache, index, request.mask[index, :past])
            )

    if streamer is not None:
        streamer.put(request.input_ids.cpu())
    cache_is_seen = request.cache is not None and (
        request.cache_is_callers or config.return_dict_in_generate
    )
    keeps_states = cache_is_seen or rows[0].outputs is not None
    states = {
        row: engine.target.cache.export(row) if keeps_states else []
        for row in engine.run(rows, columns.advance)
    }
    sequences = columns.sequences()

    lengths = [row.new_tokens for row in rows]
    if request.cache_is_callers or rows[0].outputs is not None:
        for row in rows:
            if padding := [columns.pad_token] * (max(lengths) - row.new_tokens):
                states[row] = _read_padding(engine, row, states[row], padding)
        lengths = [max(lengths)]
    if cache_is_seen:
        # Where nobody read the padding, the cache ends with the shortest row. It is still a true
        # prefix of every row, which is all that a next turn needs.
        mask = torch.nn.functional.pad(request.mask, (0, min(lengths) - 1), value=True)
        extend_cache(request.cache, [states[row] for row in rows], mask)

    if not config.return_dict_in_generate:
        return sequences
    fields: dict[str, Any] = {"sequences": sequences, CACHE_ARGUMENT: request.cache}
    for at, name in enumerate(("logits", "scores")):
        if getattr(config, f"output_{name}"):
            steps = zip(*(row.outputs or () for row in rows), strict=True)
            fields[name] = tuple(torch.stack([pair[at] for pair in step]) for step in steps)
    output: Any = GenerateDecoderOnlyOutput(**fields)
    output.ahsd_stats = _call_stats(engine, rows)
    return output


def _read_padding(
    engine: Engine, row: Row, states: list[Tensor], padding: list[int]
) -> list[Tensor]:
    """Plain decoding goes on reading a finished row, which shows in its scores and its cache."""
    runner, text = engine.target, list(row.tokens)
    runner.cache.load(row, [state[:, : len(text) - 1] for state in states])
    for start in range(0, len(padding), _PADDING_PER_PASS):
        piece = padding[start : start + _PADDING_PER_PASS]
        [read] = runner.read([Feed(row, text, [tuple(piece[:n]) for n in range(1, len(piece))])])
        for logits, token in zip(read.to(engine.device, torch.float32), piece, strict=True):
            if row.outputs is not None:
                row.outputs.append((logits, row.scorer(text, logits)[1] if row.scorer else logits))
            text.append(token)
        runner.cache.settle([(row, text)])
    states = runner.cache.export(row)
    runner.cache.release(row)
    return states


def _call_stats(engine: Engine, rows: list[Row]) -> AHSDStats:
    keep = engine.config.trace
    trace = [entry for row in rows for entry in row.trace]
    stats = summarize(trace, engine.target.passes, engine.drafter.passes, keep)
    stats.rows = [summarize(row.trace, row.target_passes, row.draft_passes, keep) for row in rows]
    return stats
