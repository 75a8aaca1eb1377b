"""Decodes a prepared `generate` call with the engine, and shapes the result as `generate` does."""

from typing import Any

import torch
from torch import Tensor
from transformers.generation.utils import GenerateDecoderOnlyOutput

from hf_ahsd.engine import Engine
from hf_ahsd.integration.assembly import build_engine, build_rows, draw_seed
from hf_ahsd.integration.caches import extend_cache, read_cached_row
from hf_ahsd.integration.call import Call
from hf_ahsd.integration.columns import Columns
from hf_ahsd.integration.request import Request
from hf_ahsd.integration.stopping import Stopping
from hf_ahsd.method.row import Row
from hf_ahsd.models.adapter import ForwardRequest
from hf_ahsd.models.compat import CACHE_ARGUMENT
from hf_ahsd.stats import AHSDStats, combine
from hf_ahsd.tree import DraftTree

_PADDING_PER_PASS = 64  # each gets a row of logits, so this bounds the memory


@torch.no_grad()
def decode(call: Call, request: Request, streamer: Any) -> tuple[Any, AHSDStats]:
    config, settings, count = request.config, call.settings, len(request.input_ids)
    stopping = Stopping.sort(request.criteria, count)
    engine = build_engine(request.model, settings, config, request.input_ids.device, count, count)
    rows = build_rows(request, settings, engine, stopping, draw_seed() if config.do_sample else 0)
    columns = Columns(request, rows, stopping, streamer)
    if past := request.past_length:
        for index, row in enumerate(rows):
            engine.target.load(
                row, read_cached_row(request.cache, index, request.mask[index, :past])
            )

    if streamer is not None:
        streamer.put(request.input_ids.cpu())
    cache_is_seen = request.cache is not None and (
        request.cache_is_callers or config.return_dict_in_generate
    )
    keeps_states = cache_is_seen or rows[0].outputs is not None
    states = {
        row: engine.target.export(row) if keeps_states else []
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

    stats = combine(call.report(rows), engine.target.passes, engine.proposer.passes)
    if not config.return_dict_in_generate:
        return sequences, stats
    fields: dict[str, Any] = {"sequences": sequences, CACHE_ARGUMENT: request.cache}
    for at, name in enumerate(("logits", "scores")):
        if getattr(config, f"output_{name}"):
            steps = zip(*(row.outputs or () for row in rows), strict=True)
            fields[name] = tuple(torch.stack([pair[at] for pair in step]) for step in steps)
    output: Any = GenerateDecoderOnlyOutput(**fields)
    output.ahsd_stats = stats
    return output, stats


def _read_padding(
    engine: Engine, row: Row, states: list[Tensor], padding: list[int]
) -> list[Tensor]:
    """Plain decoding goes on reading a finished row, which shows in its scores and its cache."""
    target, text = engine.target, list(row.tokens)
    target.load(row, [state[:, : len(text) - 1] for state in states])
    for start in range(0, len(padding), _PADDING_PER_PASS):
        piece = padding[start : start + _PADDING_PER_PASS]
        tree = DraftTree()
        [read] = target.forward([ForwardRequest(row, text, tree, tree.add_chain(piece[:-1]))])
        for logits, token in zip(read.to(engine.device, torch.float32), piece, strict=True):
            if row.outputs is not None:
                row.outputs.append((logits, row.scorer(text, logits)[1] if row.scorer else logits))
            text.append(token)
        target.commit_accepted([(row, text)])
    states = target.export(row)
    target.release(row)
    return states
