"""Decodes a prepared `generate` call with the engine, and shapes the result as `generate` does."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.generation.utils import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

from hf_ahsd.integration.adapters import holder_of_cache, returns_scores
from hf_ahsd.integration.assembly import build_engine, build_rows, draw_seed
from hf_ahsd.integration.call import Call
from hf_ahsd.integration.columns import Columns
from hf_ahsd.integration.stopping import Stopping
from hf_ahsd.integration.support import Route
from hf_ahsd.method.row import Positions, Row
from hf_ahsd.models.adapter import ForwardRequest
from hf_ahsd.models.chain import ChainAdapter
from hf_ahsd.models.compat import CACHE_ARGUMENT
from hf_ahsd.models.lanes import LaneAdapter
from hf_ahsd.models.padded_caches import extend_cache, read_cached_row
from hf_ahsd.models.prompt import Prompt
from hf_ahsd.stats import AHSDStats, combine
from hf_ahsd.tree import DraftTree

_PADDING_PER_PASS = 64  # each gets a row of logits, so this bounds the memory


@torch.no_grad()
def decode(
    call: Call, prompt: Prompt, route: Route, seeds: Sequence[int] | None = None
) -> tuple[Any, AHSDStats]:
    config, settings, count = prompt.config, call.settings, len(prompt.input_ids)
    stopping = Stopping.sort(prompt.criteria, count)
    device, streamer = prompt.input_ids.device, call.arguments.get("streamer")
    engine = build_engine(prompt.model, settings, config, device, route, count, count)
    if seeds is None:
        first = draw_seed() if config.do_sample else 0
        seeds = range(first, first + count)
    rows = build_rows(prompt, settings, engine, stopping, seeds)
    columns = Columns(prompt, rows, stopping, streamer)
    target, has_cache = holder_of_cache(engine.target), prompt.cache is not None
    if route.target == "lanes" and (past := prompt.past_length):
        for index, row in enumerate(rows):
            target.load(row, read_cached_row(prompt.cache, index, prompt.mask[index, :past]))

    if streamer is not None:
        streamer.put(prompt.input_ids.cpu())
    is_callers = call.arguments.get(CACHE_ARGUMENT) is not None
    cache_is_seen = has_cache and (is_callers or config.return_dict_in_generate)
    exports = route.target != "chain" and (cache_is_seen or returns_scores(config))
    states: dict[Row, list[Tensor]] = {
        row: target.export(row) if exports else [] for row in engine.run(rows, columns.advance)
    }

    # Plain decoding goes on reading a finished row, which shows in its scores and its cache.
    longest = max(row.new_tokens for row in rows)
    paddings = {row: [columns.pad_token] * (longest - row.new_tokens - row.padding) for row in rows}
    cache, reads_on = prompt.cache, is_callers or returns_scores(config)
    if isinstance(target, ChainAdapter):
        cache = target.finish(reads_on)
        for row, padding in paddings.items():
            if padding and returns_scores(config):
                _record_outputs(
                    row, row.tokens, padding, target.late_logits(row, len(padding)), device
                )
    else:
        for row, padding in paddings.items():
            if reads_on and padding:
                states[row] = _read_padding(target, row, states[row], padding, device)
        # Where nobody read the padding, the cache ends with the shortest row. It is still a true
        # prefix of every row, which is all that a next turn needs.
        length = longest if reads_on else longest - max(map(len, paddings.values()))
        if cache_is_seen:
            mask = torch.nn.functional.pad(prompt.mask, (0, length - 1), value=True)
            extend_cache(cache, [states[row] for row in rows], mask)

    stats = combine(call.report(engine, rows), engine.target.passes, engine.proposer.passes)
    if not config.return_dict_in_generate:
        return columns.sequences(), stats
    fields = {"sequences": columns.sequences(), CACHE_ARGUMENT: cache if has_cache else None}
    for at, name in enumerate(("logits", "scores")):
        if getattr(config, f"output_{name}"):
            steps = zip(*(row.outputs or () for row in rows), strict=True)
            fields[name] = tuple(torch.stack([pair[at] for pair in step]) for step in steps)
    is_seq2seq = prompt.model.config.is_encoder_decoder
    output: Any = (GenerateEncoderDecoderOutput if is_seq2seq else GenerateDecoderOnlyOutput)(
        **fields
    )
    output.ahsd_stats = stats
    return output, stats


def _read_padding(
    target: LaneAdapter, row: Row, states: list[Tensor], padding: list[int], device: Any
) -> list[Tensor]:
    text = list(row.tokens)
    target.load(row, [state[:, : len(text) - 1] for state in states])
    for start in range(0, len(padding), _PADDING_PER_PASS):
        piece = padding[start : start + _PADDING_PER_PASS]
        tree = DraftTree()
        [read] = target.forward([ForwardRequest(row, text, tree, tree.add_chain(piece[:-1]))])
        _record_outputs(row, text, piece, read, device)
        text += piece
        target.commit_accepted([(row, text)])
    states = target.export(row)
    target.release(row)
    return states


def _record_outputs(
    row: Row, text: list[int], padding: list[int], read: Tensor, device: Any
) -> None:
    if row.outputs is not None:
        scores = logits = read.to(device, torch.float32)
        if row.scorer is not None:
            paths = [padding[:at] for at in range(len(padding))]
            scores = row.scorer(Positions(text, paths, [None] * len(paths), set()), logits).final
        row.outputs += zip(logits, scores, strict=True)
