"""Reads a prefix that several prompts share only once."""

import bisect
import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from hf_ahsd.executor.kv.cache import Segments, Snapshot
from hf_ahsd.executor.kv.prefixes import Match, Prefixes
from hf_ahsd.executor.runners.base import ForwardRequest, NewRow, PrefillChunk, Texts
from hf_ahsd.executor.runners.slots import Forward, SlotRunner
from hf_ahsd.executor.tree import DraftTree
from hf_ahsd.kernels.cache_specs import Features
from hf_ahsd.support.tokens import common_length

# A prefix gets a pass of its own, which costs about as much as this many tokens do.
_SHORTEST_ON_CPU, _SHORTEST_ON_ACCELERATOR = 16, 64


@dataclass(eq=False)
class _Text:
    """The text of a row whose states all come from its tokens, not from an image or a caller."""

    row: Hashable
    salt: str | None
    prompt: list[int]
    tokens: Sequence[int]
    #: Those that follow the prompt, for other samples of it.
    logits: Tensor | None = None

    @functools.cached_property
    def shareable(self) -> list[int]:
        """The tokens that another prompt can share. The last has to be read, for its logits."""
        return self.prompt[:-1]


class _Fork(NamedTuple):
    """A row starts from its leader's first tokens, as soon as the leader has read them."""

    leader: _Text
    length: int


class SharingRunner(SlotRunner):
    """A runner whose new rows start from what a running or finished row of their salt has read."""

    def __init__(
        self,
        forward: Forward,
        slots: int,
        features: Features | None = None,
        prefixes: Prefixes | None = None,
        is_target: bool = False,
    ) -> None:
        """`prefixes` takes each finished row, for the rows or calls that are still to come.

        A target is first asked about each row's very prompt, so equal prompts can share logits too.
        """
        super().__init__(forward, slots, features)
        self._is_target = is_target
        self._prefixes = prefixes
        self._shortest = _SHORTEST_ON_CPU if self.device.type == "cpu" else _SHORTEST_ON_ACCELERATOR
        self._texts: dict[Hashable, _Text] = {}
        #: Texts that begin alike are neighbours here.
        self._sorted: list[_Text] = []
        self._forks: dict[Hashable, _Fork] = {}

    def admit(self, rows: Sequence[NewRow]) -> None:
        super().admit(rows)
        for row, prompt, salt, _, scores_prompt, adapter in rows:
            if not (self._cached_length(row) or scores_prompt):
                if adapter is not None:  # whose states are its own
                    salt = f"\0{[salt, adapter]!r}"
                self._texts[row] = _Text(row, salt, list(prompt), list(prompt))
                self._start(self._texts[row])
        self._fork_ready_rows()

    def length(self, row: Hashable) -> int:
        return self._forks[row].length if row in self._forks else self._cached_length(row)

    def backlog(self, row: Hashable, text: Sequence[int]) -> int:
        own = super().backlog(row, text)
        while (fork := self._forks.get(row)) is not None:
            row = fork.leader.row
            own += fork.length - self.length(row)
        return own

    def prefill(self, chunks: Sequence[PrefillChunk]) -> None:
        own = [each._replace(size=self._catch_up(each.row, each.size)) for each in chunks]
        self._note_texts((row, text) for row, text, _ in own)
        super().prefill([each for each in own if each.size])
        self._fork_ready_rows()

    def forward(self, requests: Sequence[ForwardRequest]) -> list[Tensor]:
        for row, text, _, _ in requests:
            self._catch_up(row, len(text))
        self._note_texts((row, text) for row, text, _, _ in requests)
        known = {each.row: self._logits_after(each.row, each.text) for each in requests}
        unread = [each for each in requests if each.nodes or known[each.row] is None]
        found = self._read(unread) if unread else {}
        for row, first in known.items():
            if first is not None:
                found[row] = torch.cat([first, found[row]]) if row in found else first.clone()
        return [found[each.row] for each in requests]

    def commit_accepted(self, texts: Texts) -> None:
        super().commit_accepted(texts := list(texts))
        self._note_texts(texts)

    def release(self, row: Hashable) -> None:
        if (text := self._texts.pop(row, None)) is not None:
            self._sorted.remove(text)
            self._forks.pop(row, None)
            if self._prefixes and (read := self._cached_length(row)) >= self._shortest:
                snapshot_of = functools.partial(self.cache.snapshot, row)
                self._prefixes.add(text.salt, list(text.tokens[:read]), snapshot_of)
        super().release(row)
        if any(fork.leader is text for fork in self._forks.values()):
            self._start_again([self._texts[each] for each in self._forks])

    def _start(self, text: _Text) -> None:
        """Find the best source of the row's first states."""
        held, snapshot, parts_at = Match()
        if self._prefixes is not None:
            held, snapshot, parts_at = self._prefixes.find(
                text.salt, text.shareable, self._shortest, self._assemble
            )
            offsets = self._prefixes.cache.checkpoint_offsets
            self._restart_points[text.row] |= {len(text.shareable) - each for each in offsets}
            if parts_at >= held + self._shortest:  # as at the end of a system prompt
                self._restart_points[text.row].add(parts_at)
        at = bisect.bisect(self._sorted, _sort_key(text), key=_sort_key)
        neighbours = [
            each for each in self._sorted[max(at - 1, 0) : at + 1] if each.salt == text.salt
        ]
        self._sorted.insert(at, text)
        forks = (_Fork(each, self._shared_length(each, text)) for each in neighbours)
        fork = max(forks, key=lambda each: each.length, default=None)
        if fork is not None and fork.length >= held + self._shortest:
            # A leader that starts past these tokens never reads them itself.
            while (earlier := self._forks.get(fork.leader.row)) and earlier.length >= fork.length:
                fork = _Fork(earlier.leader, fork.length)
            self._forks[text.row] = fork
            for row in (text.row, fork.leader.row):
                self._restart_points[row].add(fork.length)
        elif snapshot is not None:
            self.cache.restore(text.row, snapshot, held)

    def _assemble(self, segments: Segments, length: int, first_feature: int) -> Snapshot:
        return self.cache.assemble(segments, length, first_feature)  # which makes the cache

    def _shared_length(self, leader: _Text, text: _Text) -> int:
        if self._is_target and leader.prompt == text.prompt:
            return len(text.prompt)
        return common_length(leader.shareable, text.shareable)

    def _logits_after(self, row: Hashable, tokens: Sequence[int]) -> Tensor | None:
        """If the tokens are the row's prompt, and none of them is left to read."""
        text = self._texts.get(row)
        is_read = text and len(text.prompt) == len(tokens) == self._cached_length(row)
        return text.logits if text and is_read else None

    def _read(self, requests: Sequence[ForwardRequest]) -> dict[Hashable, Tensor]:
        found = {}
        for (row, tokens, _, _), logits in zip(requests, super().forward(requests), strict=True):
            found[row], text = logits, self._texts.get(row)
            if self._is_target and text and text.logits is None and text.prompt == tokens:
                text.logits = logits[:1].clone()
        self._fork_ready_rows()
        return found

    def _start_again(self, waiting: list[_Text]) -> None:
        self._forks.clear()
        self._sorted = [each for each in self._sorted if each not in waiting]
        for text in waiting:
            self._start(text)
        self._fork_ready_rows()

    def _catch_up(self, row: Hashable, most: int) -> int:
        """Have the row's leaders read up to `most` of its tokens. Returns how many are left."""
        while most and (fork := self._forks.get(row)) is not None:
            while fork.leader.row in self._forks:
                fork = self._forks[fork.leader.row]
            leader, read = fork.leader, self._cached_length(fork.leader.row)
            count = min(fork.length - read, most)
            if read + count == len(leader.prompt):
                self._read([ForwardRequest(leader.row, leader.prompt, DraftTree(), [])])
            else:
                super().prefill([PrefillChunk(leader.row, leader.tokens, count)])
                self._fork_ready_rows()
            most -= count
        return most

    def _fork_ready_rows(self) -> None:
        """After every pass, and so before the next can move a leader's window on."""
        for row, (leader, length) in list(self._forks.items()):
            if self._cached_length(leader.row) >= length:
                del self._forks[row]
                if length == len(leader.prompt):
                    self._texts[row].logits = leader.logits
                if (snapshot := self.cache.snapshot(leader.row, length)) is not None:
                    self.cache.restore(row, snapshot, snapshot.length)

    def _note_texts(self, texts: Texts) -> None:
        for row, tokens in texts:
            if row in self._texts:
                self._texts[row].tokens = tokens


def _sort_key(text: _Text) -> tuple[bool, str, list[int]]:
    return text.salt is None, text.salt or "", text.prompt
