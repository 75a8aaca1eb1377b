"""Makes a draft with another tokenizer a distribution over the target's tokens.

Trees, the gate and exact sampling then work as they do with one tokenizer. Each of the draft's
tokens votes for the target's token with which its text begins. That alone would fail wherever the
two cut a word differently, so:

- If the text ends inside one of the draft's tokens, the draft is asked before that token, and
  those of its tokens vote that go on from there.
- If a likely token may be only the start of one of the target's, the draft reads it at once, and
  its vote is shared out by what follows. The next step would have had to read it anyway.
"""

import functools
import itertools
import weakref
from collections import defaultdict
from collections.abc import Collection, Generator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from hf_ahsd.drafts.mapping.runner import MappedRow, Need, Prediction, Spot, VocabularyMapping
from hf_ahsd.drafts.mapping.spelling import Speller, Tokens
from hf_ahsd.kernels.products import best_few
from hf_ahsd.support.devices import upload, upload_ids
from hf_ahsd.support.memo import Memo
from hf_ahsd.support.tokens import added_tokens

_LONGEST_TAIL = 8  # of the draft's tokens, which one longer token may replace
_FOLLOWED = 8  # the draft's likeliest tokens at a position
_WORTH_READING = 0.25  # the share of the votes that reading a token is expected to move
_FIRST_RANK = 30  # the commonest tokens are all about as common
_RANK_OF_A_BYTE = 100  # vocabularies list lone bytes in no order of frequency
_FEWEST_VOTES = 1e-30  # since the logarithm of 0 takes ten times as long
_SPLIT_BY_MISTAKE = 0.02  # how often a model writes in two tokens what its tokenizer has as one

#: By the draft's tokenizer, for the target's that it was last used with.
_DICTIONARY = Memo["Dictionary"]()

#: The target's, and then the draft's.
TokenizerPair = tuple[PreTrainedTokenizerBase, PreTrainedTokenizerBase]


class Dictionary:
    """Where each of two tokenizers cuts the other's tokens. It takes seconds, so it is kept."""

    def __init__(self, tokenizers: TokenizerPair, sizes: tuple[int, int]) -> None:
        self.target, self.draft = target, draft = tuple(map(Speller, tokenizers, sizes))
        in_target, in_draft = target.spell_all(draft.texts), draft.spell_all(target.texts)
        ends = [each.eos_token_id for each in tokenizers]
        if all(end is not None and end < size for end, size in zip(ends, sizes, strict=True)):
            in_target[ends[1]], in_draft[ends[0]] = (ends[0],), (ends[1],)
        #: Each of the target's tokens in the draft's.
        self.in_draft = in_draft

        ballots = defaultdict(list)
        for token, before, piece in draft.cuts(in_target, target):
            ballots[before].append((token, piece))
        #: By the text that is written already: the draft's tokens that go on, and their votes.
        self.ballots = dict(ballots)
        self.ballot = functools.cache(self._ballot)

        frequencies = _frequencies(target.texts)
        longer: dict[bytes, float] = defaultdict(float)
        #: The start of one of the target's tokens, up to the first byte after a cut.
        self.joins: set[bytes] = set()
        for token, before, _ in target.cuts(in_draft, draft):
            if before:
                longer[before] += frequencies[token]
                self.joins.add(target.texts[token][: len(before) + 1])
        own = dict(zip(target.texts, frequencies, strict=True))
        #: The chance that a text is only the start of one of the target's tokens.
        self.growth = {text: each / (each + own.get(text, 0)) for text, each in longer.items()}

    @staticmethod
    def of(tokenizers: TokenizerPair, sizes: tuple[int, int]) -> "Dictionary":
        target, draft = tokenizers
        state = weakref.ref(target), sizes, [added_tokens(each) for each in tokenizers]
        return _DICTIONARY.get(draft, lambda: Dictionary(tokenizers, sizes), state)

    def joined(self, start: bytes, rest: bytes) -> int | None:
        """The target's first token of the two texts, if it runs on into the second."""
        if start + rest[:1] not in self.joins:
            return None
        tokens = self.target.spell(start + rest)
        # Until a token is whole, it may be spelled as several.
        is_longer = len(self.target.texts[tokens[0]]) > len(start) or start + rest in self.growth
        return tokens[0] if is_longer else None

    def _ballot(self, written: bytes, device: torch.device) -> Tensor:
        return upload_ids(self.ballots[written], device).T.contiguous()


def _frequencies(texts: list[bytes]) -> list[float]:
    """Each token's frequency by Zipf's law, since vocabularies go from common to rare."""
    ranks = itertools.count(_FIRST_RANK)
    return [1 / (next(ranks) if len(text) > 1 else _RANK_OF_A_BYTE) for text in texts]


class _Path(NamedTuple):
    """One way in which the draft would go on."""

    #: Its last token, and the node that this follows.
    parent: int
    token: int
    #: All that it adds to the target's text.
    text: bytes
    vote: int
    probability: float


class TokenizerMapping(VocabularyMapping):
    def __init__(
        self,
        tokenizers: TokenizerPair,
        sizes: tuple[int, int],
        unseen: Collection[int] = (),
        branches: bool = True,
    ) -> None:
        """A draft that cannot read `branches` gets no tails, and does not read ahead."""
        super().__init__(*sizes, unseen)
        self._dictionary = Dictionary.of(tokenizers, sizes)
        self._target, self._draft = self._dictionary.target, self._dictionary.draft
        self._branches = branches
        self._blank = self._draft.spell(b" ") or (0,)

    def prompt(self, tokens: Sequence[int]) -> list[int]:
        seen, theirs = (t for t in tokens if t not in self._unseen), self._draft.tokenizer
        text = self._target.join(seen).decode(errors="replace")
        encoded = theirs.encode(text, add_special_tokens=False, verbose=False)
        if text.endswith("\n"):  # which does not end the text, as the tokenizer takes it to
            encoded[-1:] = self._draft.spell(self._draft.join(encoded[-1:]))
        # Some models need their start token, and none can go on after an end token.
        start = [token for token in theirs.encode("")[:1] if token == theirs.bos_token_id]
        return [min(token, self.draft_size - 1) for token in (*start, *(encoded or self._blank))]

    def extended(self, tail: Tokens, token: int) -> Tokens:
        own = self._dictionary.in_draft[token] or self._blank
        if not tail or self._draft.join(own) != self._target.texts[token]:  # as for an end token
            return tail + own
        return self._draft.spell(self._draft.join(tail + own))

    def split_tail(self, tokens: Tokens) -> tuple[Tokens, Tokens]:
        if self._branches:
            for start in range(max(len(tokens) - _LONGEST_TAIL, 0), len(tokens)):
                if (text := self._draft.join(tokens[start:])) and text in self._dictionary.ballots:
                    return tokens[:start], tokens[start:]
        return tokens, ()

    def predict(self, row: MappedRow, spot: Spot) -> Prediction:
        nodes = [spot.node, *row.tree.add_chain(spot.tail, spot.node)]
        yield nodes
        if nodes[-1] not in row.logits:
            return None
        votes, total, paths = yield from self._count_votes(row, nodes, spot.tail)
        last = self._target.texts[spot.last_token]
        moves: dict[int, float] = defaultdict(float)
        for path in list(paths):
            if self._dictionary.joined(last, path.text) not in (None, spot.last_token):
                # The target would have written that as a part of its last token.
                moves[path.vote] -= (lost := (1 - _SPLIT_BY_MISTAKE) * path.probability)
                total -= lost
                paths.remove(path)
        if self._branches:
            yield from self._read_ahead(row, paths, _WORTH_READING * total, moves)
        if moves:
            pairs = upload(torch.tensor(list(moves.items()), device="cpu"), votes.device)
            votes[pairs[:, 0].long()] += pairs[:, 1]
        return votes.div_(total or 1).clamp_(min=_FEWEST_VOTES).log_()

    def _count_votes(
        self, row: MappedRow, nodes: list[int], tail: Tokens
    ) -> Generator[Need, list[float], tuple[Tensor, float, list[_Path]]]:
        """The votes from along the tail and after it, their sum, and the likeliest voters."""
        votes = row.logits[nodes[0]].new_zeros(self.target_size)
        reached, counted, likeliest = votes.new_ones(()), [], []
        for at, node in enumerate(nodes):
            shares, written = row.logits[node].softmax(-1), self._draft.join(tail[at:])
            if written in self._dictionary.ballots:
                voters, choices = self._dictionary.ballot(written, votes.device)
                own = shares.index_select(0, voters).mul_(reached)
                votes.scatter_add_(0, choices, own)
                [best], _ = best_few(own[None], _FOLLOWED)
                counted += [(node, written)] * len(best)
                likeliest.append(_as_pairs(best, own[best]))
            if at < len(tail):
                reached = reached * shares[tail[at]]
        total, *numbers = yield torch.cat([votes.sum()[None], *likeliest])
        paths = []
        for (node, written), (place, probability) in zip(counted, _pairs(numbers), strict=True):
            token, vote = self._dictionary.ballots[written][place]
            text = self._draft.texts[token][len(written) :]
            paths.append(_Path(node, token, text, vote, probability))
        return votes, total, paths

    def _read_ahead(
        self, row: MappedRow, paths: list[_Path], least: float, moves: dict[int, float]
    ) -> Generator[Need, list[float], None]:
        """Move votes to the target's tokens that take several of the draft's."""
        growth = self._dictionary.growth
        while paths := [p for p in paths if p.probability * growth.get(p.text, 0) > least]:
            nodes = [row.tree.add(path.parent, path.token) for path in paths]
            yield nodes
            read = [each for each in zip(paths, nodes, strict=True) if each[1] in row.logits]
            if not read:
                return
            tokens, shares = best_few(torch.stack([row.logits[n] for _, n in read]), _FOLLOWED)
            followers = iter(_pairs((yield _as_pairs(tokens, shares))))
            paths = []
            for path, node in read:
                for token, share in itertools.islice(followers, tokens.shape[1]):
                    rest, probability = self._draft.texts[token], share * path.probability
                    if rest and (vote := self._dictionary.joined(path.text, rest)) is not None:
                        moves[path.vote] -= probability
                        moves[vote] += probability
                        paths.append(_Path(node, token, path.text + rest, vote, probability))


def _as_pairs(indices: Tensor, probabilities: Tensor) -> Tensor:
    """Indices are exact in fp32 up to 16 million, so one transfer carries both."""
    return torch.stack([indices.float(), probabilities], -1).flatten()


def _pairs(numbers: list[float]) -> list[tuple[int, float]]:
    return list(zip(map(int, numbers[::2]), numbers[1::2], strict=True))
