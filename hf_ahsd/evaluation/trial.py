"""Runs every contender on one batch, in turn, and records what each did for each example."""

import contextlib
import time
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from hf_ahsd.evaluation.contenders import Contender, build_variant
from hf_ahsd.evaluation.environment import PeakMemory
from hf_ahsd.evaluation.metrics import TaskScorer
from hf_ahsd.executor.model.info import model_info
from hf_ahsd.executor.prompt import input_device
from hf_ahsd.executor.recount import recount
from hf_ahsd.io.data.examples import Example
from hf_ahsd.io.loading.pair import Pair
from hf_ahsd.io.runs.entries import Entry
from hf_ahsd.io.runs.journal import shortened
from hf_ahsd.stats import AHSDStats
from hf_ahsd.support.model_kinds import unwrap
from hf_ahsd.support.tokens import up_to_end
from hf_ahsd.support.workload import resident_bytes

_WARM_UP_TOKENS = 8


class Case(NamedTuple):
    number: int
    example: Example
    prompt: list[int]


class _Stopwatch:
    """A streamer that notes when the first new token arrives. The first `put` is the prompt."""

    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def put(self, _: object) -> None:
        if len(self.times) < 3:
            self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


class Trial:
    """Runs the contenders in turn and judges their outputs. It needs `plain_settings`."""

    def __init__(
        self, pair: Pair, scorer: TaskScorer, judge: Any = None, variants: Iterable[str | None] = ()
    ) -> None:
        self._pair = pair
        self._scorer = scorer
        self._max_new_tokens = pair.setup.max_new_tokens
        self._judge = judge or pair.model
        self._warm: set[str] = set()
        self._turn = self._target_passes = 0
        self._targets = {
            variant: build_variant(pair.model, variant) for variant in {None, *variants}
        }

    def prepare(
        self, numbered: Sequence[tuple[int, Example]], batch_size: int
    ) -> tuple[list[list[Case]], list[Entry]]:
        """Batches of one category and like length, and entries for examples that cannot run."""
        by_category, failures = defaultdict(list), []
        room = model_info(self._pair.model).context
        room -= 0 if self._pair.model.config.is_encoder_decoder else self._max_new_tokens
        for number, example in numbered:
            try:
                if example.error:
                    raise ValueError(example.error)
                if len(prompt := self._pair.encode(example.prompt)) > room:
                    raise ValueError("The prompt and max_new_tokens pass the model's context.")
                by_category[example.category].append(Case(number, example, prompt))
            except ValueError as error:
                failure = {"prompt": shortened(example.prompt), "error": str(error)}
                failures.append(entry_for(number, example) | failure)
        batches = []
        for cases in by_category.values():
            cases.sort(key=lambda case: len(case.prompt))
            batches += [cases[at : at + batch_size] for at in range(0, len(cases), batch_size)]
        return batches, failures

    def run(self, contenders: Sequence[Contender], batch: Sequence[Case]) -> list[Entry]:
        prompts = [case.prompt for case in batch]
        for contender in contenders:
            if contender.name not in self._warm:
                limit = min(_WARM_UP_TOKENS, self._max_new_tokens)
                self._generate(contender, [prompts[0][-16:]], limit)
                self._warm.add(contender.name)
        # Each batch starts with another contender, so that drift in the machine favours none.
        self._turn = (self._turn + 1) % len(contenders)
        runs = {
            contender.name: self._measure(contender, prompts)
            for contender in [*contenders[self._turn :], *contenders[: self._turn]]
        }
        entries = []
        for row, case in enumerate(batch):
            outputs = {contender.name: runs[contender.name][row] for contender in contenders}
            self._judge_outputs(case, list(outputs.values()))
            measured = {"batch": batch[0].number, "outputs": outputs}
            entries.append(entry_for(case.number, case.example) | measured)
        return entries

    def _measure(self, contender: Contender, prompts: list[list[int]]) -> list[Entry]:
        groups = [prompts] if contender.takes_batches else [[prompt] for prompt in prompts]
        memory = PeakMemory(self._pair.model.device)
        limit = self._max_new_tokens
        outputs = [each for group in groups for each in self._generate(contender, group, limit)]
        added = memory.added_bytes()
        peak = None if added is None else added + self._resident_bytes(contender)
        return [output | {"peak_bytes": peak, "contender_key": contender.key} for output in outputs]

    def _generate(self, contender: Contender, prompts: list[list[int]], limit: int) -> list[Entry]:
        pair, target = self._pair, self._targets[contender.variant]
        inputs = pair.inputs(prompts, pair.model.generation_config.pad_token_id)
        arguments = {**inputs, **pair.decoding_arguments, **pair.stopping(inputs)}
        arguments["max_new_tokens"] = limit
        with contextlib.ExitStack() as undo:
            # AHSD counts its own passes, and a hook would keep it from the compiled core.
            if contender.method is None:
                undo.enter_context(unwrap(target).register_forward_pre_hook(self._count_pass))
            if pair.setup.temperature:  # by the prompts, so that a resumed run draws the same
                device = input_device(target)
                others = [] if device.type == "cpu" else [device]
                undo.enter_context(torch.random.fork_rng(others, device_type=device.type))
                torch.manual_seed(zlib.crc32(repr((pair.setup.seed or 0, prompts)).encode()))
            generate = contender.bind(target, pair.draft_arguments)
            self._target_passes, watch = 0, _Stopwatch()
            output = generate(**arguments, streamer=watch, return_dict_in_generate=True)
            rows = pair.new_tokens(output.sequences, inputs)
            seconds = time.perf_counter() - watch.times[0]
        rows = [pair.prompting.up_to_stop(up_to_end(row, pair.end_tokens)) for row in rows]

        call = getattr(output, "ahsd_stats", None)
        results = []
        for at, tokens in enumerate(rows):
            stats = call.rows[at] if call and call.rows else call  # a fallback has no rows
            passes = stats.target_passes if stats else min(self._target_passes, len(tokens))
            results.append(
                {
                    "tokens": tokens,
                    "cut_off": pair.finish_reason(tokens) == "length",
                    "seconds": seconds * len(tokens) / sum(map(len, rows)),
                    "first_token_seconds": watch.times[-1] - watch.times[0],
                    "target_passes": passes,
                    "origins": stats and [token.origin for token in stats.trace or ()],
                    "stats": stats and stats.to_dict(),
                    **_traces(stats, bool(contender.budget)),
                }
            )
        return results

    def _judge_outputs(self, case: Case, outputs: list[Entry]) -> None:
        counts = recount(self._judge, case.prompt, [output["tokens"] for output in outputs])
        for output, count in zip(outputs, counts, strict=True):
            output["text"] = self._pair.decode(case.prompt, output["tokens"])
            output["regrets"] = [round(regret, 6) for regret in count.regrets]
            output["surprise"] = count.surprise
            output["scores"] = self._scorer(output["text"], case.example.references)

    def _resident_bytes(self, contender: Contender) -> int:
        """The weights that this contender needs. The process holds those of all contenders."""
        model = unwrap(self._targets[contender.variant])
        size = 0 if contender.mode == "draft" else resident_bytes(model)
        if not contender.uses_draft:
            return size
        config = contender.method.config if contender.method else None
        return size + self._pair.source.weight_bytes(model, config)

    def _count_pass(self, *_: object) -> None:
        self._target_passes += 1


def _traces(stats: AHSDStats | None, has_gate: bool) -> Entry:
    """What the report draws of the threshold and of the buckets."""
    if stats is None or stats.trace is None:
        return {}
    gate = [
        [
            round(each.threshold, 5),
            each.confidence and round(each.confidence, 5),
            each.draft_was_right,
        ]
        for each in stats.trace
    ]
    return {"gate": gate if has_gate else None, "blocks": [list(x) for x in stats.blocks or ()]}


def entry_for(number: int, example: Example) -> Entry:
    return {"index": number, **{k: v for k, v in vars(example).items() if k != "kept"}}
