"""One prepared `generate` call while the engine runs it: its rows, its callbacks and its result."""

import bisect
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import DynamicCache
from transformers.generation.utils import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

from hf_ahsd.drafts.heads.runner import is_head
from hf_ahsd.engine.memory import Demand
from hf_ahsd.engine.request import Blueprint, Request
from hf_ahsd.engine.sequence.row import Row
from hf_ahsd.engine.speculator import Speculator
from hf_ahsd.executor.kv.cache import States
from hf_ahsd.executor.kv.padded import extend_cache, read_cached_row
from hf_ahsd.executor.model.info import model_info
from hf_ahsd.executor.prompt import is_dynamic
from hf_ahsd.executor.runners.base import ModelRunner
from hf_ahsd.executor.runners.chain import ChainRunner
from hf_ahsd.executor.runners.slots import SlotRunner
from hf_ahsd.frontend.assembly import blueprint_for
from hf_ahsd.frontend.planning.plan import ExecutionPlan
from hf_ahsd.frontend.rows import build_rows
from hf_ahsd.frontend.runners import holder_of_cache, runs_in_core
from hf_ahsd.frontend.stopping import Stopping
from hf_ahsd.support.compat import is_callers_cache


class GenerateRequest(Request):
    """Rows advance unevenly, but streamers and stopping criteria get one whole column at a time."""

    def __init__(self, plan: ExecutionPlan, blueprint: Blueprint, seeds: Sequence[int]) -> None:
        assert plan.prompt is not None
        self.plan, self.runs_in_core, self._fails_quietly = plan, False, False
        #: Those of the target and of the draft while it ran.
        self.passes = self._passes_before = 0, 0
        self._prompt = prompt = plan.prompt
        self._stopping = Stopping.sort(prompt.criteria, len(seeds))
        self._rows = build_rows(plan, prompt, self._stopping, seeds)
        super().__init__(self._rows, blueprint)
        self._sequences, self._columns = prompt.input_ids, 0
        self._stopped = self._sequences.new_zeros(len(seeds), dtype=torch.bool)
        self._scores: tuple[Tensor, ...] | None = () if prompt.returns("scores") else None
        # Plain decoding reads on in padding after a row's end, which shows in scores and caches.
        is_seen = prompt.returns("scores", "logits") or is_callers_cache(prompt.cache)
        # A recurrent state cannot be cut back to the shortest row.
        is_seen = is_seen or (prompt.shows_cache and bool(model_info(prompt.model).recurrent))
        self._reads_padding = is_seen or self.rows[0].cohort is not None
        self._shows_cache = prompt.shows_cache  # a runner may yet add a cache for its own use
        #: The keys and values of the rows that have left the engine, if they will be needed.
        self._states: dict[Row, States] = {}
        self._speculator: Speculator | None = None
        self._target = ModelRunner()
        for row in self.rows:
            row.keeps_all_states = self._needs_all_states()
        self._max_new_tokens = self.rows[0].max_new_tokens
        self.limit(self._max_new_tokens)

    @property
    def has_outgrown_slot(self) -> bool:
        """Whether it has ended only because its text has to go on as a chain."""
        row = self.rows[0]
        if self.is_aborted or row.remaining or row.max_new_tokens == self._max_new_tokens:
            return False
        ends = row.tokens[-1] in row.end_tokens or (row.should_stop and row.should_stop(row.tokens))
        return not (ends or self._stopped.all())

    def fail_quietly(self) -> None:
        """From now on an exception that a row causes stays in the row, and is not raised."""
        self._fails_quietly = True
        for row in self.rows:
            row.fails_alone = True

    def keeps(self, error: BaseException) -> bool:
        is_own = any(row.error is error for row in self.rows)
        return self._fails_quietly and is_own and isinstance(error, Exception)

    def limit(self, max_new_tokens: int) -> None:
        self._max_new_tokens = most = min(self._max_new_tokens, max_new_tokens)
        stopping, until = self._stopping, self.plan.slots_until
        for row in self.rows:
            row.max_new_tokens = most if until is None else min(most, until - len(row.tokens))
        can_stop = stopping.end_tokens or stopping.stop_strings or stopping.whole_batch
        fewest = (self._prompt.config.min_new_tokens or 1) if can_stop else most
        self.fewest_new_tokens = min(fewest, most)

    def limit_to_memory(self, most_bytes: int) -> None:
        """End the answer when the cache is full, as at the end of the context."""
        if self.blueprint is None or (footprint := self.blueprint.footprint) is None:
            return

        def needed(ahead: int) -> int:
            rows = self.rows
            return footprint.bytes(Demand(len(r.tokens) + ahead, r.keeps_all_states) for r in rows)

        self.limit(max(bisect.bisect(range(self._max_new_tokens), most_bytes, key=needed), 1))

    def start(self, speculator: Speculator) -> None:
        self._speculator, self._target = speculator, holder_of_cache(speculator.target)
        self.runs_in_core = runs_in_core(speculator.target)
        self._passes_before = _minus(_passes_of(speculator), self.passes)
        prompt = self._prompt
        if isinstance(speculator.target, SlotRunner) and (past := prompt.past_length):
            for at, row in enumerate(self.rows):
                states = read_cached_row(prompt.cache, at, prompt.mask[at, :past])
                speculator.target.cache.load(row, states)

    def advance(self) -> list[list[int]]:
        columns = []
        while self._is_ready(at := self._columns):
            self._columns += 1
            if self._stopping.whole_batch:
                self._consult_criteria(at)
            columns.append([_token(row, at) for row in self.rows])
        is_over = all(row.finished and not row.budget.unaudited for row in self.rows)
        for row in self.rows if self._reads_padding else ():
            row.is_held = not is_over
            row.padding_due = self._columns - row.new_tokens if row.finished else 0
        if self._speculator is not None:
            self.passes = _minus(_passes_of(self._speculator), self._passes_before)
        return columns

    def retire(self, row: Row) -> None:
        if (archive := self.plan.settings.archive) is not None:
            archive.add(row.tokens, row.new_tokens, row.cache_salt)
        is_cut = not row.remaining and row.max_new_tokens < self._max_new_tokens
        if isinstance(self._target, SlotRunner) and (self._shows_cache or is_cut):
            self._states[row] = self._target.export(row, row.tokens)

    def continue_as_chain(self) -> None:
        """From here on the model runs in its own cache, with the text so far as its prompt."""
        [row], prompt, settings = self._rows, self._prompt, self.plan.settings
        ids = prompt.input_ids.new_tensor([row.tokens])
        inputs = prompt.inputs | {"attention_mask": torch.ones_like(ids)}
        if prompt.positions is not None:
            positions = torch.arange(len(row.tokens), device=ids.device)
            inputs["position_ids"] = positions.expand(*prompt.positions.shape[:-1], -1)
        if not is_dynamic(prompt.cache):
            inputs["cache"] = DynamicCache(config=prompt.model.config.get_text_config(decoder=True))
        extend_cache(
            inputs["cache"], [self._states.pop(row)], torch.ones_like(ids[:, 1:]).bool().cpu()
        )
        self.plan = dataclasses.replace(
            self.plan,
            settings=dataclasses.replace(settings, draft=None)
            if is_head(settings.draft)
            else settings,
            target="chain",
            prompt=dataclasses.replace(prompt, input_ids=ids, inputs=inputs),
            slots_until=None,
            written_before=row.new_tokens,
        )
        self.blueprint, self.fewest_new_tokens = blueprint_for(self.plan, slots=1), 1
        row.max_new_tokens, row.finished = self._max_new_tokens, False
        row.rules = row.rules._replace(choices=1)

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
        target, prompt = self._target, self.plan.prompt or self._prompt
        if isinstance(target, ChainRunner) and target.has_started and not prompt.is_torn:
            target.finish()

    def _fill_cache(self) -> Any:
        prompt = self._prompt
        if not self._shows_cache or self.is_aborted:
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

    def _needs_all_states(self) -> bool:
        """A batch's rows may be taken back to the shortest, and a cache may have no windows."""
        if len(self.rows) > 1:
            return self._shows_cache or self._reads_padding
        return self._shows_cache and not any(getattr(self._prompt.cache, "is_sliding", ()))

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


def _passes_of(speculator: Speculator) -> tuple[int, int]:
    return speculator.target.passes, speculator.proposer.passes


def _minus(first: tuple[int, int], second: tuple[int, int]) -> tuple[int, int]:
    return first[0] - second[0], first[1] - second[1]


def _token(row: Row, at: int) -> int:
    return row.trace[at].token if at < row.new_tokens else row.pad_token
