"""Has a model read its prompts in its own way, images and all, before another runner takes over."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from torch import Tensor

from hf_ahsd.runner.base import ForwardRequest, ModelRunner, NewRow, Texts
from hf_ahsd.runner.chain import ChainRunner
from hf_ahsd.runner.prompt import Prompt
from hf_ahsd.runner.slots import SlotRunner


class PrefillRunner(ModelRunner):
    """Runs one batch. It reads nothing until a pass is asked of it.

    The prompt's pass takes no guesses, so a row's first token needs none.
    """

    def __init__(self, inner: SlotRunner | ChainRunner, prepare: Callable[..., Prompt]) -> None:
        self.inner = inner
        #: Further arguments for the prompt's pass.
        self.overrides: Mapping[str, Any] = {}
        self._prepare = prepare
        self._prompts: dict[Hashable, list[int]] = {}
        self._released_early: list[Hashable] = []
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
        self.passes = 1 + self.inner.passes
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
        outputs = prompt.read(**self.overrides)
        lengths = {row: len(tokens) for row, tokens in self._prompts.items()}
        self.inner.resume(prompt, outputs, lengths)
        for row in self._released_early:
            self.inner.release(row)
        return dict(zip(self._prompts, outputs.logits[:, -1:].clone(), strict=True))
