"""Any number of prompts through a fixed number of slots."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from transformers import PreTrainedModel

from hf_ahsd.config import check_count
from hf_ahsd.engine.sampling.processors import is_stateless
from hf_ahsd.engine.sequence.ngrams import Archive
from hf_ahsd.executor.abilities import Unsupported, shares_activation_scale
from hf_ahsd.executor.kv.prefixes import PrefixCache
from hf_ahsd.executor.model.info import model_info
from hf_ahsd.executor.prompt import Prompt
from hf_ahsd.executor.recount import recount
from hf_ahsd.frontend.bulk.collator import pad_prompts
from hf_ahsd.frontend.bulk.processors import processor_factory
from hf_ahsd.frontend.call import Call
from hf_ahsd.frontend.client import GenerateClient
from hf_ahsd.frontend.inputs import check_prompt
from hf_ahsd.frontend.planning.plan import ExecutionPlan
from hf_ahsd.frontend.planning.settings import generation_setting
from hf_ahsd.frontend.routes.entry import stock_generate
from hf_ahsd.frontend.spec import spec_for
from hf_ahsd.frontend.stopping import Stopping
from hf_ahsd.stats import AHSDStats
from hf_ahsd.support.aliases import Arguments, Keywords
from hf_ahsd.support.model_kinds import unwrap
from hf_ahsd.support.tokens import as_token_set, up_to_end

_USUAL_NEW_TOKENS = 20  # what `generate` writes if it is given no limit
_SORTED_BATCHES = 128  # enough for neighbours of like length, and it bounds the memory
_ONLY_FOR_GENERATE = (
    *"cache past_key_values".split(),
    *"input_ids inputs inputs_embeds position_ids streamer".split(),
    *"output_attentions output_hidden_states output_logits output_scores".split(),
    *"max_time return_dict_in_generate".split(),
)
# A row's result under these depends on its padding or its place in a batch, unless they are unset.
_ROW_BY_ROW = (
    "adapter_names bad_words_ids encoder_no_repeat_ngram_size logits_processor "
    "min_length no_repeat_ngram_size prefix_allowed_tokens_fn sequence_bias stop_strings "
    "stopping_criteria token_healing watermarking_config"
).split()
_ROW_BY_ROW_FACTORS = ("encoder_repetition_penalty", "guidance_scale", "repetition_penalty")


class Sample(NamedTuple):
    """One answer to write."""

    #: The prompt's place in the input.
    number: int
    prompt: list[int]
    seed: int = 0
    #: Among the answers to that prompt.
    ordinal: int = 0


@dataclass
class BatchResult:
    #: The new token ids, with the end token if one was written.
    tokens: list[int] = field(default_factory=list)
    stats: AHSDStats = field(default_factory=AHSDStats)
    #: "length" if the limit or a full context cut the answer off.
    finish_reason: Literal["stop", "length", "error"] = "error"
    #: The target's own for each token, before any temperature, penalty or truncation.
    logprobs: list[float] | None = None
    error: str | None = None


Results = Iterator[tuple[Sample, BatchResult]]


class BatchJob:
    """The settings of a bulk run, checked before any prompt is read."""

    def __init__(
        self,
        model: PreTrainedModel,
        batch_size: int,
        arguments: Keywords,
        *,
        defaults: Arguments | None = None,
        sort_by_length: bool = True,
        logprobs: bool = False,
        keeps_prefixes: bool = True,
        stopping: Callable[[Keywords], Keywords] | None = None,
    ) -> None:
        """`stopping` gives the arguments that end the answers to a batch's inputs.

        If it `keeps_prefixes`, the states of finished rows stay for later prompts that begin alike.
        """
        check_count("batch_size", batch_size)
        for name in _ONLY_FOR_GENERATE:
            if arguments.get(name) is not None and arguments[name] is not False:
                raise ValueError(f"generate_batch does not take `{name}`. Use hf_ahsd.generate.")
        arguments = arguments | {"num_return_sequences": 1}  # each sample is a row of its own
        self._new_processors = None
        if (given := arguments.get("logits_processor")) is not None:
            self._new_processors = processor_factory(given)
            arguments = arguments | {"logits_processor": self._new_processors()}
        self._model = model
        self._stopping = stopping
        stock = stock_generate(model)
        self._call = Call(model, stock, arguments, defaults, is_bulk=True, keeps_logprobs=logprobs)
        self._settings = self._call.settings
        self._archive = Archive(self._settings.longest_ngram)
        self._batch_size = batch_size
        self._sort_by_length = sort_by_length
        self._keeps_prefixes = keeps_prefixes
        self._info = model_info(unwrap(model))

    def first_seed(self) -> int:
        """The first sample's seed, from the call's `seed` or else from torch's global stream."""
        return self._call.first_seed() if self._setting("do_sample") else 0

    def run(self, samples: Iterable[Sample]) -> Results:
        """Results as they finish. A sample that fails has the cause in its result."""
        waiting = iter(samples)
        while taken := list(itertools.islice(waiting, _SORTED_BATCHES * self._batch_size)):
            window = []
            for sample in taken:
                try:
                    self._check(sample.prompt)
                    window.append(sample)
                except ValueError as error:
                    yield sample, _failure(error)
            if window:
                yield from self._run_window(window)

    def _check(self, prompt: list[int]) -> None:
        check_prompt(unwrap(self._model), len(prompt))
        if not 0 <= min(prompt) <= max(prompt) < (size := self._info.vocabulary):
            raise ValueError(f"The prompt has an id outside the vocabulary of {size}.")
        if self._setting("max_new_tokens") is None and self._limit(prompt) < 1:
            raise ValueError(f"The prompt has {len(prompt)} tokens, which fill `max_length`.")

    def _run_window(self, window: list[Sample]) -> Results:
        longest = max(window, key=lambda sample: len(sample.prompt))
        if self._sort_by_length:  # longest first, so that a lack of memory shows at once
            window.sort(key=lambda sample: -len(sample.prompt))
        if (plan := self._plan_for_slots(longest)) is not None:
            yield from self._run_in_slots(window, plan)
            return
        size = 1 if self._runs_alone(longest) else self._batch_size
        for start in range(0, len(window), size):
            yield from self._run_batch(window[start : start + size])

    def _prepare(self, sample: Sample) -> Prompt:
        prompt: Prompt = self._call.intercept(self._inputs([sample]), lambda prepared: prepared)
        return prompt

    def _plan_for_slots(self, longest: Sample) -> ExecutionPlan | None:
        """The plan, if under it a freed slot can take the next prompt."""
        with contextlib.suppress(Unsupported):
            # PEFT's `adapter_names` hold only while its own `generate` is running.
            if not (self._call.runs_own_generate or self._setting("adapter_names")):
                plan = self._call.plan(prompt := self._prepare(longest))
                if plan.admits_any_time and not Stopping.sort(prompt.criteria, 1).whole_batch:
                    return plan
        return None

    def _run_in_slots(self, window: list[Sample], plan: ExecutionPlan) -> Results:
        """A request for each sample."""
        settings = dataclasses.replace(plan.settings, archive=self._archive)
        shared_slots = self._call.shared_slots(plan)
        slots, own_cache = shared_slots or min(self._batch_size, len(window)), None
        has_room = self._keeps_prefixes and settings.max_kv_memory is None
        if has_room and not shared_slots and len(window) > slots:
            own_cache = PrefixCache.for_one_job(slots)
            settings = dataclasses.replace(
                settings, prefix_cache=settings.prefix_cache or own_cache
            )
        plan = dataclasses.replace(plan, settings=settings)
        spec = spec_for(plan, slots, has_many_rows=len(window) > 1)
        running: dict[GenerateClient, Sample] = {}
        too_large = []

        def clients() -> Iterator[GenerateClient]:
            for sample in window:
                prompt = self._prepare(sample)
                prompt.config.return_dict_in_generate = False
                own = dataclasses.replace(plan, prompt=prompt)
                client = GenerateClient(own, spec, [sample.seed], self._limit(sample.prompt))
                client.request.isolate_errors()
                try:
                    self._call.check_fits(client)
                except ValueError as error:
                    too_large.append((sample, _failure(error)))
                else:
                    running[client] = sample
                    yield client

        shares_passes = shared_slots is not None
        for client in self._call.run(clients(), shares_passes, self._batch_size, keeps_errors=True):
            sample, [row] = running.pop(client), client.request.rows
            if row.error is not None:
                yield sample, _failure(row.error)
            else:
                tokens = [entry.token for entry in row.trace]
                yield sample, self._result(sample, tokens, *self._call.report(client))
        yield from too_large
        if own_cache is not None:
            own_cache.clear()

    def _runs_alone(self, longest: Sample) -> bool:
        """Whether a row's result would depend on the others in a padded batch."""
        limit = min(self._info.stepwise.start - 1, self._info.context)
        is_seq2seq = self._model.config.is_encoder_decoder
        return bool(
            any(map(self._setting, _ROW_BY_ROW))
            or self._stopping is not None
            or any(self._setting(name) not in (None, 1) for name in _ROW_BY_ROW_FACTORS)
            or (self._setting("forced_bos_token_id") is not None and not is_seq2seq)
            or shares_activation_scale(self._model)
            or self._settings.source.reads_target_outputs
            or self._settings.json_schema is not None
            or self._setting("max_new_tokens") is None
            or len(longest.prompt) + self._setting("max_new_tokens") > limit
        )

    def _run_batch(self, batch: list[Sample]) -> Results:
        """One `generate` call, which AHSD or transformers decodes."""
        inputs = self._inputs(batch)
        inputs["return_dict_in_generate"] = True
        try:
            output, stats = self._call.execute(inputs, [sample.seed for sample in batch])
        except (ValueError, IndexError, RuntimeError) as error:
            if len(batch) == 1:
                yield batch[0], _failure(error)
            else:  # to find the prompt that is at fault
                for sample in batch:
                    yield from self._run_batch([sample])
            return
        skipped = 1 if self._model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
        for at, tokens in enumerate(output.sequences[:, skipped:].tolist()):
            own = stats.rows[at] if stats.rows else AHSDStats(fallback=stats.fallback)
            yield batch[at], self._result(batch[at], up_to_end(tokens, self._end_tokens), own)

    def _result(self, sample: Sample, tokens: list[int], stats: AHSDStats) -> BatchResult:
        logprobs = stats.logprobs
        if self._settings.keeps_logprobs and logprobs is None:  # transformers has decoded it
            logprobs = [
                each.value for each in recount(self._model, sample.prompt, [tokens])[0].logprobs
            ]
        is_cut = len(tokens) >= self._limit(sample.prompt) and not self._has_ended(sample, tokens)
        return BatchResult(tokens, stats, "length" if is_cut else "stop", logprobs)

    def _limit(self, prompt: list[int]) -> int:
        """The most new tokens. A row ends with the context, so that it brings no other down."""
        used = 1 if self._model.config.is_encoder_decoder else len(prompt)
        most, whole = self._setting("max_new_tokens"), self._setting("max_length")
        if most is None:
            most = _USUAL_NEW_TOKENS if whole is None else whole - used
        return int(min(most, self._info.context - used + 1))

    def _has_ended(self, sample: Sample, tokens: list[int]) -> bool:
        """Whether an answer that has reached its limit would have ended there anyway."""
        if tokens[-1] in self._end_tokens:
            return self._setting("forced_eos_token_id") is None
        own = self._stopping(pad_prompts(self._model, [sample.prompt], 0)) if self._stopping else {}
        criteria = (self._call.built_arguments | own).get("stopping_criteria") or ()
        start = [0] if self._model.config.is_encoder_decoder else sample.prompt
        should_stop = Stopping.sort(criteria, 1).for_row(torch.tensor(start), 0)
        return should_stop is not None and should_stop(tokens)

    def _inputs(self, batch: list[Sample]) -> Keywords:
        prompts, pad = [sample.prompt for sample in batch], self._setting("pad_token_id") or 0
        inputs: Keywords = pad_prompts(self._model, prompts, pad)
        if self._stopping is not None:
            inputs |= self._stopping(inputs)
        if self._new_processors is not None:
            inputs["logits_processor"] = self._new_processors()
        if allowed := self._call.arguments.get("prefix_allowed_tokens_fn"):
            inputs["prefix_allowed_tokens_fn"] = _ByPromptNumber(allowed, batch)
        if names := self._call.arguments.get("adapter_names"):
            inputs["adapter_names"] = [names[sample.number % len(names)] for sample in batch]
        return inputs

    @property
    def _end_tokens(self) -> frozenset[int]:
        return as_token_set(self._setting("eos_token_id"))

    def _setting(self, name: str) -> Any:
        return generation_setting(self._model, self._call.arguments, name)


class _ByPromptNumber:
    """A `prefix_allowed_tokens_fn` that gets each prompt's place in the input, and not its row."""

    def __init__(self, allowed: Callable[..., list[int]], batch: list[Sample]) -> None:
        self._allowed, self._batch = allowed, batch
        self.stateless = is_stateless(allowed)

    def __call__(self, row: int, text: torch.Tensor) -> list[int]:
        return self._allowed(self._batch[row].number, text)


def _failure(error: BaseException) -> BatchResult:
    return BatchResult(error=str(error) if type(error) is ValueError else repr(error))
