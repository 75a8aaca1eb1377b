"""What one row puts before the target in one round."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from hf_ahsd.engine.sequence.recycling import Context, Trust
from hf_ahsd.engine.sequence.row import Positions, Row
from hf_ahsd.executor.runners.base import ForwardRequest
from hf_ahsd.executor.tree import ROOT, DraftTree


@dataclass
class DraftPrediction:
    """What the proposer expects after one node."""

    #: Children of the node, best first.
    candidates: list[int]
    #: What the gate goes by. A guess with none is only ever kept by the exact rule.
    confidence: float | None = None
    #: Under sampling, those of which the first candidate is a draw.
    scores: Tensor | None = None
    #: Whether the gate has been asked about this position.
    asked: bool = False


class FreeGuesses(NamedTuple):
    """What lookup has offered after one node. Each token has the probability that it claimed."""

    copied: tuple[int, float] | None
    recycled: Sequence[tuple[int, float]]
    #: The record that the recycled tokens count towards.
    trust: Trust | None


@dataclass(eq=False)
class Proposal:
    """The proposer fills the tree. The gate and the scheduler pick the block out of it."""

    row: Row
    #: The row's tokens at the start of the round, for which the tree's root stands.
    text: list[int]
    #: The deepest node that the round has room for.
    max_depth: int
    tree: DraftTree = field(default_factory=DraftTree)
    #: For each node that the proposer has read. None if it had nothing usable to say there.
    predictions: dict[int, DraftPrediction | None] = field(default_factory=dict)
    #: A chain from the root that is already committed, and waits for its audit.
    bypassed_prefix: list[int] = field(default_factory=list)
    #: Nodes past that prefix, parents first, each with the chance that the target gets to keep it.
    pending: dict[int, float] = field(default_factory=dict)
    #: Whether the row has ended, and the chain is its padding.
    is_padding: bool = False
    #: For each node after which lookup was asked. Its guesses are only kept by the exact rule.
    free_guesses: dict[int, FreeGuesses] = field(default_factory=dict)
    #: The target's, after the text and after each node of the block. Its pass sets them.
    logits: Tensor = field(init=False, repr=False)
    scores: Tensor = field(init=False, repr=False)

    @property
    def tip(self) -> int:
        """The node of the last committed token."""
        return self.bypassed_prefix[-1] if self.bypassed_prefix else ROOT

    @property
    def block(self) -> list[int]:
        """The nodes for the target to read."""
        return [*self.bypassed_prefix, *self.pending]

    @property
    def depth(self) -> int:
        return max((self.tree.depths[node] for node in self.pending), default=0)

    def predict(
        self,
        node: int,
        choices: Iterable[tuple[int, float]],
        confidence: float | None = None,
        scores: Tensor | None = None,
    ) -> list[int]:
        """Record the tokens that may follow `node`, with probabilities. Returns their nodes."""
        children = []
        for token, probability in choices:
            children.append(self.tree.add(node, token))
            self.tree.probabilities[children[-1]] = probability
        prediction = DraftPrediction(children, confidence, scores)
        self.predictions[node] = prediction if children else None
        return children

    def request(self, nodes: Iterable[int]) -> ForwardRequest:
        return ForwardRequest(self.row, self.text, self.tree, [n for n in nodes if n != ROOT])

    def text_through(self, node: int) -> list[int]:
        return self.text + self.tree.path(node)

    def contexts(self) -> dict[int, Context]:
        """The last three tokens through the root, and through each node of the block."""
        first, second, last = [-1, -1, -1, *self.text[-3:]][-3:]
        found = {ROOT: (first, second, last)}
        for node in self.block:
            _, second, last = found[self.tree.parents[node]]
            found[node] = second, last, self.tree.tokens[node]
        return found

    def judge_free_guesses(self, node: int, token: int) -> None:
        """Lookup learns that this token has followed the node."""
        if (guesses := self.free_guesses.get(node)) is None:
            return
        if guesses.copied is not None:
            copied, claimed = guesses.copied
            self.row.lookup_estimator.observe(claimed, copied == token, is_guess=True)
        if guesses.trust is not None and guesses.recycled:
            best, claimed = guesses.recycled[0]
            guesses.trust.observe(claimed, best == token)

    def is_leaf(self, node: int) -> bool:
        """Whether nothing may follow the node in this round."""
        return self.tree.depths[node] >= self.max_depth or self.ends_text(node)

    def ends_text(self, node: int) -> bool:
        return self.tree.tokens[node] in self.row.end_tokens

    def acceptance_prob(self, node: int) -> float:
        return 1.0 if node == self.tip else self.pending[node]

    def pending_children(self, node: int) -> list[int]:
        return [child for child in self.tree.children[node] if child in self.pending]

    def pending_child(self, node: int, token: int) -> int | None:
        return child if (child := self.tree.child(node, token)) in self.pending else None

    def pad(self, count: int) -> None:
        """Have the target score `count` tokens of padding. The last needs no node of its own."""
        self.is_padding = True
        self.pending = dict.fromkeys(self.tree.add_chain([self.row.pad_token] * (count - 1)), 1.0)

    def score(self, nodes: Sequence[int], logits: Tensor) -> Tensor:
        """Run the row's grammar and logits processors on its fp32 `logits` after each node."""
        scorer, guide, tree = self.row.scorer, self.row.guide, self.tree
        if scorer is None and guide is None:
            return logits
        paths = [tree.path(node) for node in nodes]
        logits = logits if guide is None else guide.masked(self.text, paths, logits)
        # Plain decoding scores all of a row's padding, even where a constraint has ruled it out.
        guesses = {} if self.is_padding else {node: at for at, node in enumerate(nodes)}
        parents = [guesses.get(tree.parents[node]) for node in nodes]
        unused = {at for node, at in guesses.items() if self.ends_text(node)}
        positions = Positions(self.text, paths, parents, unused)
        if scorer is not None and self.row.error is None:
            with self.row.guarded():
                return scorer(positions, logits)
        return logits

    def with_noise(self, nodes: Sequence[int], scores: Tensor) -> Tensor:
        """The scores after these nodes, such that the best token is the row's choice."""
        if (noise := self.row.noise) is None:
            return scores
        start, like = len(self.text), scores[0]
        vectors = [noise.at(start + self.tree.depths[node], start, like) for node in nodes]
        return torch.stack(vectors).add_(scores)

    def keep_chain(self) -> None:
        """Drop all that is pending but the likeliest path."""
        chain, node = {}, self.tip
        while children := self.pending_children(node):
            node = max(children, key=self.pending.__getitem__)
            chain[node] = self.pending[node]
        self.pending = chain

    def keep_best(self, count: int) -> None:
        # The sort is stable and no child outranks its parent, so what is kept is still a tree.
        self.pending = dict(sorted(self.pending.items(), key=lambda item: -item[1])[:count])
