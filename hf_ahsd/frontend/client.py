"""One prepared `generate` call as a client of the engine: its request, criteria and result."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional
from transformers import Cache, DynamicCache
from transformers.generation.utils import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput
from transformers.utils import ModelOutput

from hf_ahsd.engine.params import RowInput, SamplingParams
from hf_ahsd.engine.request import Observer, Request, Spec
from hf_ahsd.engine.sequence.row import Row
from hf_ahsd.engine.speculator import Speculator
from hf_ahsd.executor.kv.cache import States
from hf_ahsd.executor.kv.padded import extend_cache, read_cached_row
from hf_ahsd.executor.model.info import model_info
from hf_ahsd.executor.prompt import is_dynamic
from hf_ahsd.executor.runners.base import ModelRunner
from hf_ahsd.executor.runners.chain import ChainRunner
from hf_ahsd.executor.runners.prefill import holder_of_cache
from hf_ahsd.executor.runners.slots import SlotRunner
from hf_ahsd.frontend.inputs import source_rows, token_rows
from hf_ahsd.frontend.planning.plan import ExecutionPlan
from hf_ahsd.frontend.spec import spec_for
from hf_ahsd.frontend.stopping import Stopping
from hf_ahsd.support.compat import is_callers_cache
from hf_ahsd.support.devices import upload_ids


class GenerateClient(Observer):
    """What `generate` has beyond a request: stopping criteria, a cache, and padding to read."""

    def __init__(
        self, plan: ExecutionPlan, spec: Spec, seeds: Sequence[int], limit: int | None = None
    ) -> None:
        """`limit` may lower the call's own number of new tokens."""
        assert plan.prompt is not None
        self.plan = plan
        self._prompt = prompt = plan.prompt
        self._stopping = stopping = Stopping.sort(prompt.criteria, len(seeds))
        self._sequences = padded = prompt.input_ids
        self._stopped = padded.new_zeros(len(seeds), dtype=torch.bool)
        self._scores: tuple[Tensor, ...] | None = () if prompt.returns("scores") else None
        self._shows_cache = prompt.shows_cache  # a runner may yet add a cache for its own use
        self._reads_padding = plan.keeps_state or self._is_padding_seen()
        #: The keys and values of the rows that have left the engine, if they will be needed.
        self._states: dict[Row, States] = {}
        self._target = ModelRunner()
        self.needs_all_states = self._needs_all_states()
        # Criteria are owed the target's scores, which a bypassed token gets at its audit.
        self.needs_audits = self._scores is not None and bool(stopping.whole_batch)

        texts = token_rows(prompt)
        most = max(stopping.max_length - padded.shape[1], 1)
        self._max_new_tokens = most if limit is None else min(most, limit)
        adapters = [plan.adapters[at] if plan.adapters else None for at in range(len(texts))]
        inputs = [
            RowInput(text, seed, source, stopping.for_row(row, len(text)), adapter)
            for text, seed, source, row, adapter in zip(
                texts,
                seeds,
                source_rows(prompt),
                padded,
                adapters,
                strict=True,
            )
        ]
        sampling = self._sampling(len(texts[0]))
        self.request = Request(spec, inputs, sampling, plan.speculation, self, padded)

    @property
    def has_outgrown_slot(self) -> bool:
        """Whether it has ended only because its text has to go on as a chain."""
        row = self.request.rows[0]
        if self.request.is_aborted or row.remaining or row.max_new_tokens == self._max_new_tokens:
            return False
        ends = row.tokens[-1] in row.end_tokens or (row.should_stop and row.should_stop(row.tokens))
        return not (ends or self._stopped.all())

    def on_start(self, speculator: Speculator) -> None:
        self._target, prompt = holder_of_cache(speculator.target), self._prompt
        if isinstance(speculator.target, SlotRunner) and (past := prompt.past_length):
            for at, row in enumerate(self.request.rows):
                states = read_cached_row(prompt.cache, at, prompt.mask[at, :past])
                speculator.target.cache.load(row, states)

    def on_column(self, at: int) -> None:
        """Consults the criteria that see the whole batch."""
        if not self._stopping.whole_batch:
            return
        rows, column = (
            self.request.rows,
            upload_ids(self.request.column(at), self._sequences.device),
        )
        self._sequences = torch.cat([self._sequences, column[:, None]], dim=1)
        if self._scores is not None:
            latest = [row.outputs[: at + 1][-1][1] for row in rows if row.outputs]
            self._scores += (torch.stack(latest),)
        for criterion in self._stopping.whole_batch:
            self._stopped = self._stopped | criterion(self._sequences, self._scores)
        stopped = self._stopped.tolist()
        if self._stopping.pads or all(stopped):
            for row, stop in zip(rows, stopped, strict=True):
                if stop and row.new_tokens > at:
                    row.stop_after(at + 1)

    def after_columns(self) -> None:
        if not self._reads_padding:
            return
        is_over = all(row.finished and not row.budget.unaudited for row in self.request.rows)
        for row in self.request.rows:
            row.is_held = not is_over
            row.padding_due = self.request.columns - row.new_tokens if row.finished else 0

    def on_retire(self, row: Row) -> None:
        is_cut = not row.remaining and row.max_new_tokens < self._max_new_tokens
        if isinstance(self._target, SlotRunner) and (self._shows_cache or is_cut):
            self._states[row] = self._target.export(row, row.tokens)

    def on_abandon(self) -> None:
        """Takes all that was not sent out of a cache that the caller holds."""
        target, prompt = self._target, self.plan.prompt or self._prompt
        if isinstance(target, ChainRunner) and target.has_started and not prompt.is_torn:
            target.finish()

    def continue_as_chain(self) -> None:
        """Moves the text to the model's own cache, with all of it so far as the prompt."""
        [row], prompt = self.request.rows, self._prompt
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
            target="chain",
            prompt=dataclasses.replace(prompt, input_ids=ids, inputs=inputs),
            slots_until=None,
            compiler=None,
            written_before=row.new_tokens,
        )
        self.request.spec = spec_for(self.plan)
        row.max_new_tokens, row.finished = self._max_new_tokens, False
        row.rules = row.rules._replace(choices=1)

    def output(self) -> Tensor | ModelOutput:
        """What `generate` returns."""
        prompt, cache = self._prompt, self._fill_cache()
        columns = list(map(self.request.column, range(self.request.columns)))
        new = prompt.input_ids.new_tensor(columns).view(-1, len(self.request.rows)).T
        sequences = torch.cat([prompt.input_ids, new], 1)
        if not prompt.config.return_dict_in_generate:
            return sequences
        fields = {"sequences": sequences, "cache": cache}
        for at, name in enumerate(("logits", "scores")):
            if prompt.returns(name):
                steps = zip(*(row.outputs or () for row in self.request.rows), strict=True)
                fields[name] = tuple(torch.stack([pair[at] for pair in step]) for step in steps)
        is_seq2seq = prompt.model.config.is_encoder_decoder
        return (GenerateEncoderDecoderOutput if is_seq2seq else GenerateDecoderOnlyOutput)(**fields)

    def _sampling(self, prompt_length: int) -> SamplingParams:
        prompt, stopping, most = self._prompt, self._stopping, self._max_new_tokens
        can_stop = stopping.end_tokens or stopping.stop_strings or stopping.whole_batch
        fewest = min(prompt.config.min_new_tokens or 1, most) if can_stop else most
        if (until := self.plan.slots_until) is not None:
            most = min(most, until - prompt_length)
        return SamplingParams(
            max_new_tokens=most,
            min_new_tokens=fewest,
            end_tokens=stopping.end_tokens,
            pad_token=prompt.pad_token,
            do_sample=bool(prompt.config.do_sample),
            processors=prompt.processors,  # transformers has put the temperature among them
            logprobs=self.plan.settings.keeps_logprobs,
            keeps_scores=prompt.returns("scores", "logits"),
        )

    def _is_padding_seen(self) -> bool:
        """Whether the padding that plain decoding reads after a row's end shows to the caller."""
        prompt = self._prompt
        # A recurrent state cannot be cut back to the shortest row.
        is_recurrent = prompt.shows_cache and bool(model_info(prompt.model).recurrent)
        return prompt.returns("scores", "logits") or is_callers_cache(prompt.cache) or is_recurrent

    def _fill_cache(self) -> Cache | None:
        prompt = self._prompt
        if not self._shows_cache or self.request.is_aborted:
            return None
        if isinstance(self._target, ChainRunner):
            return self._target.finish()
        # If no padding was read, it ends with the shortest row. That is still a true prefix of
        # every row, which is all that a next turn needs.
        read = min(row.new_tokens + row.padding for row in self.request.rows) - 1
        mask = functional.pad(prompt.mask, (0, read), value=True)
        with prompt.writing_cache():
            extend_cache(prompt.cache, [self._states[row] for row in self.request.rows], mask)
        return prompt.cache

    def _needs_all_states(self) -> bool:
        """A batch's rows may be taken back to the shortest, and a cache may have no windows."""
        if len(self._sequences) > 1:
            return self._shows_cache or self._reads_padding
        return self._shows_cache and not any(getattr(self._prompt.cache, "is_sliding", ()))
