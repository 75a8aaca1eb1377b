"""The tokens that may follow a row's committed text, as a tree in flat lists."""

from collections.abc import Iterable

#: The node that stands for the committed text itself.
ROOT = 0


class DraftTree:
    """A node is an index into the lists. Nodes are only added, so parents come before children."""

    def __init__(self) -> None:
        self.tokens = [-1]
        self.parents = [-1]
        self.depths = [0]
        self.children: list[list[int]] = [[]]
        #: What the proposer gave each token, after its parent.
        self.probabilities = [1.0]
        self._children: dict[tuple[int, int], int] = {}

    def add(self, parent: int, token: int) -> int:
        """The node for `token` after `parent`, which is made if it is new."""
        node = self._children.setdefault((parent, token), len(self.tokens))
        if node == len(self.tokens):
            self.tokens.append(token)
            self.parents.append(parent)
            self.depths.append(self.depths[parent] + 1)
            self.probabilities.append(0.0)
            self.children.append([])
            self.children[parent].append(node)
        return node

    def add_chain(self, tokens: Iterable[int], parent: int = ROOT) -> list[int]:
        return [parent := self.add(parent, token) for token in tokens]

    def child(self, parent: int, token: int) -> int | None:
        return self._children.get((parent, token))

    def path(self, node: int) -> list[int]:
        """The tokens from the committed text to `node`."""
        tokens = []
        while node != ROOT:
            tokens.append(self.tokens[node])
            node = self.parents[node]
        return tokens[::-1]
