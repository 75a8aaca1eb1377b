"""Keeps the keys and values of recent texts, for later rows that begin in the same way."""

import copy
import functools
import threading
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from hf_ahsd.support.tokens import common_length

_MOST_TEXTS = 1024  # each is compared with every new prompt


@dataclass(eq=False)
class _Entry:
    reader: object
    salt: str | None
    tokens: list[int]
    states: list[Tensor]

    @functools.cached_property
    def bytes(self) -> int:
        return sum(state.nbytes for state in self.states)


class PrefixStore:
    """When it is full, it drops the texts that were used longest ago. Threads may share it."""

    def __init__(
        self, most_bytes: int, most_texts: int = _MOST_TEXTS, is_strict: bool = True
    ) -> None:
        """Unless it `is_strict`, it keeps the latest text whole, however large that is."""
        self._most_bytes, self._most_texts, self._is_strict = most_bytes, most_texts, is_strict
        self._entries: list[_Entry] = []  # the latest to be used comes last
        self._lock = threading.Lock()
        self._reader: object = None

    @property
    def bytes(self) -> int:
        return sum(entry.bytes for entry in list(self._entries))

    def for_reader(self, reader: object) -> "PrefixStore":
        """The same memory, for a model that gets only the states which an equal `reader` left."""
        known = (entry.reader for entry in reversed(list(self._entries)))
        view = copy.copy(self)
        # From here on readers are told apart by identity, since comparing them takes long.
        view._reader = next((r for r in {id(r): r for r in known}.values() if r == reader), reader)
        return view

    def find(self, tokens: Sequence[int], salt: str | None = None) -> tuple[int, list[Tensor]]:
        """The longest prefix of the tokens that is held for the salt: its length and its states."""
        with self._lock:
            newest_first = reversed(self._own(salt))
            found = ((common_length(each.tokens, tokens), each) for each in newest_first)
            length, entry = max(found, key=lambda pair: pair[0], default=(0, None))
            if not length or entry is None:
                return 0, []
            self._entries.remove(entry)
            self._entries.append(entry)
            return length, [state[:, :length] for state in entry.states]

    def add(self, tokens: list[int], states: list[Tensor], salt: str | None = None) -> None:
        new = _Entry(self._reader, salt, tokens, states)
        if self._is_strict and new.bytes > self._most_bytes:  # its beginning is still of use
            fitting = len(tokens) * self._most_bytes // new.bytes
            states = [each[:, :fitting].clone() for each in states]
            new = _Entry(self._reader, salt, tokens[:fitting], states)
        with self._lock:
            for each in self._own(salt):
                if each.tokens == new.tokens[: len(each.tokens)]:
                    self._entries.remove(each)
            self._entries.append(new)
            total = self.bytes
            while self._entries[1:] and (
                total > self._most_bytes or self._entries[self._most_texts :]
            ):
                total -= self._entries.pop(0).bytes

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()

    def _own(self, salt: str | None) -> list[_Entry]:
        return [each for each in self._entries if each.reader is self._reader and each.salt == salt]
