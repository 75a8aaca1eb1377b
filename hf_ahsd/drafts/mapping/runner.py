"""Runs a draft whose vocabulary is not the target's, by mapping tokens in and logits out."""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Generator, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hf_ahsd.drafts.mapping.spelling import Tokens
from hf_ahsd.executor.runners.base import ForwardRequest, ModelRunner, NewRow, PrefillChunk, Texts
from hf_ahsd.executor.tree import ROOT, DraftTree

#: What a prediction waits for: the draft's logits after some nodes, or a tensor's numbers on the
#: host, which it is then sent. Many predictions share each pass and each wait for the device.
Need = list[int] | Tensor
#: It ends in logits over the target's vocabulary, or in None past the draft's context.
Prediction = Generator[Need, list[float], Tensor | None]


class Spot(NamedTuple):
    """Where one of the target's texts ends, for the draft."""

    #: The draft's node for the tokens that no further text can change.
    node: int
    #: Its tokens after those, which may turn out to be the start of a longer one.
    tail: Tokens
    #: The target's.
    last_token: int


@dataclass
class MappedRow:
    """One row in the draft's tokens. Its text only grows, so no cache has to be read again."""

    text: list[int]
    #: After that text.
    end: Spot
    #: How many of the target's tokens the two cover.
    covered: int
    #: For this round: the draft's own tree, the logits after its nodes, and the target's nodes.
    tree: DraftTree = field(default_factory=DraftTree)
    logits: dict[int, Tensor] = field(default_factory=dict)
    spots: dict[int, Spot] = field(default_factory=dict)


class VocabularyMapping:
    """Between two sizes of one vocabulary. Prompts lose the tokens that stand for images."""

    def __init__(self, target_size: int, draft_size: int, unseen: Collection[int] = ()) -> None:
        self.target_size = target_size
        self.draft_size = draft_size
        self._unseen = unseen

    def prompt(self, tokens: Sequence[int]) -> list[int]:
        seen = [token for token in tokens if token not in self._unseen] or tokens[-1:]
        return [min(token, self.draft_size - 1) for token in seen]

    def extended(self, tail: Tokens, token: int) -> Tokens:
        """The draft's tokens for a tail that one of the target's tokens follows."""
        return (*tail, min(token, self.draft_size - 1))

    def split_tail(self, tokens: Tokens) -> tuple[Tokens, Tokens]:
        return tokens, ()

    def predict(self, row: MappedRow, spot: Spot) -> Prediction:
        yield [spot.node]
        if (logits := row.logits.get(spot.node)) is None:
            return None
        return nn.functional.pad(logits, (0, self.target_size - len(logits)), value=-math.inf)


class MappedRunner(ModelRunner):
    """Takes the target's tokens, and answers in the target's vocabulary."""

    def __init__(self, draft: ModelRunner, mapping: VocabularyMapping, context: int) -> None:
        self._draft = draft
        self._mapping = mapping
        self._context = context
        self._rows: dict[Hashable, MappedRow] = {}

    def admit(self, rows: Sequence[NewRow]) -> None:
        for row, prompt, *_ in rows:
            first, *others = self._mapping.prompt(prompt)[-self._context :]
            settled, tail = self._mapping.split_tail(tuple(others))
            end = Spot(ROOT, tail, prompt[-1])
            self._rows[row] = MappedRow([first, *settled], end, len(prompt))
        self._draft.admit([each._replace(prompt=self._rows[each.row].text) for each in rows])

    def length(self, row: Hashable) -> int:
        mapped = self._rows[row]
        return max(mapped.covered - len(mapped.text) + self._draft.length(row), 0)

    def skipped(self, row: Hashable) -> int:
        return min(self._draft.skipped(row), self.length(row))

    def backlog(self, row: Hashable, text: Sequence[int]) -> int:
        self._catch_up([(row, text)])
        own = self._rows[row].text
        return self._draft.backlog(row, own) if len(own) <= self._context else 0

    def prefill(self, chunks: Sequence[PrefillChunk]) -> None:
        self._draft.prefill([each._replace(text=self._rows[each.row].text) for each in chunks])
        self.passes = self._draft.passes

    def forward(self, requests: Sequence[ForwardRequest]) -> list[Tensor]:
        self._catch_up((row, text) for row, text, _, _ in requests)
        spots = [self._spots(request) for request in requests]
        rows = [request.row for request in requests]
        found = self._predict([(r, s) for r, own in zip(rows, spots, strict=True) for s in own])
        logits = torch.stack(
            [self._no_prediction(found) if each is None else each for each in found]
        )
        return list(logits.split([len(own) for own in spots]))

    def commit_accepted(self, texts: Texts) -> None:
        texts = list(texts)
        self._catch_up(texts)
        self._draft.commit_accepted((row, self._rows[row].text) for row, _ in texts)

    def release(self, row: Hashable) -> None:
        del self._rows[row]
        self._draft.release(row)

    def _catch_up(self, texts: Texts) -> None:
        for row, text in texts:
            if len(text) > (old := self._rows[row]).covered:
                own, tail = list(old.text), old.end.tail
                for token in text[old.covered :]:
                    settled, tail = self._mapping.split_tail(self._mapping.extended(tail, token))
                    own += settled
                self._rows[row] = MappedRow(own, Spot(ROOT, tail, text[-1]), len(text))

    def _spots(self, request: ForwardRequest) -> list[Spot]:
        """The places after which the request wants logits."""
        mapped, tree = self._rows[request.row], request.tree
        wanted = [] if mapped.spots else [ROOT]
        mapped.spots[ROOT] = mapped.end
        for node in request.nodes:
            parent, token = mapped.spots[tree.parents[node]], tree.tokens[node]
            settled, tail = self._mapping.split_tail(self._mapping.extended(parent.tail, token))
            chain = [parent.node, *mapped.tree.add_chain(settled, parent.node)]
            mapped.spots[node] = Spot(chain[-1], tail, token)
        return [mapped.spots[node] for node in (*wanted, *request.nodes)]

    def _predict(self, places: list[tuple[Hashable, Spot]]) -> list[Tensor | None]:
        found: list[Tensor | None] = [None] * len(places)
        running = [self._mapping.predict(self._rows[row], spot) for row, spot in places]
        needs = {at: next(prediction) for at, prediction in enumerate(running)}
        while needs:
            if tensors := {at: need for at, need in needs.items() if isinstance(need, Tensor)}:
                numbers = iter(torch.cat(list(tensors.values())).tolist())
                answers = {at: list(itertools.islice(numbers, len(x))) for at, x in tensors.items()}
            else:
                self._read([(places[at][0], nodes) for at, nodes in needs.items()])
                answers = {at: [] for at in needs}
            for at, answer in answers.items():
                try:
                    needs[at] = running[at].send(answer)
                except StopIteration as end:
                    found[at] = end.value
                    del needs[at]
        return found

    def _no_prediction(self, others: list[Tensor | None]) -> Tensor:
        """The proposer takes NaN as none."""
        like = next((each for each in others if each is not None), torch.empty(0))
        return like.new_full((self._mapping.target_size,), math.nan)

    def _unread(self, mapped: MappedRow, wanted: Iterable[int]) -> set[int]:
        unread, tree = set(), mapped.tree
        for node in wanted:
            while node >= ROOT and node not in mapped.logits:
                unread.add(node)
                node = tree.parents[node]
        return {node for node in unread if len(mapped.text) + tree.depths[node] <= self._context}

    def _read(self, wanted: Iterable[tuple[Hashable, Iterable[int]]]) -> None:
        """One pass over these nodes of each row, and their ancestors, unless all have been read."""
        by_row: dict[Hashable, set[int]] = defaultdict(set)
        for row, nodes in wanted:
            by_row[row] |= self._unread(self._rows[row], nodes)
        if not (unread := {row: sorted(nodes) for row, nodes in by_row.items() if nodes}):
            return
        requests = [
            ForwardRequest(row, self._rows[row].text, self._rows[row].tree, [n for n in nodes if n])
            for row, nodes in unread.items()
        ]
        for (row, nodes), logits in zip(unread.items(), self._draft.forward(requests), strict=True):
            self._rows[row].logits.update(zip(nodes, logits.float(), strict=True))
        self.passes = self._draft.passes
