"""Keeps the keys and values of recent texts, for later rows that begin in the same way."""

import functools
import logging
import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hf_ahsd.executor.kv.cache import Segments, Snapshot
from hf_ahsd.executor.kv.disk import DiskCache, binding_of
from hf_ahsd.kernels.cache import BLOCK_CELLS
from hf_ahsd.support.tokens import common_length

_MOST_TEXTS = 1024  # each is compared with every new prompt
_BYTES_FOR_ONE_JOB = 2**28
_SPARE_TEXTS = 4  # beside one for each row, so that a few prefixes can take turns

# A chat's next turn may part from its prompt just before the end, as templates drop reasoning.
_CHAT_OFFSETS = 0, 8
_DOCUMENT_OFFSETS = 32, 128, 512, 2048  # one of them lies before a question of up to that length
_KNOWN_MODELS = 8

_log = logging.getLogger("hf_ahsd")


#: A cache's `assemble`.
Assemble = Callable[[Segments, int, int], Snapshot]


@dataclass(eq=False)
class _Entry:
    weights: object
    salt: str | None
    tokens: list[int]
    snapshot: Snapshot


class Match(NamedTuple):
    length: int = 0
    snapshot: Snapshot | None = None
    #: Where the tokens part from the last of the texts, which may not be able to start them there.
    parts_at: int = 0


class PrefixCache:
    """When it is full, it drops the texts that were used longest ago. Threads may share it."""

    def __init__(
        self,
        most_bytes: int,
        most_texts: int = _MOST_TEXTS,
        is_strict: bool = True,
        disk: DiskCache | None = None,
    ) -> None:
        """Unless it `is_strict`, it keeps the latest text whole, however large that is."""
        self.most_bytes, self._most_texts, self._is_strict = most_bytes, most_texts, is_strict
        self.disk = disk
        #: How far before a prompt's end a recurrent state is kept, for prompts that part there.
        self.checkpoint_offsets = _CHAT_OFFSETS + (_DOCUMENT_OFFSETS if disk else ())
        #: Memory that several texts share counts once.
        self.bytes = 0
        self._holders: Counter[int] = Counter()
        self._entries: list[_Entry] = []  # the latest to be used comes last
        self._fingerprints: deque[tuple[object, str | None]] = deque(maxlen=_KNOWN_MODELS)
        self._lock = threading.Lock()

    @classmethod
    def for_one_job(cls, rows: int, disk: DiskCache | None = None) -> "PrefixCache":
        """A cache for the prompts of a bulk run, or the turns of a chat."""
        return cls(_BYTES_FOR_ONE_JOB, rows + _SPARE_TEXTS, is_strict=False, disk=disk)

    def for_weights(self, weights: object, fingerprint: Callable[[], str | None]) -> "Prefixes":
        """The part of a model, which gets only the states that equal `weights` have left.

        `fingerprint` names them on the disk, or keeps them off it.
        """
        known = {id(entry.weights): entry.weights for entry in list(self._entries)}
        # From here on they are told apart by identity, since comparing them takes long.
        weights = next((each for each in known.values() if each == weights), weights)
        if self.disk is None:
            return Prefixes(self, weights)
        found = [name for each, name in list(self._fingerprints) if each == weights]
        if not found:
            self._fingerprints.append((weights, name := fingerprint()))
            found = [name]
        return Prefixes(self, weights, found[0])

    def shrink_to(self, most_bytes: int) -> None:
        with self._lock:
            while self._entries and self.bytes > most_bytes:
                self._remove(self._entries[0])

    def clear(self) -> None:
        self.shrink_to(-1)

    def find(self, weights: object, salt: str | None, tokens: Sequence[int]) -> Match:
        """The longest prefix of the tokens that is held."""
        with self._lock:
            newest_first = reversed(self._own(weights, salt))
            common = {each: common_length(each.tokens, tokens) for each in newest_first}
            usable = {each: each.snapshot.longest_start(length) for each, length in common.items()}
            entry = max(usable, key=usable.__getitem__, default=None)
            parts_at = max(common.values(), default=0)
            if entry is None or not usable[entry]:
                return Match(0, None, parts_at)
            self._entries.remove(entry)
            self._entries.append(entry)
            return Match(usable[entry], entry.snapshot, parts_at)

    def add(
        self,
        weights: object,
        salt: str | None,
        tokens: list[int],
        snapshot_of: Callable[[int], Snapshot | None],
    ) -> None:
        """`snapshot_of` takes a length. Of a text that is too large, the start is still of use."""
        if (snapshot := self._fitting(len(tokens), snapshot_of)) is None:
            return
        new = _Entry(weights, salt, tokens[: snapshot.length], snapshot)
        with self._lock:
            for each in self._own(weights, salt):
                is_covered = each.tokens == new.tokens[: len(each.tokens)]
                if is_covered and snapshot.shortest <= each.snapshot.shortest:
                    self._remove(each)
            self._entries.append(new)
            for tensor in snapshot.tensors:
                self.bytes += tensor.nbytes * (id(tensor) not in self._holders)
                self._holders[id(tensor)] += 1
            while len(self._entries) > 1 and self._is_over_full():
                self._remove(self._entries[0])

    def _fitting(
        self, length: int, snapshot_of: Callable[[int], Snapshot | None]
    ) -> Snapshot | None:
        snapshot = snapshot_of(length)
        while snapshot and self._is_strict and (size := _size(snapshot)) > self.most_bytes:
            fitting = snapshot.length * self.most_bytes // size
            fitting = fitting // BLOCK_CELLS * BLOCK_CELLS or fitting
            snapshot = snapshot_of(fitting) if fitting else None
        if (kept := snapshot.length if snapshot else 0) < length:
            message = "The prefix cache of %d bytes has room for only %d of a text's %d tokens."
            _log.warning(message, self.most_bytes, kept, length)
        return snapshot

    def _is_over_full(self) -> bool:
        return self.bytes > self.most_bytes or len(self._entries) > self._most_texts

    def _remove(self, entry: _Entry) -> None:
        self._entries.remove(entry)
        for tensor in entry.snapshot.tensors:
            self._holders[id(tensor)] -= 1
            if not self._holders[id(tensor)]:
                del self._holders[id(tensor)]
                self.bytes -= tensor.nbytes

    def _own(self, weights: object, salt: str | None) -> list[_Entry]:
        return [each for each in self._entries if each.weights is weights and each.salt == salt]


class Prefixes(NamedTuple):
    """One model's part of a prefix cache, in memory and on disk."""

    cache: PrefixCache
    weights: object
    fingerprint: str | None = None

    def find(
        self, salt: str | None, tokens: Sequence[int], least: int, assemble: Assemble
    ) -> Match:
        """The disk is read only if that spares `least` more tokens."""
        held = self.cache.find(self.weights, salt, tokens)
        if self.cache.disk is None or self.fingerprint is None:
            return held
        binding = binding_of(self.fingerprint, salt)
        length, parts_at, stored = self.cache.disk.find(binding, tokens, held.length + least)
        parts_at = max(parts_at, held.parts_at)
        if stored is None:
            return held._replace(parts_at=parts_at)
        return Match(length, assemble(*stored), parts_at)

    def add(
        self, salt: str | None, tokens: list[int], snapshot_of: Callable[[int], Snapshot | None]
    ) -> None:
        snapshot_of = functools.lru_cache(1)(snapshot_of)
        if self.cache.disk and self.fingerprint and (whole := snapshot_of(len(tokens))):
            self.cache.disk.add(binding_of(self.fingerprint, salt), tokens[: whole.length], whole)
        self.cache.add(self.weights, salt, tokens, snapshot_of)


def _size(snapshot: Snapshot) -> int:
    return sum(tensor.nbytes for tensor in snapshot.tensors)
