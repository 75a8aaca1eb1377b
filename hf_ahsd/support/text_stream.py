"""Text from tokens, piece by piece."""

import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from tokenizers import Tokenizer
from tokenizers.decoders import Decoder, DecodeStream
from tokenizers.models import WordLevel

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_CONTEXT_TOKENS = 4  # some tokenizers drop the space at the start of a text


class TextStream:
    """A character that spans tokens comes with the last of them."""

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        context: Sequence[int] = (),
        skips_special: bool = True,
    ) -> None:
        self._tokenizer = _as_backend(tokenizer, skips_special)
        self._stream = DecodeStream(list(context[-_CONTEXT_TOKENS:]))
        self._held: list[int] = []

    def add(self, token: int) -> str:
        self._held.append(token)
        try:
            text = self._stream.step(self._tokenizer, token)
        except Exception:  # a stray byte has spoilt the characters before it, which are sent
            text, self._stream = self.flush(), DecodeStream([token])
        if text:
            self._held.clear()
        return text or ""

    def flush(self) -> str:
        """What is left of a character that was never finished."""
        held, self._held = self._held, []
        if text := str(self._tokenizer.decode(held)) if held else "":
            self._stream = DecodeStream()
        return text


def token_texts(
    tokenizer: "PreTrainedTokenizerBase", tokens: Sequence[int], skips_special: bool
) -> Iterator[str]:
    """Each token's share of the text."""
    stream = TextStream(tokenizer, skips_special=skips_special)
    for count, token in enumerate(tokens, 1):
        yield stream.add(token) + (stream.flush() if count == len(tokens) else "")


class _OwnDecoder:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", skips_special: bool) -> None:
        options = {"skip_special_tokens": skips_special, "clean_up_tokenization_spaces": False}
        self._decode = functools.partial(tokenizer.decode, **options)

    def decode_chain(self, tokens: list[str]) -> list[str]:
        return [self._decode(list(map(int, tokens)))]


@functools.lru_cache(maxsize=4)
def _as_backend(tokenizer: "PreTrainedTokenizerBase", skips_special: bool) -> Tokenizer:
    """`DecodeStream` takes only this class, on which not every tokenizer is built."""
    backend = Tokenizer(WordLevel({str(token): token for token in range(len(tokenizer))}))
    backend.decoder = Decoder.custom(_OwnDecoder(tokenizer, skips_special))
    return backend
