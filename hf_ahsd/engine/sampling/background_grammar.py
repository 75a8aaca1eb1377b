"""A grammar whose masks are computed in a thread of its own, so that a slow one holds nobody up."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from torch import Tensor

from hf_ahsd.engine.sequence.grammar import Guide, XGrammarGuide, masked_by

# A usual mask takes less than a millisecond. The engine waits this long for one before it goes on.
_PATIENCE_SECONDS = 0.025
#: Of the CPU's time: for one mask, and for all the slow ones of an answer.
_LONGEST_MASK_SECONDS, _MOST_SLOW_SECONDS = 5, 60
_LOWEST_PRIORITY = 19


class GrammarTooSlow(ValueError):
    """An ambiguous pattern has made the masks slower and slower."""


class BackgroundGrammar:
    """A logits processor for one answer, which holds it to a grammar that xgrammar has compiled."""

    def __init__(self, grammar: Any) -> None:
        self._grammar = grammar
        self._follower = XGrammarGuide(grammar, prompt_length=0)
        self._thread = ThreadPoolExecutor(1, "hf_ahsd masks")
        #: The mask after an answer of this length.
        self._next: tuple[int, Future[Tensor | None]] | None = None
        self._answer_start: int | None = None
        self._slow_seconds = self._latest_seconds = 0.0

    def is_ready(self, answer: Sequence[int]) -> bool:
        """Whether the mask after these new tokens is there. The first question starts the work."""
        is_new = self._next is None or self._next[0] != len(answer)
        mask = self._mask_after(answer)
        is_awaited = is_new and self._latest_seconds < _PATIENCE_SECONDS
        return not wait([mask], _PATIENCE_SECONDS * is_awaited).not_done

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self._answer_start is None:
            self._answer_start = input_ids.shape[1]
        if self._next is not None and self._next[0] == input_ids.shape[1] - self._answer_start:
            mask = self._next[1]
        else:
            mask = self._mask_after(input_ids[0, self._answer_start :].tolist())
        return masked_by([mask.result()], scores)

    def guide(self, prompt_length: int) -> Guide:
        return _ImpatientGuide(self._grammar, prompt_length, self._thread)

    def _mask_after(self, answer: Sequence[int]) -> "Future[Tensor | None]":
        if self._next is None or self._next[0] != len(answer):
            self._next = len(answer), self._thread.submit(self._compute, list(answer))
        return self._next[1]

    def _compute(self, answer: list[int]) -> Tensor | None:
        if self._latest_seconds > _LONGEST_MASK_SECONDS or self._slow_seconds > _MOST_SLOW_SECONDS:
            raise GrammarTooSlow(
                "The schema takes too long to enforce. Most likely one of its patterns can match "
                "the same text in many ways, as (a+b*){1,99} can."
            )
        start = time.thread_time()
        if not self._follower.accepts([], answer):
            raise RuntimeError("The other logits processors left no token that the grammar allows.")
        bits = self._follower.bitmask()
        self._latest_seconds = time.thread_time() - start
        if self._latest_seconds > _PATIENCE_SECONDS:
            self._slow_seconds += self._latest_seconds
            _give_way()
        return bits


class _ImpatientGuide(XGrammarGuide):
    """After one mask that was late, it lets the draft guess anything."""

    def __init__(self, grammar: Any, prompt_length: int, thread: ThreadPoolExecutor) -> None:
        super().__init__(grammar, prompt_length)
        self._thread, self._has_given_up = thread, False

    def accepts(self, text: Sequence[int], path: Sequence[int]) -> bool:
        return self._has_given_up or super().accepts(text, path)

    def _forced(self) -> list[int]:
        return [] if self._has_given_up else super()._forced()

    def bitmask(self) -> Tensor | None:
        if self._has_given_up:
            return None
        mask = self._thread.submit(super().bitmask)
        self._has_given_up = bool(wait([mask], _PATIENCE_SECONDS).not_done)
        return None if self._has_given_up else mask.result()


def _give_way() -> None:
    """Lets the engine's threads have the cores. Only Linux has a priority for each thread."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), _LOWEST_PRIORITY)
