"""What the engine asks of a model, be it the target or the draft."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Literal, NamedTuple

from torch import Tensor

from hf_ahsd.executor.tree import DraftTree

#: "slots" run trees and ragged rows in our own cache. They are "prefilled" if the model first reads
#: the prompt in its own way. A "chain" runs one line of guesses a row, in the model's own cache.
RunnerKind = Literal["slots", "prefilled slots", "chain"]
#: Rows, each with its committed tokens.
Texts = Iterable[tuple[Hashable, Sequence[int]]]


class NewRow(NamedTuple):
    row: Hashable
    prompt: Sequence[int]
    #: It shares states only with rows of the same salt.
    cache_salt: str | None = None
    #: Whether layers with a window have to keep all its states nonetheless.
    keeps_all_states: bool = False
    #: Whether it needs the logits of its whole prompt, and so can start from no other's states.
    scores_prompt: bool = False
    #: The name of its LoRA adapter, in place of the model's active ones. Only the core takes one.
    adapter: str | None = None


class PrefillChunk(NamedTuple):
    """Asks for up to `size` tokens of a row's backlog to be read."""

    row: Hashable
    text: Sequence[int]
    size: int


class ForwardRequest(NamedTuple):
    """Asks for a row's committed `text` to be read, as far as it is new, and then some `nodes`.

    A node's parent is the root, comes before it, or was read since the last `commit_accepted`.
    """

    row: Hashable
    text: Sequence[int]
    tree: DraftTree = DraftTree()
    nodes: Sequence[int] = ()


class ModelRunner:
    """A model with its cache."""

    #: The model's forward passes so far.
    passes = 0
    #: Whether it is a draft that starts from the target's states, and so waits for its first pass.
    follows_target = False
    #: Whether it can read a node in the same pass as that node's parent.
    reads_chains = True

    def admit(self, rows: Sequence[NewRow]) -> None:
        """Learn of new rows, before anything else is asked about them."""

    def length(self, row: Hashable) -> int:
        """How many of the row's committed tokens have been read."""
        raise NotImplementedError

    def skipped(self, row: Hashable) -> int:
        """How many of those it has left out, as a draft may."""
        return 0

    def forward(self, requests: Sequence[ForwardRequest]) -> list[Tensor]:
        """Logits for each request: after its text if that has new tokens, then after each node."""
        raise NotImplementedError

    def backlog(self, row: Hashable, text: Sequence[int]) -> int:
        """How many tokens `prefill` can read for this text. The last is left for `forward`."""
        return 0

    def prefill(self, chunks: Sequence[PrefillChunk]) -> None:
        """One pass that gives no logits."""
        raise NotImplementedError

    def score(self, chunks: Sequence[PrefillChunk]) -> list[Tensor]:
        """A pass like `prefill`'s, which gives the logits after every token of each chunk."""
        raise NotImplementedError

    def commit_accepted(self, texts: Texts) -> None:
        """Keep the nodes that each row's committed text now follows, and roll the others back.

        The last token counts as unread, so that the next pass gives the logits after it.
        """

    def release(self, row: Hashable) -> None:
        """Free all that is held for the row."""
