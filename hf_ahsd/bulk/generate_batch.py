"""Any number of prompts through a fixed number of slots."""

import contextlib
import dataclasses
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tqdm.auto import tqdm

from hf_ahsd.bulk.collator import pad_prompts
from hf_ahsd.bulk.prompts import SpecialTokens, unpadded_prompts
from hf_ahsd.config import check_count
from hf_ahsd.forward.abilities import Unsupported, shares_activation_scale
from hf_ahsd.generation.assembly import blueprint_for
from hf_ahsd.generation.call import Call
from hf_ahsd.generation.callbacks.stateful import processor_factory
from hf_ahsd.generation.callbacks.stopping import Stopping
from hf_ahsd.generation.inputs import check_prompt
from hf_ahsd.generation.planning.plan import ExecutionPlan
from hf_ahsd.generation.planning.settings import Settings, generation_setting
from hf_ahsd.generation.request import GenerateRequest
from hf_ahsd.hf.enable import current_handle
from hf_ahsd.hf.entry import stock_generate
from hf_ahsd.introspect.traits import read_traits, unwrap
from hf_ahsd.propose.generator import copy_generator
from hf_ahsd.quantize.usage import generating
from hf_ahsd.runner.kv.prefixes import PrefixCache
from hf_ahsd.runner.prompt import Prompt
from hf_ahsd.sequence.ngrams import Archive
from hf_ahsd.stats import AHSDStats
from hf_ahsd.support.tokens import as_token_set, up_to_end

#: A prompt with its place in the input.
Numbered = tuple[int, list[int]]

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


@dataclass
class BatchResult:
    #: The new token ids, with the end token if one was written.
    tokens: list[int]
    stats: AHSDStats


#: Each with the number of its prompt.
Results = Iterator[tuple[int, BatchResult]]


def generate_batch(
    model: Any,
    prompts: Any,
    *,
    batch_size: int = 8,
    sort_by_length: bool = True,
    progress: bool = True,
    **arguments: Any,
) -> list[BatchResult]:
    """One result for each prompt, in input order.

    `prompts` are lists of token ids, a tokenizer's encoding or a tokenized data set, padded or not.
    A freed slot takes the next prompt at once. `arguments` are those of `hf_ahsd.generate`, and
    apply to each prompt as if it were alone.
    """
    handle, mask = current_handle(model), arguments.pop("attention_mask", None)
    job = BatchJob(
        model, batch_size, arguments, sort_by_length, handle.defaults if handle else None
    )
    rows = unpadded_prompts(prompts, mask, SpecialTokens.of(model, arguments))
    numbered = [(at, job.checked(row, f"Prompt {at}")) for at, row in enumerate(rows)]
    finished = tqdm(job.run(numbered), total=len(numbered), unit="prompt", disable=not progress)
    with generating(model):
        return [result for _, result in sorted(finished, key=operator.itemgetter(0))]


class BatchJob:
    """The settings of a bulk run, checked before any prompt is read."""

    def __init__(
        self,
        model: Any,
        batch_size: int,
        arguments: dict[str, Any],
        sort_by_length: bool = True,
        defaults: Mapping[str, Any] | None = None,
        stopping: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
    ) -> None:
        """`stopping` gives the arguments that end the answers to a batch's inputs."""
        check_count("batch_size", batch_size)
        for name in _ONLY_FOR_GENERATE:
            if arguments.get(name) is not None and arguments[name] is not False:
                raise ValueError(f"generate_batch does not take `{name}`. Use hf_ahsd.generate.")
        if (generation_setting(model, arguments, "num_return_sequences") or 1) > 1:
            raise ValueError("generate_batch takes no `num_return_sequences`. Repeat the prompt.")
        self._new_processors = None
        if (given := arguments.get("logits_processor")) is not None:
            self._new_processors = processor_factory(given)
            arguments = arguments | {"logits_processor": self._new_processors()}
        self._model = model
        self._stopping = stopping
        self._call = Call(model, stock_generate(model), arguments, defaults)
        self._call.is_bulk, self._settings = True, self._call.settings
        self._archive = Archive(self._settings.longest_ngram)
        self._batch_size = batch_size
        self._sort_by_length = sort_by_length
        self._traits = read_traits(unwrap(model))

    def checked(self, tokens: list[int], name: str) -> list[int]:
        check_prompt(unwrap(self._model), len(tokens), name)
        if not 0 <= min(tokens) <= max(tokens) < (size := self._traits.vocabulary):
            raise ValueError(f"{name} has an id outside the vocabulary of {size}.")
        return tokens

    def run(self, prompts: Iterable[Numbered], seed: int | None = None) -> Results:
        """Results as they finish. A prompt's random stream depends on `seed` and its number."""
        if seed is None:
            seed = self._call.first_seed() if self._setting("do_sample") else 0
        waiting = iter(prompts)
        while window := list(itertools.islice(waiting, _SORTED_BATCHES * self._batch_size)):
            longest = max(window, key=lambda item: len(item[1]))
            if self._sort_by_length:  # longest first, so that a lack of memory shows at once
                window.sort(key=lambda item: -len(item[1]))
            if (plan := self._plan_for_slots(longest)) is not None:
                yield from self._run_in_slots(window, plan, seed)
            else:
                yield from self._run_in_batches(window, seed)

    def _prepare(self, item: Numbered) -> Prompt:
        prompt: Prompt = self._call.intercept(self._inputs([item]), lambda prepared: prepared)
        return prompt

    def _plan_for_slots(self, longest: Numbered) -> ExecutionPlan | None:
        """The plan, if under it a freed slot can take the next prompt."""
        with contextlib.suppress(Unsupported):
            # PEFT's `adapter_names` hold only while its own `generate` is running.
            if not (self._call.runs_own_generate or self._setting("adapter_names")):
                plan = self._call.plan(prompt := self._prepare(longest))
                if plan.admits_any_time and not Stopping.sort(prompt.criteria, 1).whole_batch:
                    return plan
        return None

    def _run_in_slots(self, window: list[Numbered], plan: ExecutionPlan, seed: int) -> Results:
        """A request for each prompt."""
        settings = dataclasses.replace(self._fresh_settings(), archive=self._archive)
        shared_slots = self._call.shared_slots(plan)
        slots, own_cache = shared_slots or min(self._batch_size, len(window)), None
        if not shared_slots and len(window) > slots and settings.max_kv_memory is None:
            own_cache = PrefixCache.for_one_job(slots)
            settings = dataclasses.replace(
                settings, prefix_cache=settings.prefix_cache or own_cache
            )
        plan = dataclasses.replace(plan, settings=settings)
        blueprint = blueprint_for(plan, slots, has_many_rows=len(window) > 1)
        numbers: dict[GenerateRequest, int] = {}

        def start(number: int, tokens: list[int]) -> GenerateRequest:
            prompt = self._prepare((number, tokens))
            prompt.config.return_dict_in_generate = False
            own = dataclasses.replace(plan, prompt=prompt)
            numbers[request := GenerateRequest(own, blueprint, [seed + number])] = number
            # One row at the end of the context must not bring the others down.
            request.limit(self._traits.context - len(tokens) + 1)
            return request

        requests = itertools.starmap(start, window)
        for request in self._call.run(requests, shared_slots is not None, self._batch_size):
            [row], [stats] = request.rows, self._call.report(request)
            yield numbers.pop(request), BatchResult([entry.token for entry in row.trace], stats)
        if own_cache is not None:
            own_cache.clear()

    def _run_in_batches(self, window: list[Numbered], seed: int) -> Results:
        """One `generate` call for each batch, which AHSD or transformers decodes."""
        limit = min(self._traits.stepwise.start - 1, self._traits.context)
        is_seq2seq = self._model.config.is_encoder_decoder
        alone = (
            any(map(self._setting, _ROW_BY_ROW))
            or self._stopping is not None
            or any(self._setting(name) not in (None, 1) for name in _ROW_BY_ROW_FACTORS)
            or (self._setting("forced_bos_token_id") is not None and not is_seq2seq)
            or shares_activation_scale(self._model)
            or self._settings.drafts_from_states
            or self._settings.json_schema is not None
            or self._setting("max_new_tokens") is None
            or max(len(prompt) for _, prompt in window) + self._setting("max_new_tokens") > limit
        )
        size = 1 if alone else self._batch_size
        end_tokens = as_token_set(self._setting("eos_token_id"))
        for start in range(0, len(window), size):
            batch = window[start : start + size]
            inputs, seeds = self._inputs(batch), [seed + number for number, _ in batch]
            inputs["return_dict_in_generate"] = True
            self._call.settings = self._fresh_settings()
            output, stats = self._call.execute(inputs, seeds)
            skipped = 1 if is_seq2seq else inputs["input_ids"].shape[1]
            for at, tokens in enumerate(output.sequences[:, skipped:].tolist()):
                own = stats.rows[at] if stats.rows else AHSDStats(fallback=stats.fallback)
                yield batch[at][0], BatchResult(up_to_end(tokens, end_tokens), own)

    def _fresh_settings(self) -> Settings:
        """A candidate generator follows one text, so the user's own is never used up."""
        if (generator := self._settings.generator) is None:
            return self._settings
        return dataclasses.replace(self._settings, generator=copy_generator(generator))

    def _inputs(self, batch: list[Numbered]) -> dict[str, Any]:
        prompts, pad = [prompt for _, prompt in batch], self._setting("pad_token_id") or 0
        inputs: dict[str, Any] = pad_prompts(self._model, prompts, pad)
        if self._stopping is not None:
            inputs |= self._stopping(inputs)
        if self._new_processors is not None:
            inputs["logits_processor"] = self._new_processors()
        if allowed := self._call.arguments.get("prefix_allowed_tokens_fn"):
            inputs["prefix_allowed_tokens_fn"] = lambda row, text: allowed(batch[row][0], text)
        return inputs

    def _setting(self, name: str) -> Any:
        return generation_setting(self._model, self._call.arguments, name)
