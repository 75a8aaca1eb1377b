"""Maps between the tokens of two tokenizers, through the text that they spell."""

import weakref
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from hf_ahsd.runner.mapped import VocabularyMapping

# A token is spelled after another, since many tokenizers treat the start of a text specially.
# What merges with the first of these does not merge with the second.
_ANCHORS = ("\n", "a")
_BROKEN_CHARACTER = "\N{REPLACEMENT CHARACTER}"

_spellings: weakref.WeakKeyDictionary[Any, weakref.WeakKeyDictionary[Any, Any]]
_spellings = weakref.WeakKeyDictionary()


class TokenizerMapping(VocabularyMapping):
    """A draft token votes for the target token with which its text begins.

    That makes the draft a distribution over the target's vocabulary, so trees, the gate and exact
    sampling work as they do with one tokenizer.
    """

    def __init__(
        self, tokenizers: tuple[Any, Any], sizes: tuple[int, int], unseen: Collection[int] = ()
    ) -> None:
        super().__init__(*sizes, unseen)
        self._target, self._draft = tokenizers
        self._to_draft = spellings(self._target, self._draft)
        self._blank = self._draft.encode(" ", add_special_tokens=False) or [0]
        votes = {
            token: pieces[0]
            for token, pieces in spellings(self._draft, self._target).items()
            if token < self.draft_size and pieces[0] < self.target_size
        }
        self._voters, self._votes = torch.tensor(list(votes.items()), device="cpu").unbind(1)

    def prompt(self, tokens: Sequence[int]) -> list[int]:
        text = self._target.decode([token for token in tokens if token not in self._unseen])
        encoded = self._draft.encode(text, add_special_tokens=False, verbose=False) or self._blank
        # Some models need their start token, and none can go on after an end token.
        start = [t for t in self._draft.encode("")[:1] if t == self._draft.bos_token_id]
        return [min(token, self.draft_size - 1) for token in start + encoded]

    def token(self, token: int) -> list[int]:
        return [min(each, self.draft_size - 1) for each in self._to_draft.get(token, self._blank)]

    def logits(self, logits: Tensor) -> Tensor:
        self._voters, self._votes = (each.to(logits.device) for each in (self._voters, self._votes))
        shares = logits.softmax(-1)[:, self._voters]
        totals = shares.new_zeros(len(logits), self.target_size)
        return totals.index_add_(1, self._votes, shares).log_()


def spellings(source: Any, destination: Any) -> dict[int, list[int]]:
    """Each token of one tokenizer in those of another, where it can be spelled. Made once."""
    known = _spellings.setdefault(source, weakref.WeakKeyDictionary())
    sizes = len(source), len(destination)  # tokens may have been added since
    if known.get(destination, (None,))[0] != sizes:
        known[destination] = sizes, _spell_vocabulary(source, destination)
    return known[destination][1]


def _spell_vocabulary(source: Any, destination: Any) -> dict[int, list[int]]:
    names, theirs = source.get_vocab(), destination.get_vocab()
    found = {token: [theirs[name]] for name, token in names.items() if name in theirs}
    if None not in (source.eos_token_id, destination.eos_token_id):
        found[source.eos_token_id] = [destination.eos_token_id]
    for anchor in _ANCHORS:
        if missing := sorted(set(names.values()) - found.keys()):
            found.update(_spell_after(anchor, missing, source, destination))
    return found


def _spell_after(
    anchor: str, tokens: list[int], source: Any, destination: Any
) -> Iterable[tuple[int, list[int]]]:
    ours, theirs = (each.encode(anchor, add_special_tokens=False) for each in (source, destination))
    before = source.decode(ours)
    texts = source.batch_decode([[*ours, token] for token in tokens])
    texts = [anchor + text.removeprefix(before) for text in texts]
    encoded = destination(texts, add_special_tokens=False)["input_ids"]
    for token, text, pieces in zip(tokens, texts, encoded, strict=True):
        is_apart = len(pieces) > len(theirs) and pieces[: len(theirs)] == theirs
        if is_apart and _BROKEN_CHARACTER not in text:
            yield token, pieces[len(theirs) :]
