"""Ranks drafts on one set of the target's texts, which each draft then tries to foretell."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_ahsd.costs.curves import PassCost
from hf_ahsd.generation.call import Call
from hf_ahsd.generation.planning.abilities import Unsupported
from hf_ahsd.heads.runner import is_head
from hf_ahsd.hf.entry import generate_as_given, stock_generate
from hf_ahsd.introspect.traits import read_traits
from hf_ahsd.loading.pair import Pair
from hf_ahsd.loading.setup import NO_DRAFT
from hf_ahsd.runner.base import ForwardRequest, ModelRunner, NewRow, Texts
from hf_ahsd.runner.prompt import Prompt
from hf_ahsd.runner.tree import ROOT
from hf_ahsd.stats import AHSDStats

#: A prompt, and what the target wrote after it.
Text = tuple[list[int], list[int]]

_WARM_UP_TOKENS = 8


class Rank(NamedTuple):
    draft: str
    #: Predicted for exact mode, against plain decoding.
    speedup: float
    tokens_per_target_pass: float


class _Replay(ModelRunner):
    """Stands in the target's place, on a text that it has written, and adds up costs."""

    def __init__(self, output: list[int], cost: PassCost, vocabulary: int) -> None:
        self.passes, self.milliseconds = 0, 0.0
        self._output, self._cost, self._vocabulary = output, cost, vocabulary
        self._start = self._read = 0

    def admit(self, rows: Sequence[NewRow]) -> None:
        self._start = len(rows[0].prompt)

    def length(self, row: Hashable) -> int:
        return self._read

    def forward(self, requests: Sequence[ForwardRequest]) -> list[Tensor]:
        [(_, text, tree, nodes)] = requests
        self.passes += 1
        self.milliseconds += self._cost(len(text) - self._read + len(nodes))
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


def rank_drafts(pair: Pair, drafts: Sequence[str], texts: list[Text], cost: PassCost) -> list[Rank]:
    """Best first. The draft runs and is timed. The target's passes are counted at their cost."""
    ranks = []
    for name in drafts:
        pair = pair.with_draft(None if name == NO_DRAFT else name)
        if is_head(pair.draft):
            raise ValueError(f"{name} is a head, which cannot be ranked. Give it alone.")
        _replay(pair, (texts[0][0], texts[0][1][:_WARM_UP_TOKENS]), cost)
        runs = [_replay(pair, text, cost) for text in texts]
        plain = sum(cost(each.prompt_tokens) + (each.new_tokens - 1) * cost(1) for each, _ in runs)
        tokens = sum(stats.new_tokens for stats, _ in runs)
        passes = sum(stats.target_passes for stats, _ in runs)
        ranks.append(Rank(name, plain / sum(spent for _, spent in runs), tokens / passes))
    return sorted(ranks, key=lambda rank: -rank.speedup)


def _replay(pair: Pair, text: Text, cost: PassCost) -> tuple[AHSDStats, float]:
    """The statistics, and the milliseconds that the call would have taken."""
    prompt, output = text
    replay = _Replay(output, cost, read_traits(pair.model).vocabulary)
    arguments = {**pair.inputs([prompt]), **pair.draft_arguments, "max_divergence": 0}
    call = Call(pair.model, stock_generate(pair.model), arguments | {"max_new_tokens": len(output)})

    def loop(prepared: Prompt) -> Any:
        return call.decode(dataclasses.replace(call.plan(prepared), stand_in=replay))[1]

    try:
        stats: AHSDStats = call.intercept({}, loop)
    except Unsupported as error:
        raise ValueError(f"AHSD cannot run a draft here, because {error}.") from error
    return stats, replay.milliseconds + 1e3 * (stats.prefill_seconds + stats.draft_seconds)
