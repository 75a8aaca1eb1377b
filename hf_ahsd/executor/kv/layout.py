"""Gives each token of a pass its position, its cell in the cache, and the cells that it sees."""

from collections.abc import Sequence
from typing import NamedTuple

from hf_ahsd.executor.kv.cache import Guess, KVSlot
from hf_ahsd.executor.tree import ROOT


class Entry(NamedTuple):
    """What one row adds to its slot in one pass: committed tokens, then nodes of its tree."""

    slot: KVSlot
    committed: Sequence[int]
    nodes: Sequence[int]
    #: How many of the last of those need logits.
    outputs: int = 0


class TokenPlace(NamedTuple):
    token: int
    position: int
    cell: int
    #: The token sees the committed cells before this one.
    trunk_end: int
    #: For a guess, as in `Guess`.
    ancestry: bytes = b""


class Line(NamedTuple):
    """One row's tokens in a pass. The last `outputs` of them need logits."""

    slot: KVSlot
    places: Sequence[TokenPlace]
    outputs: int


def place_tokens(entry: Entry) -> Line:
    """Give each new token a cell in its slot."""
    slot, committed, nodes, outputs = entry
    places = [TokenPlace(token, at, at, at + 1) for at, token in enumerate(committed, slot.length)]
    slot.length += len(committed)
    for node in nodes:
        parent, position = slot.tree.parents[node], slot.length + slot.tree.depths[node] - 1
        above = b"" if parent == ROOT else slot.guesses[parent].ancestry
        ancestry = above.ljust(len(slot.guesses), b"\0") + b"\1"
        places.append(TokenPlace(slot.tree.tokens[node], position, slot.end, slot.length, ancestry))
        slot.guesses[node] = Guess(slot.end, position, ancestry)
    return Line(slot, places, outputs)
