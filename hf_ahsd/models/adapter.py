"""What the engine asks of a model, be it the target or the draft."""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from hf_ahsd.tree import DraftTree


class ForwardRequest(NamedTuple):
    """Asks for a row's committed `text` to be read, as far as it is new, and then some `nodes`.

    A node's parent is the root, comes before it, or was read since the last `commit_accepted`.
    """

    row: Hashable
    text: Sequence[int]
    tree: DraftTree = DraftTree()
    nodes: Sequence[int] = ()


class ModelAdapter(Protocol):
    """A model with its cache, for the length of one call."""

    passes: int

    def length(self, row: Hashable) -> int:
        """How many of the row's committed tokens have been read."""

    def forward(self, requests: Sequence[ForwardRequest]) -> list[Tensor]:
        """Logits for each request: after its text if that has new tokens, then after each node."""

    def commit_accepted(self, texts: Iterable[tuple[Hashable, Sequence[int]]]) -> None:
        """Keep the nodes that each row's committed text now follows, and roll the others back."""

    def export(self, row: Hashable) -> list[Tensor]:
        """A copy of the row's committed keys and values by layer, each [heads, length, dim]."""

    def load(self, row: Hashable, states: Sequence[Tensor]) -> None:
        """Start a row from states in the form that `export` returns."""

    def release(self, row: Hashable) -> None:
        """Free all that is held for the row."""
