"""A vocabulary as strings of bytes, which is what any two tokenizers have in common."""

import contextlib
import copy
import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

from hf_ahsd.support.tokens import added_tokens

Tokens = tuple[int, ...]

# Many tokenizers treat the start of a text specially, so a text is also tried after another.
# What merges with a line break does not merge with a letter.
_ANCHORS = ("", "\n", "a")
_REMEMBERED_TEXTS = 2**16
_BROKEN_CHARACTER = "\N{REPLACEMENT CHARACTER}"
_BYTE_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")


class Cut(NamedTuple):
    """A place inside a token at which another tokenizer starts a new one."""

    token: int
    #: The token's bytes up to that place.
    before: bytes
    #: The other tokenizer's token that starts there.
    piece: int


class Speller:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, size: int) -> None:
        """`size` is the model's vocabulary, which may be larger or smaller than the tokenizer's."""
        self.tokenizer = copy.deepcopy(tokenizer)  # the caller may use its own in another thread
        found = {token: text for token, text in _token_bytes(self.tokenizer) if token < size}
        #: Each token's bytes. Those that only pad the vocabulary have none.
        self.texts = [found.get(token, b"") for token in range(size)]
        self._tokens = {text: token for token, text in found.items() if text}
        self._longest = max(map(len, self._tokens))
        self.spell = functools.lru_cache(_REMEMBERED_TEXTS)(lambda text: self.spell_all([text])[0])

    def join(self, tokens: Iterable[int]) -> bytes:
        return b"".join([self.texts[token] for token in tokens if token < len(self.texts)])

    def spell_all(self, texts: Sequence[bytes]) -> list[Tokens]:
        """The tokens of each text, as they would be in the middle of a longer one."""
        # A run of line breaks may be one token at the end of a text, and several before a word.
        found = dict(self._spell_between("", [t for t in texts if t.endswith(b"\n")], "a"))
        found = {text: (self._tokens[text],) for text in texts if text in self._tokens} | found
        for anchor in _ANCHORS:
            found.update(self._spell_between(anchor, [t for t in texts if t and t not in found]))
        return [found.get(text) or self._longest_matches(text) for text in texts]

    def cuts(self, spellings: Sequence[Tokens], other: "Speller") -> Iterator[Cut]:
        """`spellings` has each of our tokens in the other's."""
        for token, pieces in enumerate(spellings):
            length = 0
            for piece in pieces:
                yield Cut(token, self.texts[token][:length], piece)
                length += len(other.texts[piece])

    def _spell_between(
        self, before: str, texts: list[bytes], after: str = ""
    ) -> Iterator[tuple[bytes, Tokens]]:
        """Each text that the tokenizer keeps apart from what stands around it, with its tokens."""
        whole = {}
        for text in texts:
            with contextlib.suppress(UnicodeDecodeError):
                whole[text] = before + text.decode() + after
        if not whole:
            return
        options = {"add_special_tokens": False, "return_attention_mask": False}
        encoded = self.tokenizer(list(whole.values()), **options)["input_ids"]
        for text, tokens in zip(whole, encoded, strict=True):
            start = end = len(tokens) - bool(after)
            spelled = b""
            while start > 0 and len(spelled) < len(text):
                start -= 1
                spelled = self.join(tokens[start : start + 1]) + spelled
            is_apart = spelled == text and self.join(tokens[end:]) == after.encode()
            if is_apart and max(tokens) < len(self.texts):
                yield text, tuple(tokens[start:end])

    def _longest_matches(self, text: bytes) -> Tokens:
        """Tokens for a part of a character, which no tokenizer takes.

        Unknown bytes are left out.
        """
        tokens = []
        while text:
            lengths = range(min(len(text), self._longest), 0, -1)
            length = next((each for each in lengths if text[:each] in self._tokens), 0)
            if length:
                tokens.append(self._tokens[text[:length]])
            text = text[length or 1 :]
        return tuple(tokens)


def _token_bytes(tokenizer: PreTrainedTokenizerBase) -> Iterator[tuple[int, bytes]]:
    """Each token's bytes. Of two with the same, the one that the tokenizer writes comes last."""
    names = dict(sorted((token, name) for name, token in tokenizer.get_vocab().items()))
    added = {token: names.pop(token) for token in added_tokens(tokenizer).values()}
    decoder = getattr(getattr(tokenizer, "backend_tokenizer", None), "decoder", None)
    if type(decoder).__name__ == "ByteLevel":
        alphabet = {ord(letter): byte for byte, letter in bytes_to_unicode().items()}
        for token, name in names.items():
            yield token, name.translate(alphabet).encode("latin-1", "ignore")
    else:
        for token, name in list(names.items()):
            if lone_byte := _BYTE_FALLBACK.fullmatch(name):
                yield token, bytes.fromhex(lone_byte[1])
                del names[token]
        anchor = tokenizer.encode("a", add_special_tokens=False)
        texts = [anchor, *([*anchor, token] for token in names)]
        plainly = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        before, *decoded = tokenizer.batch_decode(texts, **plainly)
        for token, text in zip(names, decoded, strict=True):
            if _BROKEN_CHARACTER not in text:
                yield token, text.removeprefix(before).encode()
    for token, name in added.items():
        yield token, name.encode()
