"""The only place where a model is called."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from hf_ahsd.models.cache import LaneCache, Path
from hf_ahsd.models.layout import Block, Entry, lay_out


class Forward(Protocol):
    """A causal language model that keeps its states in a `LaneCache`."""

    device: torch.device

    def __call__(self, block: Block, cache: LaneCache, outputs: int) -> Tensor:
        """The logits of the block's last `outputs` columns: [rows, outputs, vocabulary]."""


class Feed(NamedTuple):
    """Asks for a row's committed `text` to be read, as far as it is new, and then `guesses`."""

    row: Hashable
    text: Sequence[int]
    guesses: Sequence[Path] = ()


class Runner:
    """A model with its cache, for the length of one call."""

    def __init__(self, forward: Forward, slots: int, chunk_size: int | None = None) -> None:
        self.cache = LaneCache(slots)
        self.passes = 0
        self._forward = forward
        # Long prompts are read in pieces, which bounds the mask and the activations.
        self._chunk_size = chunk_size or (512 if forward.device.type == "cpu" else 4096)

    def read(self, feeds: Sequence[Feed]) -> list[Tensor]:
        """Logits for each feed: after its text if that has new tokens, then after each guess."""
        entries = []
        for row, text, guesses in feeds:
            lane = self.cache.lane(row)
            entries.append(Entry(lane, text[lane.length :], guesses))
        counts = [bool(entry.committed) + len(entry.guesses) for entry in entries]
        logits = self._run(self._read_long_prefixes(entries), max(counts))
        return [rows[len(rows) - count :] for rows, count in zip(logits, counts, strict=True)]

    def _read_long_prefixes(self, entries: list[Entry]) -> list[Entry]:
        """Read committed tokens, piece by piece, until what is left fits one pass."""
        width = max(self._chunk_size // len(entries), min(self._chunk_size, 64))
        while (longest := max(len(entry.committed) for entry in entries)) > width:
            left = longest - longest // -(-longest // width)  # pieces of equal size
            pieces = [
                Entry(lane, committed[:-left], ())
                for lane, committed, _ in entries
                if len(committed) > left
            ]
            self._run(pieces, outputs=1)
            entries = [entry._replace(committed=entry.committed[-left:]) for entry in entries]
        return entries

    def _run(self, entries: Sequence[Entry], outputs: int) -> list[Tensor]:
        ordered = sorted(entries, key=lambda entry: entry.lane.slot)
        block = lay_out(ordered, self._forward.device)
        self.passes += 1
        logits = self._forward(block, self.cache, outputs)
        by_slot = dict(zip(block.placement.slots, logits, strict=True))
        return [by_slot[entry.lane.slot] for entry in entries]
