"""Has a model read its prompts in its own way, images and all, before another runner takes over."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import cast

from torch import Tensor

from hf_ahsd.executor.embedded import Embedded
from hf_ahsd.executor.features import FeatureStore
from hf_ahsd.executor.kv.blocks import BlockCache
from hf_ahsd.executor.kv.cache import EMBEDDINGS, POSITION_SHIFT, PROMPT_POSITIONS
from hf_ahsd.executor.prompt import Prompt
from hf_ahsd.executor.runners.base import ForwardRequest, ModelRunner, NewRow, Texts
from hf_ahsd.executor.runners.chain import ChainRunner
from hf_ahsd.executor.runners.slots import SlotRunner
from hf_ahsd.support.aliases import Arguments
from hf_ahsd.support.model_kinds import is_multimodal


class PrefillRunner(ModelRunner):
    """Runs one batch. It reads nothing until a pass is asked of it.

    The prompt's pass takes no guesses, so a row's first token needs none.
    """

    def __init__(self, inner: SlotRunner | ChainRunner, prepare: Callable[..., Prompt]) -> None:
        self.inner = inner
        #: Further arguments for the prompt's pass.
        self.overrides: Arguments = {}
        self._prepare = prepare
        self._prompts: dict[Hashable, list[int]] = {}
        self._released_early: list[Hashable] = []
        self._own_passes = 0
        #: The logits after each row's prompt, until they are asked for.
        self._first_logits: dict[Hashable, Tensor] | None = None

    def admit(self, rows: Sequence[NewRow]) -> None:
        self._prompts.update((each.row, list(each.prompt)) for each in rows)
        self.inner.admit(rows)

    def length(self, row: Hashable) -> int:
        return 0 if self._first_logits is None else self.inner.length(row)

    def forward(self, requests: Sequence[ForwardRequest]) -> list[Tensor]:
        if self._first_logits is None:
            self._first_logits = self._read_prompts()
        logits = {row: self._first_logits.pop(row, None) for row, *_ in requests}
        if rest := [each for each in requests if len(each.text) > len(self._prompts[each.row])]:
            logits.update(zip((each.row for each in rest), self.inner.forward(rest), strict=True))
        self.passes = self._own_passes + self.inner.passes
        return [each for each in logits.values() if each is not None]

    def commit_accepted(self, texts: Texts) -> None:
        if self._first_logits is not None:
            self.inner.commit_accepted(texts)

    def release(self, row: Hashable) -> None:
        if self._first_logits is None:
            self._released_early.append(row)
        else:
            self.inner.release(row)

    def _read_prompts(self) -> dict[Hashable, Tensor]:
        prompt = self._prepare(list(self._prompts.values()))
        lengths = {row: len(tokens) for row, tokens in self._prompts.items()}
        keeping: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if isinstance(self.inner, ChainRunner) and self.inner.features is not None:
            keeping = self.inner.features.keeping_prompts(lengths)
        with keeping:
            outputs = prompt.read(self._core_can_read(prompt), **self.overrides)
        if isinstance(outputs, Embedded):
            logits = self._read_embedded(outputs, prompt.mask)
        else:
            self.inner.resume(prompt, outputs, lengths)
            logits, self._own_passes = list(outputs.logits[:, -1:].clone()), 1
        for row in self._released_early:
            self.inner.release(row)
        return dict(zip(self._prompts, logits, strict=True))

    def _core_can_read(self, prompt: Prompt) -> bool:
        is_core = isinstance(self.inner, SlotRunner) and isinstance(self.inner.cache, BlockCache)
        is_fresh = prompt.embeddings is None and not prompt.past_length
        return is_core and is_fresh and is_multimodal(prompt.model)

    def _read_embedded(self, embedded: Embedded, mask: Tensor) -> list[Tensor]:
        assert isinstance(self.inner, SlotRunner)
        for at, (row, tokens) in enumerate(self._prompts.items()):
            positions = embedded.positions[at, mask[at]]
            self.inner.cache.attach(row, EMBEDDINGS, embedded.embeddings[at, mask[at]])
            self.inner.cache.attach(row, PROMPT_POSITIONS, positions)
            self.inner.cache.attach(row, POSITION_SHIFT, positions[-1] + 1 - len(tokens))
        return self.inner.forward([ForwardRequest(*each) for each in self._prompts.items()])


def holder_of_cache(runner: ModelRunner) -> ModelRunner:
    return runner.inner if isinstance(runner, PrefillRunner) else runner


def features_of(target: ModelRunner) -> FeatureStore:
    """The store of a runner that was built to keep features."""
    holder = holder_of_cache(target)
    store = holder.features if isinstance(holder, ChainRunner) else cast(SlotRunner, holder).cache
    assert store is not None
    return store
