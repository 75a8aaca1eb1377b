"""What the engine asks of a model, be it the target or the draft."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Literal, NamedTuple, Protocol

from torch import Tensor

from hf_ahsd.tree import DraftTree

#: "lanes" run trees and ragged rows. They are "prefilled" if the model first reads the prompt in
#: its own way. A "chain" runs the model's own cache, one line of guesses a row.
AdapterKind = Literal["lanes", "prefilled lanes", "chain"]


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

    @property
    def passes(self) -> int:
        """The model's forward passes so far."""

    def admit(self, prompts: Iterable[tuple[Hashable, Sequence[int]]]) -> None:
        """Learn of new rows, before anything else is asked about them."""

    def length(self, row: Hashable) -> int:
        """How many of the row's committed tokens have been read."""

    def forward(self, requests: Sequence[ForwardRequest]) -> list[Tensor]:
        """Logits for each request: after its text if that has new tokens, then after each node."""

    def commit_accepted(self, texts: Iterable[tuple[Hashable, Sequence[int]]]) -> None:
        """Keep the nodes that each row's committed text now follows, and roll the others back."""

    def release(self, row: Hashable) -> None:
        """Free all that is held for the row."""
