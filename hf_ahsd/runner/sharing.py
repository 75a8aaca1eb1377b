"""Reads a prefix that several prompts share only once."""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from hf_ahsd.runner.base import ForwardRequest, Texts
from hf_ahsd.runner.kv.prefixes import PrefixStore
from hf_ahsd.runner.slots import Forward, SlotRunner
from hf_ahsd.support.tokens import common_length

_MOST_BYTES = 2**28
_SPARE_ENTRIES = 4  # beside one for each row, so that a few prefixes can take turns
# A prefix gets a pass of its own, which costs about as much as this many tokens do.
_SHORTEST_ON_CPU, _SHORTEST_ON_ACCELERATOR = 16, 64


def small_store(slots: int) -> PrefixStore:
    """For the rows of one call, or the turns of one chat."""
    return PrefixStore(_MOST_BYTES, slots + _SPARE_ENTRIES, is_strict=False)


@dataclass
class _Start:
    """A row whose prompt has yet to be read."""

    #: All but its last token, which is always read, since logits have to follow it.
    tokens: list[int]
    #: How many it has in common with a neighbour, for whom they are kept once they are read.
    shared: int
    #: How many it need not read, since they are held, or will be read for another row.
    spared: int


class SharingRunner(SlotRunner):
    """Its new rows start from what a neighbour or an earlier row with their salt has read."""

    def __init__(
        self,
        forward: Forward,
        slots: int,
        chunk_size: int | None = None,
        lasting: PrefixStore | None = None,
    ) -> None:
        """`lasting` also takes each finished row, for the rows or calls that are still to come."""
        super().__init__(forward, slots, chunk_size)
        self._store = lasting or small_store(slots)
        self._keeps_rows = lasting is not None
        self._shortest = _SHORTEST_ON_CPU if self.device.type == "cpu" else _SHORTEST_ON_ACCELERATOR
        self._starts: dict[Hashable, _Start] = {}
        #: Only of rows whose states all come from their tokens, and not from an image or a caller.
        self._texts: dict[Hashable, Sequence[int]] = {}

    def admit(self, prompts: Texts) -> None:
        super().admit(prompts := list(prompts))
        new = {row: list(prompt[:-1]) for row, prompt in prompts if not self.length(row)}
        self._texts.update(new)
        for salt in dict.fromkeys(map(_salt_of, new)):
            rows = sorted((row for row in new if _salt_of(row) == salt), key=new.__getitem__)
            common = [0, *(common_length(new[a], new[b]) for a, b in itertools.pairwise(rows)), 0]
            for at, row in enumerate(rows):
                held = self._store.find(new[row], salt)[0]
                spared = common[at] if common[at] >= held + self._shortest else held
                self._starts[row] = _Start(new[row], max(common[at : at + 2]), spared)

    def length(self, row: Hashable) -> int:
        return super().length(row) or (self._starts[row].spared if row in self._starts else 0)

    def read_ahead(self, row: Hashable, text: Sequence[int], count: int) -> None:
        if not (row in self._starts and self._start(row, count)):
            super().read_ahead(row, text, count)

    def forward(self, requests: Sequence[ForwardRequest]) -> list[Tensor]:
        new = [request.row for request in requests if request.row in self._starts]
        for row in sorted(new, key=lambda row: self._starts[row].tokens):
            self._start(row, len(self._starts[row].tokens))
        self._texts.update((row, text) for row, text, _, _ in requests if row in self._texts)
        return super().forward(requests)

    def commit_accepted(self, texts: Texts) -> None:
        super().commit_accepted(texts := list(texts))
        self._texts.update((row, text) for row, text in texts if row in self._texts)

    def release(self, row: Hashable) -> None:
        text, read = self._texts.pop(row, None), super().length(row)
        if text and self._keeps_rows and read >= self._shortest:
            self._store.add(list(text[:read]), self.export(row), _salt_of(row))
        self._starts.pop(row, None)
        super().release(row)

    def _start(self, row: Hashable, most: int) -> bool:
        """Load what is held, and read up to `most` shared tokens. Returns whether it read any."""
        start = self._starts[row]
        if not super().length(row):
            held, states = self._store.find(start.tokens, _salt_of(row))
            if held:
                self.load(row, states)
            if start.shared < held + self._shortest:
                del self._starts[row]
                return False
        super().read_ahead(row, [*start.tokens[: start.shared], 0], most)
        if super().length(row) == start.shared:
            self._store.add(start.tokens[: start.shared], self.export(row), _salt_of(row))
            del self._starts[row]
        return True


def _salt_of(row: Any) -> str | None:
    salt: str | None = row.cache_salt
    return salt
