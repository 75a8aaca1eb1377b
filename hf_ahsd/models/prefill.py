"""Has a model read its prompts in its own way, images and all, before an adapter takes over."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor

from hf_ahsd.models.adapter import ForwardRequest, ModelAdapter
from hf_ahsd.models.prompt import Prompt


class Resumable(ModelAdapter, Protocol):
    def resume(self, prompt: Prompt, outputs: Any, rows: Mapping[Hashable, int]) -> None:
        """Go on from a prompt that has been read. `rows` has their lengths, in its order."""


class PrefillAdapter:
    """A `ModelAdapter` for one batch. It reads nothing until a pass is asked of it.

    The prompt's pass takes no guesses, so a row's first token needs none.
    """

    def __init__(self, inner: Resumable, prepare: Callable[[list[list[int]]], Prompt]) -> None:
        self.inner = inner
        #: Further arguments for the prompt's pass.
        self.overrides: Mapping[str, Any] = {}
        self._prepare = prepare
        self._prompts: dict[Hashable, list[int]] = {}
        self._released_early: list[Hashable] = []
        #: The logits after each row's prompt, until they are asked for.
        self._first_logits: dict[Hashable, Tensor] | None = None

    @property
    def passes(self) -> int:
        return 0 if self._first_logits is None else 1 + self.inner.passes

    def admit(self, prompts: Iterable[tuple[Hashable, Sequence[int]]]) -> None:
        self._prompts.update((row, list(prompt)) for row, prompt in prompts)

    def length(self, row: Hashable) -> int:
        return 0 if self._first_logits is None else self.inner.length(row)

    def forward(self, requests: Sequence[ForwardRequest]) -> list[Tensor]:
        if self._first_logits is None:
            self._first_logits = self._read_prompts()
        logits = {row: self._first_logits.pop(row, None) for row, *_ in requests}
        if rest := [each for each in requests if len(each.text) > len(self._prompts[each.row])]:
            logits.update(zip((each.row for each in rest), self.inner.forward(rest), strict=True))
        return [each for each in logits.values() if each is not None]

    def commit_accepted(self, texts: Iterable[tuple[Hashable, Sequence[int]]]) -> None:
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
