"""Any number of prompts through a fixed number of slots."""

import itertools
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from tqdm.auto import tqdm

from hf_ahsd.bulk.collator import left_pad
from hf_ahsd.config import check_count
from hf_ahsd.integration.assembly import build_engine, build_rows, draw_seed
from hf_ahsd.integration.call import Call
from hf_ahsd.integration.entry import stock_generate
from hf_ahsd.integration.request import Request, check_prompt
from hf_ahsd.integration.settings import generation_setting
from hf_ahsd.integration.stopping import Stopping
from hf_ahsd.integration.support import unwrap
from hf_ahsd.method.row import Row
from hf_ahsd.models.compat import CACHE_ALIASES
from hf_ahsd.models.stock import StockForward
from hf_ahsd.models.traits import read_traits
from hf_ahsd.models.usage import generating
from hf_ahsd.stats import AHSDStats
from hf_ahsd.tokens import as_token_set, up_to_end

#: A prompt with its place in the input.
Numbered = tuple[int, list[int]]

_BATCHES_SORTED_TOGETHER = 128  # enough for neighbours of like length, and it bounds the memory
_ONLY_FOR_GENERATE = (
    *CACHE_ALIASES,
    *"attention_mask input_ids inputs inputs_embeds position_ids streamer".split(),
    *"output_attentions output_hidden_states output_logits output_scores".split(),
    *"max_time return_dict_in_generate".split(),
)
# Their result for a row depends on its padding or on its place in a batch.
_ROW_BY_ROW = (
    *"bad_words_ids encoder_no_repeat_ngram_size encoder_repetition_penalty".split(),
    *"guidance_scale logits_processor min_length no_repeat_ngram_size".split(),
    *"prefix_allowed_tokens_fn repetition_penalty stop_strings stopping_criteria".split(),
)


@dataclass
class BatchResult:
    #: The new token ids, with the end token if one was written.
    tokens: list[int]
    stats: AHSDStats


def generate_batch(
    model: Any,
    prompts: Iterable[Iterable[int]],
    *,
    batch_size: int = 8,
    sort_by_length: bool = True,
    progress: bool = True,
    **arguments: Any,
) -> list[BatchResult]:
    """One result for each list of token ids, in input order.

    A freed slot takes the next prompt at once. `arguments` are those of `hf_ahsd.generate`, and
    apply to each prompt as if it were alone.
    """
    job = BatchJob(model, batch_size, arguments, sort_by_length)
    numbered = [
        (index, job.checked(prompt, f"Prompt {index}")) for index, prompt in enumerate(prompts)
    ]
    finished = tqdm(job.run(numbered), total=len(numbered), unit="prompt", disable=not progress)
    with generating(model):
        return [result for _, result in sorted(finished, key=operator.itemgetter(0))]


class BatchJob:
    """The settings of a bulk run, checked before any prompt is read."""

    def __init__(
        self, model: Any, batch_size: int, arguments: dict[str, Any], sort_by_length: bool = True
    ) -> None:
        check_count("batch_size", batch_size)
        for name in _ONLY_FOR_GENERATE:
            if arguments.get(name) is not None and arguments[name] is not False:
                raise ValueError(f"generate_batch does not take `{name}`. Use hf_ahsd.generate.")
        if (generation_setting(model, arguments, "num_return_sequences") or 1) > 1:
            raise ValueError(
                "generate_batch does not take `num_return_sequences`. Repeat the prompt."
            )
        self._model = model
        self._call = Call(model, stock_generate(model), arguments)
        self._batch_size = batch_size
        self._sort_by_length = sort_by_length
        self._traits = read_traits(unwrap(model))
        self._device = StockForward.input_device(model)

    def checked(self, prompt: Iterable[int], name: str) -> list[int]:
        try:
            tokens = [operator.index(token) for token in prompt]
        except TypeError as error:
            raise ValueError(f"{name} is not a list of token ids. Tokenize it first.") from error
        check_prompt(unwrap(self._model), len(tokens), name)
        if not 0 <= min(tokens) <= max(tokens) < self._traits.vocabulary:
            raise ValueError(
                f"{name} has an id outside the vocabulary of {self._traits.vocabulary}."
            )
        return tokens

    def run(
        self, prompts: Iterable[Numbered], seed: int | None = None
    ) -> Iterator[tuple[int, BatchResult]]:
        """Results as they finish. A prompt's random stream depends on `seed` and its number."""
        if seed is None:
            seed = draw_seed() if self._setting("do_sample") else 0
        waiting = iter(prompts)
        while window := list(
            itertools.islice(waiting, _BATCHES_SORTED_TOGETHER * self._batch_size)
        ):
            longest = max(window, key=lambda item: len(item[1]))
            if self._sort_by_length:  # longest first, so that a lack of memory shows at once
                window.sort(key=lambda item: -len(item[1]))
            outcome = self._call.dispatch(self._inputs([longest]))
            if isinstance(outcome, str):
                yield from self._run_fallback(window, outcome, seed)
            elif Stopping.sort(outcome.criteria, rows=1).whole_batch:
                yield from self._run_fallback(window, "a stopping criterion may keep state", seed)
            else:
                yield from self._run_engine(window, outcome, seed)

    def _run_engine(
        self, window: list[Numbered], longest: Request, seed: int
    ) -> Iterator[tuple[int, BatchResult]]:
        settings, slots = self._call.settings, min(self._batch_size, len(window))
        engine = build_engine(
            longest.model, settings, longest.config, self._device, slots, len(window)
        )
        numbers: dict[Row, int] = {}

        def admit(number: int, prompt: list[int]) -> Row:
            request = self._call.prepare(self._inputs([(number, prompt)]))
            stopping = Stopping.sort(request.criteria, rows=1)
            [row] = build_rows(request, settings, engine, stopping, seed + number)
            # One row at the end of the context must not bring the others down.
            row.max_new_tokens = min(row.max_new_tokens, self._traits.context - len(prompt) + 1)
            row.outputs = None
            numbers[row] = number
            return row

        for row in engine.run(itertools.starmap(admit, window)):
            [stats] = self._call.report([row])
            yield numbers.pop(row), BatchResult([entry.token for entry in row.trace], stats)

    def _run_fallback(
        self, window: list[Numbered], cause: str, seed: int
    ) -> Iterator[tuple[int, BatchResult]]:
        alone = (
            any(self._setting(name) not in (None, 0, 1) for name in _ROW_BY_ROW)
            or self._setting("max_new_tokens") is None
            or max(len(prompt) for _, prompt in window) + self._setting("max_new_tokens")
            > self._traits.exact_length
        )
        size = 1 if alone else self._batch_size
        end_tokens = as_token_set(self._setting("eos_token_id"))
        for start in range(0, len(window), size):
            batch = window[start : start + size]
            inputs = self._inputs(batch)
            with torch.random.fork_rng():
                torch.manual_seed(seed + batch[0][0])
                output = self._call.fall_back(inputs | {"return_dict_in_generate": True}, cause)
            sequences = output.sequences
            skipped = 1 if self._model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
            for (number, _), tokens in zip(batch, sequences[:, skipped:].tolist(), strict=True):
                yield number, BatchResult(up_to_end(tokens, end_tokens), AHSDStats(fallback=cause))

    def _inputs(self, batch: list[Numbered]) -> dict[str, Any]:
        ids, mask = left_pad([prompt for _, prompt in batch], self._setting("pad_token_id") or 0)
        inputs: dict[str, Any] = {
            "input_ids": ids.to(self._device),
            "attention_mask": mask.to(self._device),
        }
        if allowed := self._call.arguments.get("prefix_allowed_tokens_fn"):
            inputs["prefix_allowed_tokens_fn"] = lambda row, text: allowed(batch[row][0], text)
        return inputs

    def _setting(self, name: str) -> Any:
        return generation_setting(self._model, self._call.arguments, name)
