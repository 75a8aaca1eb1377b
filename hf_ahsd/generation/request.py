"""One prepared `generate` call while the engine runs it: its rows, its callbacks and its result."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.generation.utils import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

from hf_ahsd.engine.speculator import Engine
from hf_ahsd.generation.assembly import build_rows
from hf_ahsd.generation.callbacks.stopping import Stopping
from hf_ahsd.generation.runners import holder_of_cache, runs_in_core
from hf_ahsd.runner.chain import ChainRunner
from hf_ahsd.runner.kv.padded import extend_cache, read_cached_row
from hf_ahsd.runner.prefill import PrefillRunner
from hf_ahsd.runner.prompt import Prompt
from hf_ahsd.runner.slots import SlotRunner
from hf_ahsd.sequence.row import Row
from hf_ahsd.support.compat import is_callers_cache


class Request:
    """Rows advance unevenly, but streamers and stopping criteria get one whole column at a time."""

    def __init__(
        self, plan: Any, engine: Engine, seeds: Sequence[int], streamer: Any = None
    ) -> None:
        prompt: Prompt = plan.prompt
        self._archive, self.runs_in_core = plan.settings.archive, runs_in_core(engine.target)
        self._prompt, self._streamer, self._sequences = prompt, streamer, prompt.input_ids
        self._stopping = Stopping.sort(prompt.criteria, len(seeds))
        self.rows = build_rows(plan, self._stopping, seeds)
        self._columns = 0
        self._stopped = self._sequences.new_zeros(len(seeds), dtype=torch.bool)
        self._scores: tuple[Tensor, ...] | None = () if prompt.returns("scores") else None
        # Plain decoding reads on in padding after a row's end, which shows in scores and caches.
        is_seen = prompt.returns("scores", "logits") or is_callers_cache(prompt.cache)
        self._reads_padding = is_seen or self.rows[0].cohort is not None
        self._target = holder_of_cache(engine.target)
        self._shows_cache = prompt.shows_cache  # a runner may yet add a cache for its own use
        #: The keys and values of the rows that have left the engine, if the caller gets a cache.
        self._states: dict[Row, list[Tensor]] = {}
        if not isinstance(engine.target, PrefillRunner) and (past := prompt.past_length):
            for at, row in enumerate(self.rows):
                self._target.load(row, read_cached_row(prompt.cache, at, prompt.mask[at, :past]))
        if streamer is not None:
            streamer.put(prompt.input_ids.cpu())

    def advance(self) -> None:
        """Release every column that all rows have reached."""
        while self._is_ready(at := self._columns):
            self._columns += 1
            if self._stopping.whole_batch:
                self._consult_criteria(at)
            if self._streamer is not None:
                self._streamer.put(torch.tensor([_token(row, at) for row in self.rows]))
        is_over = all(row.finished and not row.budget.unaudited for row in self.rows)
        for row in self.rows if self._reads_padding else ():
            row.is_held = not is_over
            row.padding_due = self._columns - row.new_tokens if row.finished else 0

    def retire(self, row: Row) -> bool:
        """Take a row that is about to leave the engine. True if it is the last."""
        if self._archive is not None:
            self._archive.add(row.tokens, row.new_tokens, row.cache_salt)
        exports = self._shows_cache and isinstance(self._target, SlotRunner)
        self._states[row] = self._target.export(row) if exports else []
        return len(self._states) == len(self.rows)

    def output(self) -> Any:
        """What `generate` returns."""
        prompt, cache = self._prompt, self._fill_cache()
        new = [[_token(row, at) for at in range(self._columns)] for row in self.rows]
        sequences = torch.cat([prompt.input_ids, prompt.input_ids.new_tensor(new)], 1)
        if not prompt.config.return_dict_in_generate:
            return sequences
        fields = {"sequences": sequences, "cache": cache}
        for at, name in enumerate(("logits", "scores")):
            if prompt.returns(name):
                steps = zip(*(row.outputs or () for row in self.rows), strict=True)
                fields[name] = tuple(torch.stack([pair[at] for pair in step]) for step in steps)
        is_seq2seq = prompt.model.config.is_encoder_decoder
        return (GenerateEncoderDecoderOutput if is_seq2seq else GenerateDecoderOnlyOutput)(**fields)

    def abandon(self) -> None:
        """After an exception, take all that was not sent out of a cache that the caller holds."""
        target, prompt = self._target, self._prompt
        if isinstance(target, ChainRunner) and target.has_started and not prompt.is_torn:
            target.finish()

    def _fill_cache(self) -> Any:
        prompt = self._prompt
        if not self._shows_cache:
            return None
        if isinstance(self._target, ChainRunner):
            return self._target.finish()
        # If no padding was read, it ends with the shortest row. That is still a true prefix of
        # every row, which is all that a next turn needs.
        read = min(row.new_tokens + row.padding for row in self.rows) - 1
        mask = functional.pad(prompt.mask, (0, read), value=True)
        with prompt.writing_cache():
            extend_cache(prompt.cache, [self._states[row] for row in self.rows], mask)
        return prompt.cache

    def _is_ready(self, at: int) -> bool:
        reached = [row for row in self.rows if row.new_tokens > at]
        if not reached or any(row.new_tokens <= at and not row.finished for row in self.rows):
            return False
        # Criteria are owed the target's scores, which a bypassed token gets at its audit.
        waits_for_scores = self._scores is not None and self._stopping.whole_batch
        return not waits_for_scores or all(row.trace[at].audited for row in reached)

    def _consult_criteria(self, at: int) -> None:
        column = self._sequences.new_tensor([[_token(row, at)] for row in self.rows])
        self._sequences = torch.cat([self._sequences, column], dim=1)
        if self._scores is not None:
            latest = [row.outputs[: at + 1][-1][1] for row in self.rows if row.outputs]
            self._scores += (torch.stack(latest),)
        for criterion in self._stopping.whole_batch:
            self._stopped = self._stopped | criterion(self._sequences, self._scores)
        stopped = self._stopped.tolist()
        if self._stopping.pads or all(stopped):
            for row, stop in zip(self.rows, stopped, strict=True):
                if stop and row.new_tokens > at:
                    row.stop_after(at + 1)


def run_requests(engine: Engine, requests: Iterable[Request]) -> Iterator[Request]:
    """Yield each request when it is done. The next is taken only once the engine has room."""
    owners: dict[Row, Request] = {}

    def rows() -> Iterator[Row]:
        for request in requests:
            owners.update(dict.fromkeys(request.rows, request))
            yield from request.rows

    def advance() -> None:
        for request in dict.fromkeys(owners.values()):
            request.advance()

    try:
        for row in engine.run(rows(), advance):
            if (request := owners.pop(row)).retire(row):
                yield request
    finally:
        for request in dict.fromkeys(owners.values()):
            request.abandon()


def _token(row: Row, at: int) -> int:
    return row.trace[at].token if at < row.new_tokens else row.pad_token
