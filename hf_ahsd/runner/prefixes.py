"""Reads a prefix that several prompts share only once."""

import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from torch import Tensor

from hf_ahsd.runner.base import ForwardRequest, Texts
from hf_ahsd.runner.slots import Forward, SlotRunner
from hf_ahsd.tokens import common_length

_MOST_BYTES = 2**28
_SPARE_ENTRIES = 4  # beside one for each row, so that a few prefixes can take turns
# A prefix gets a pass of its own, which costs about as much as this many tokens do.
_SHORTEST_ON_CPU, _SHORTEST_ON_ACCELERATOR = 16, 64


class _Entry(NamedTuple):
    tokens: list[int]
    states: list[Tensor]


class PrefixStore:
    """The states of recent texts: at most 256 MiB, or else one text."""

    def __init__(self, slots: int) -> None:
        self._most_entries = slots + _SPARE_ENTRIES
        self._entries: list[_Entry] = []  # the latest to be used comes last

    def find(self, tokens: Sequence[int]) -> tuple[int, list[Tensor]]:
        """The longest prefix of the tokens that is held: its length and its states."""
        found = [(common_length(each.tokens, tokens), at) for at, each in enumerate(self._entries)]
        length, at = max(found, default=(0, 0))
        if not length:
            return 0, []
        self._entries.append(self._entries.pop(at))
        return length, [state[:, :length] for state in self._entries[-1].states]

    def add(self, tokens: list[int], states: list[Tensor]) -> None:
        others = [each for each in self._entries if each.tokens != tokens[: len(each.tokens)]]
        entries = [*others, _Entry(tokens, states)][-self._most_entries :]
        sizes = (sum(state.nbytes for state in each.states) for each in reversed(entries))
        fitting = sum(total <= _MOST_BYTES for total in itertools.accumulate(sizes))
        self._entries = entries[-max(fitting, 1) :]


class SharingRunner(SlotRunner):
    """Its new rows start from what a neighbour or an earlier row has read."""

    def __init__(
        self,
        forward: Forward,
        slots: int,
        chunk_size: int | None = None,
        lasting: PrefixStore | None = None,
    ) -> None:
        """`lasting` also takes each finished row, for the rows or calls that are still to come."""
        super().__init__(forward, slots, chunk_size)
        self._store = lasting or PrefixStore(slots)
        self._keeps_rows = lasting is not None
        self._shortest = _SHORTEST_ON_CPU if self.device.type == "cpu" else _SHORTEST_ON_ACCELERATOR
        self._texts: dict[Hashable, Sequence[int]] = {}
        #: For a row that has yet to start: what it shares with any neighbour, and what of its
        #: prompt will be read for another row.
        self._shared: dict[Hashable, int] = {}
        self._spared: dict[Hashable, int] = {}

    def admit(self, prompts: Texts) -> None:
        super().admit(prompts := list(prompts))
        # The last token is always read, since logits have to follow it.
        new = {row: list(prompt[:-1]) for row, prompt in prompts if not self.length(row)}
        rows = sorted(new, key=new.__getitem__)
        common = [0, *(common_length(new[a], new[b]) for a, b in itertools.pairwise(rows)), 0]
        for at, row in enumerate(rows):
            held = self._store.find(new[row])[0]
            self._shared[row] = max(common[at : at + 2])
            self._spared[row] = common[at] if common[at] >= held + self._shortest else held

    def length(self, row: Hashable) -> int:
        return super().length(row) or self._spared.get(row, 0)

    def forward(self, requests: Sequence[ForwardRequest]) -> list[Tensor]:
        new = {row: list(text[:-1]) for row, text, _, _ in requests if row in self._shared}
        for row in sorted(new, key=new.__getitem__):
            self._start(row, new[row])
        self._texts.update((row, text) for row, text, _, _ in requests)
        return super().forward(requests)

    def commit_accepted(self, texts: Texts) -> None:
        self._texts.update(committed := dict(texts))
        super().commit_accepted(committed.items())

    def release(self, row: Hashable) -> None:
        text, read = self._texts.pop(row, ()), super().length(row)
        if self._keeps_rows and read >= self._shortest:
            kept = list(text[:read])  # a stopping criterion may have cut the text short
            self._store.add(kept, [state[:, : len(kept)] for state in self.export(row)])
        self._shared.pop(row, None)
        self._spared.pop(row, None)
        super().release(row)

    def _start(self, row: Hashable, tokens: list[int]) -> None:
        held, states = self._store.find(tokens)
        if held:
            self.load(row, states)
        if (shared := self._shared.pop(row)) >= held + self._shortest:
            super().forward([ForwardRequest(row, tokens[:shared])])
            self._store.add(tokens[:shared], self.export(row))
        del self._spared[row]
