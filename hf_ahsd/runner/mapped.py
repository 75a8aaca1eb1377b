"""Runs a draft whose vocabulary is not the target's, by mapping tokens in and logits out."""

import math
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from hf_ahsd.runner.base import ForwardRequest, ModelRunner, NewRow, PrefillChunk, Texts
from hf_ahsd.runner.tree import ROOT, DraftTree


class VocabularyMapping:
    """Between two sizes of one vocabulary. Prompts lose the tokens that stand for images."""

    def __init__(self, target_size: int, draft_size: int, unseen: Collection[int] = ()) -> None:
        self.target_size = target_size
        self.draft_size = draft_size
        self._unseen = unseen

    def prompt(self, tokens: Sequence[int]) -> list[int]:
        seen = [token for token in tokens if token not in self._unseen] or tokens[-1:]
        return self.spell(seen)

    def token(self, token: int) -> list[int]:
        """One or more of the draft's tokens."""
        return [min(token, self.draft_size - 1)]

    def logits(self, logits: Tensor) -> Tensor:
        """[positions, the draft's vocabulary] to [positions, the target's]."""
        return nn.functional.pad(logits, (0, self.target_size - logits.shape[1]), value=-math.inf)

    def spell(self, tokens: Sequence[int]) -> list[int]:
        return [piece for token in tokens for piece in self.token(token)]


@dataclass
class _MappedRow:
    """One row in the draft's tokens. Its text only grows, so no cache has to be read again."""

    text: list[int]
    #: How many of the target's tokens the text covers.
    covered: int
    tree: DraftTree = field(default_factory=DraftTree)
    #: For this round: the node that ends each of the target's nodes, and the logits after it.
    nodes: dict[int, int] = field(default_factory=dict)
    logits: dict[int, Tensor] = field(default_factory=dict)


class MappedRunner(ModelRunner):
    """Takes the target's tokens, and answers in the target's vocabulary."""

    def __init__(self, draft: ModelRunner, mapping: VocabularyMapping, context: int) -> None:
        self._draft = draft
        self._mapping = mapping
        self._context = context
        self._rows: dict[Hashable, _MappedRow] = {}

    def admit(self, rows: Sequence[NewRow]) -> None:
        for row, prompt, *_ in rows:
            self._rows[row] = _MappedRow(
                self._mapping.prompt(prompt)[-self._context :], len(prompt)
            )
        self._draft.admit([each._replace(prompt=self._rows[each.row].text) for each in rows])

    def length(self, row: Hashable) -> int:
        mapped = self._rows[row]
        return max(mapped.covered - len(mapped.text) + self._draft.length(row), 0)

    def backlog(self, row: Hashable, text: Sequence[int]) -> int:
        self._catch_up([(row, text)])
        own = self._rows[row].text
        return self._draft.backlog(row, own) if len(own) <= self._context else 0

    def prefill(self, chunks: Sequence[PrefillChunk]) -> None:
        self._draft.prefill([each._replace(text=self._rows[each.row].text) for each in chunks])
        self.passes = self._draft.passes

    def forward(self, requests: Sequence[ForwardRequest]) -> list[Tensor]:
        self._catch_up((row, text) for row, text, _, _ in requests)
        wanted = [self._map_nodes(request) for request in requests]
        unread = {
            request.row: self._unread(self._rows[request.row], nodes)
            for request, nodes in zip(requests, wanted, strict=True)
        }
        self._read({row: nodes for row, nodes in unread.items() if nodes})
        # Past the draft's context there are no logits, which the proposer takes as no prediction.
        found = [
            self._rows[request.row].logits.get(node)
            for request, nodes in zip(requests, wanted, strict=True)
            for node in nodes
        ]
        like = next((each for each in found if each is not None), torch.empty(0))
        nothing = like.new_full((self._mapping.target_size,), math.nan)
        logits = torch.stack([nothing if each is None else each for each in found])
        return list(logits.split([len(nodes) for nodes in wanted]))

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
                new = self._mapping.spell(text[old.covered :])
                self._rows[row] = _MappedRow(old.text + new, len(text))

    def _map_nodes(self, request: ForwardRequest) -> list[int]:
        """The draft's nodes after which the request wants logits."""
        mapped, tree = self._rows[request.row], request.tree
        wanted = [] if mapped.nodes else [ROOT]
        mapped.nodes[ROOT] = ROOT
        for node in request.nodes:
            pieces = self._mapping.token(tree.tokens[node])
            chain = mapped.tree.add_chain(pieces, mapped.nodes[tree.parents[node]])
            mapped.nodes[node] = chain[-1]
            wanted.append(chain[-1])
        return wanted

    def _unread(self, mapped: _MappedRow, wanted: Iterable[int]) -> list[int]:
        unread, tree = set(), mapped.tree
        for node in wanted:
            while node >= ROOT and node not in mapped.logits:
                unread.add(node)
                node = tree.parents[node]
        return sorted(n for n in unread if len(mapped.text) + tree.depths[n] <= self._context)

    def _read(self, unread: dict[Hashable, list[int]]) -> None:
        if not unread:
            return
        requests = [
            ForwardRequest(row, self._rows[row].text, self._rows[row].tree, [n for n in nodes if n])
            for row, nodes in unread.items()
        ]
        logits = iter(self._mapping.logits(torch.cat(self._draft.forward(requests)).float()))
        self.passes = self._draft.passes
        for row, nodes in unread.items():
            self._rows[row].logits.update((node, next(logits)) for node in nodes)
