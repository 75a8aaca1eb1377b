"""A cache in which every row has its own length and can hold a tree of guesses."""

import sys
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from torch import Tensor

from hf_ahsd.executor.tree import ROOT, DraftTree
from hf_ahsd.kernels.cache import BLOCK_CELLS
from hf_ahsd.kernels.cache_specs import Features
from hf_ahsd.kernels.recurrent import LayerState

#: What a model adds to a row's positions, after an image for example.
POSITION_SHIFT = "position shift"
#: Of a prompt whose images the model has embedded: [tokens, hidden] and [tokens, RoPE's axes].
EMBEDDINGS, PROMPT_POSITIONS = "embeddings", "prompt positions"
#: Tokens that a layer keeps beyond its window, so that the end of a text can be taken back.
WINDOW_MARGIN = 16
SEGMENT_LENGTH = BLOCK_CELLS


class Guess(NamedTuple):
    """A node of the draft tree that has been read."""

    cell: int
    position: int
    #: A flag for each of the slot's guesses up to this one: whether this one descends from it.
    ancestry: bytes


@dataclass(eq=False)
class KVSlot:
    """One row's share of the cache.

    The first `length` cells hold committed tokens, each at the cell of its position. Guesses
    follow in the order they were read, so their cells and positions differ.
    """

    row: Hashable
    #: Its place in a pass, among the other slots.
    index: int
    length: int = 0
    #: The first position with features. States that came from elsewhere have none.
    first_feature: int = 0
    tree: DraftTree = field(default_factory=DraftTree)
    guesses: dict[int, Guess] = field(default_factory=dict)
    #: Lengths from which it may have to start again, or another row may start.
    restart_points: Collection[int] = ()
    #: As in `NewRow`.
    adapter: str | None = None

    @property
    def end(self) -> int:
        return self.length + len(self.guesses)


class States(NamedTuple):
    """A row's keys and values as transformers has them."""

    length: int
    #: Each is [heads, positions, size], and a layer with a window may have only the last positions.
    layers: list[tuple[Tensor, Tensor]]
    recurrent: Sequence[LayerState] = ()


#: Tensors by name: the states of up to `SEGMENT_LENGTH` positions, or a recurrent state.
Segment = dict[str, Tensor]


class Segments(NamedTuple):
    """A snapshot in parts, of which texts that begin alike have the first ones in common."""

    #: By their first position, which is a multiple of `SEGMENT_LENGTH`.
    states: dict[int, Segment]
    #: The recurrent state at some lengths.
    checkpoints: dict[int, Segment]


@dataclass(eq=False)
class Snapshot:
    """A row's committed states in a cache's own form, from which other rows can start."""

    length: int
    #: No shorter text can start from it, since layers with a window have dropped what that needs.
    shortest: int
    #: All the memory that it holds. Some may be shared with other snapshots.
    tensors: list[Tensor]
    first_feature: int
    #: With recurrent layers, a row can start only at these lengths.
    checkpoints: dict[int, Tensor]

    def longest_start(self, length: int) -> int:
        """How many of a text's first `length` tokens it can spare, if they are its own."""
        return longest_start(length, self.shortest, self.checkpoints)

    def segments(self) -> Segments:
        """Views of all that it holds."""
        raise NotImplementedError


Slot = TypeVar("Slot", bound=KVSlot)


class KVCache(Generic[Slot]):
    """Rollback is forgetting the guesses. A subclass holds the numbers."""

    def __init__(self, features: Features | None) -> None:
        self.features = features
        self._slots: dict[Hashable, Slot] = {}

    def slot(self, row: Hashable) -> Slot:
        """The row's slot, opened on first use."""
        if row not in self._slots:
            self._slots[row] = self._open(row)
        return self._slots[row]

    def length(self, row: Hashable) -> int:
        """How many of the row's committed tokens have been read."""
        return self._slots[row].length if row in self._slots else 0

    def first_feature(self, row: Hashable) -> int:
        return self._slots[row].first_feature if row in self._slots else 0

    def commit_accepted(self, texts: Iterable[tuple[Hashable, Sequence[int]]]) -> None:
        """Keep the guesses that each row's committed text now follows, and drop the others."""
        for row, tokens in texts:
            if (slot := self._slots.get(row)) is None:
                continue
            # The last token stays unread, so that the next pass has logits to start from.
            if slot.length >= len(tokens):
                slot.guesses.clear()
                self._take_back(slot, len(tokens) - 1)
            parent, cells = ROOT, []
            for token in tokens[slot.length : -1]:
                node = slot.tree.child(parent, token)
                if node is None or node not in slot.guesses:
                    break
                cells.append(slot.guesses[node].cell)
                parent = node
            slot.guesses.clear()
            self._keep(slot, cells)

    def expect(self, rows: int, longest_prompt: int) -> None:
        """These are about to be read."""

    def between(self, slots: Sequence[KVSlot]) -> list[Slot]:
        """The slots that keep these from being neighbours."""
        taken = {slot.index for slot in slots}
        gaps = set(range(min(taken), max(taken))) - taken
        return [slot for slot in self._slots.values() if slot.index in gaps]

    def slide(self, row: Hashable) -> None:
        """Give up what has left the layers' windows."""
        raise NotImplementedError

    def attach(self, row: Hashable, name: Hashable, value: Tensor) -> None:
        """Keep something else that belongs to the row and never changes."""
        raise NotImplementedError

    def read_features(self, row: Hashable, start: int, end: int) -> list[Tensor]:
        """Views of a row's features at these positions, which join to [end - start, size]."""
        raise NotImplementedError

    def export(self, row: Hashable) -> States:
        """A copy of the row's committed keys and values."""
        raise NotImplementedError

    def load(self, row: Hashable, states: States) -> None:
        """Start a row from keys and values that came from elsewhere."""
        raise NotImplementedError

    def snapshot(self, row: Hashable, length: int) -> Snapshot | None:
        """The states of up to `length` of a row's first tokens, or None if its layers have moved
        on.
        """
        raise NotImplementedError

    def restore(self, row: Hashable, snapshot: Snapshot, length: int) -> None:
        """Start a row from the first tokens of a snapshot that this kind of cache has made."""
        raise NotImplementedError

    def assemble(self, segments: Segments, length: int, first_feature: int) -> Snapshot:
        """A snapshot from its segments up to `length`, for a row that starts in the last one."""
        raise NotImplementedError

    def release(self, row: Hashable) -> None:
        raise NotImplementedError

    def _open(self, row: Hashable) -> Slot:
        raise NotImplementedError

    def _take_back(self, slot: Slot, length: int) -> None:
        """Forget committed tokens, down to this length or a shorter one."""
        slot.length = length

    def _keep(self, slot: Slot, cells: list[int]) -> None:
        """Commit the guesses in these cells, which form a path."""
        moves = [(cell, at) for at, cell in enumerate(cells, slot.length) if cell != at]
        slot.length += len(cells)
        if moves:
            self._move(slot, moves)

    def _move(self, slot: Slot, moves: list[tuple[int, int]]) -> None:
        """Put kept guesses, each from its source cell, into the cells of their positions."""
        raise NotImplementedError


def first_kept_cell(length: int, window: int | None) -> int:
    return max(length - (window or sys.maxsize) - WINDOW_MARGIN, 0)


def shortest_start(first_cells: Iterable[tuple[int | None, int]]) -> int:
    """The shortest text that can go on from states whose windows begin at these cells."""
    return max((first + window - 1 for window, first in first_cells if window and first), default=0)


def longest_start(length: int, shortest: int, checkpoints: Collection[int]) -> int:
    """The most of `length` tokens that a snapshot can spare."""
    if checkpoints:
        length = max((at for at in checkpoints if at <= length), default=0)
    return length if length >= shortest else 0
