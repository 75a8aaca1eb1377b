"""Ranks drafts on one set of the target's texts, which each draft then tries to foretell."""

import contextlib
import dataclasses
import time
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_ahsd.config import AUTO_DRAFT, NO_DRAFT
from hf_ahsd.drafts.auto.chooser import available_drafts
from hf_ahsd.executor.abilities import Unsupported
from hf_ahsd.executor.forward.selection import best_forward
from hf_ahsd.executor.model.info import model_info
from hf_ahsd.executor.prompt import Prompt
from hf_ahsd.executor.runners.base import ForwardRequest, ModelRunner, NewRow, Texts
from hf_ahsd.executor.runners.slots import SlotRunner
from hf_ahsd.executor.tree import ROOT
from hf_ahsd.frontend.call import Call
from hf_ahsd.frontend.planning.plan import ExecutionPlan
from hf_ahsd.frontend.routes.entry import generate_as_given, stock_generate
from hf_ahsd.io.loading.pair import Pair
from hf_ahsd.kernels.timings.curves import PassCost
from hf_ahsd.stats import AHSDStats

#: A prompt, and what the target wrote after it.
Text = tuple[list[int], list[int]]

_WARM_UP_TOKENS = 8


class Rank(NamedTuple):
    draft: str
    #: Predicted for exact mode, against plain decoding.
    speedup: float
    tokens_per_target_pass: float


@dataclasses.dataclass
class _Meter:
    """Counts the target's passes at their cost, in place of the time that they take here."""

    cost: PassCost
    #: To add to the call's milliseconds.
    correction: float = 0.0

    @contextlib.contextmanager
    def counting(self, tokens: int) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.correction += self.cost(tokens) - 1e3 * (time.perf_counter() - start)


class _MeteredTarget(SlotRunner):
    """A real target whose passes count at their cost, since a head needs its hidden states."""

    def __init__(self, plan: ExecutionPlan, meter: _Meter) -> None:
        super().__init__(best_forward(plan.model), 1, plan.settings.source.features(plan.model))
        self._meter = meter

    def backlog(self, row: Hashable, text: Sequence[int]) -> int:
        return 0  # so that the prompt counts as one pass, as in a replay

    def forward(self, requests: Sequence[ForwardRequest]) -> list[Tensor]:
        [(row, text, _, nodes)] = requests
        with self._meter.counting(len(text) - self.length(row) + len(nodes)):
            return super().forward(requests)


class _Replay(ModelRunner):
    """Stands in the target's place, on a text that it has written."""

    def __init__(self, output: list[int], vocabulary: int, meter: _Meter) -> None:
        self._output, self._vocabulary, self._meter = output, vocabulary, meter
        self._start = self._read = 0

    def admit(self, rows: Sequence[NewRow]) -> None:
        self._start = len(rows[0].prompt)

    def length(self, row: Hashable) -> int:
        return self._read

    def forward(self, requests: Sequence[ForwardRequest]) -> list[Tensor]:
        [(_, text, tree, nodes)] = requests
        self.passes += 1
        with self._meter.counting(len(text) - self._read + len(nodes)):
            places = [len(text) - self._start + tree.depths[node] for node in (ROOT, *nodes)]
            tokens = torch.tensor([self._output[at] for at in places])
            return [torch.nn.functional.one_hot(tokens, self._vocabulary).float()]

    def commit_accepted(self, texts: Texts) -> None:
        for _, text in texts:
            self._read = len(text) - 1


def write_texts(pair: Pair, prompts: list[list[int]]) -> list[Text]:
    """The target's greedy answers, which is all the writing that it has to do."""
    texts = []
    for prompt in prompts:
        inputs, limit = pair.inputs([prompt]), pair.setup.max_new_tokens
        output = generate_as_given(
            pair.model, **inputs, **pair.stopping(inputs), max_new_tokens=limit
        )
        texts.append((prompt, pair.new_tokens(output, inputs)[0]))
    return texts


def rank_drafts(
    target: Pair, drafts: Sequence[str], texts: list[Text], cost: PassCost
) -> list[Rank]:
    """Best first. The draft runs and is timed. The target's passes are counted at their cost."""
    ranks = []
    for name, pair in _entrants(target, drafts):
        _replay(pair, (texts[0][0], texts[0][1][:_WARM_UP_TOKENS]), cost)
        runs = [_replay(pair, text, cost) for text in texts]
        plain = sum(cost(each.prompt_tokens) + (each.new_tokens - 1) * cost(1) for each, _ in runs)
        tokens = sum(stats.new_tokens for stats, _ in runs)
        passes = sum(stats.target_passes for stats, _ in runs)
        ranks.append(Rank(name, plain / sum(spent for _, spent in runs), tokens / passes))
    return sorted(ranks, key=lambda rank: -rank.speedup)


def _entrants(target: Pair, drafts: Sequence[str]) -> Iterator[tuple[str, Pair]]:
    named = [name for name in drafts if name != AUTO_DRAFT]
    if AUTO_DRAFT in drafts:
        named = list(dict.fromkeys([*named, NO_DRAFT]))
        for draft in available_drafts(target.model, target.tokenizer):
            if draft.name not in named:
                yield draft.name, target.with_draft(draft)
    for name in named:
        yield name, target.with_draft(name)


def _replay(pair: Pair, text: Text, cost: PassCost) -> tuple[AHSDStats, float]:
    """The statistics, and the milliseconds that the call would have taken."""
    (prompt, output), meter = text, _Meter(cost)
    arguments = {**pair.inputs([prompt]), **pair.draft_arguments, "max_divergence": 0}
    call = Call(pair.model, stock_generate(pair.model), arguments | {"max_new_tokens": len(output)})

    def loop(prepared: Prompt) -> Any:
        plan = call.plan(prepared)
        target: ModelRunner = _Replay(output, model_info(pair.model).vocabulary, meter)
        if plan.settings.source.features(plan.model) is not None:
            target = _MeteredTarget(plan, meter)
        return call.decode(dataclasses.replace(plan, stand_in=target))[1]

    try:
        stats: AHSDStats = call.intercept({}, loop)
    except Unsupported as error:
        raise ValueError(f"AHSD cannot run a draft here, because {error}.") from error
    seconds = stats.prefill_seconds + stats.draft_seconds + stats.verify_seconds
    return stats, 1e3 * seconds + meter.correction
