"""Log-probabilities in the protocol's terms, which give each token as its bytes."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from hf_ahsd.executor.logprobs import TokenLogprob

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_LOWEST = -9999.0  # JSON has no infinity


class Logprob(NamedTuple):
    bytes: bytes
    #: None for a prompt's first token, which follows nothing.
    logprob: float | None

    @property
    def token(self) -> str:
        """Part of a character is written as OpenAI writes it."""
        try:
            return self.bytes.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.bytes)


class Entry(NamedTuple):
    """One token of a text."""

    own: Logprob
    #: The best tokens in its place.
    best: Sequence[Logprob] = ()
    #: The characters before it.
    offset: int = 0


def entry_for(
    tokenizer: "PreTrainedTokenizerBase", token: int, logprob: TokenLogprob | None
) -> Entry:
    """A token's entry. With no `logprob`, it is a prompt's first token."""
    spellings = _bytes_of_tokens(tokenizer)

    def described(id: int, value: float | None) -> Logprob:
        spelling = spellings[id] if id < len(spellings) else b""
        return Logprob(spelling, None if value is None else max(value, _LOWEST))

    if logprob is None:
        return Entry(described(token, None))
    return Entry(described(token, logprob.value), [described(*each) for each in logprob.best])


@functools.lru_cache(maxsize=1)
def _bytes_of_tokens(tokenizer: "PreTrainedTokenizerBase") -> list[bytes]:
    import xgrammar  # the terminal chat asks for no log-probabilities, and runs without it

    return list(xgrammar.TokenizerInfo.from_huggingface(tokenizer).decoded_vocab)
