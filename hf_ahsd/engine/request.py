"""What the engine is asked to do, and what it answers."""

import queue
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from hf_ahsd.engine.memory import Footprint
from hf_ahsd.engine.sequence.row import Row
from hf_ahsd.engine.speculator import Speculator


@dataclass(frozen=True, eq=False)
class Blueprint:
    """How to build the speculator that a request needs."""

    build: Callable[[], Speculator]
    #: How many rows it takes at a time.
    slots: int
    device: torch.device
    #: All that goes into it. None if it is bound to one call, and so is not kept afterwards.
    key: object = None
    #: It is needed only under a limit on memory.
    footprint: Footprint | None = None

    def matches(self, other: "Blueprint | None") -> bool:
        return other is self or (
            other is not None and self.key is not None and self.key == other.key
        )


class Request:
    """Rows that are admitted together. One with none asks to have the model to itself."""

    #: Where its outputs go, if another thread runs the engine.
    outputs: "queue.SimpleQueue[RequestOutput]"

    def __init__(self, rows: Sequence[Row] = (), blueprint: Blueprint | None = None) -> None:
        self.rows, self.blueprint = rows, blueprint
        #: Each row writes at least this many tokens, whatever they are.
        self.fewest_new_tokens = 1
        self.is_aborted = False

    def start(self, speculator: Speculator) -> None:
        """Its rows are about to be admitted, for the first time or again."""

    def advance(self) -> list[list[int]]:
        """The tokens that have become final, in columns with one for each row."""
        return []

    def retire(self, row: Row) -> None:
        """The row is done, and its states are still in the target's cache."""

    def abandon(self) -> None:
        """A round has failed or was broken off."""


class RequestOutput(NamedTuple):
    request: Request
    columns: Sequence[list[int]] = ()
    #: Whether the request has left the engine.
    is_last: bool = False
    error: BaseException | None = None
