"""The target's own log-probabilities, before any bias, penalty, grammar or temperature."""

import functools
import math
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import xgrammar
from torch import Tensor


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


class Recorder:
    """A logits processor that has to come first. Its records wait for their tokens."""

    def __init__(self, tokenizer: Any, top: int) -> None:
        self._bytes, self._top = _bytes_of_tokens(tokenizer), top
        self._waiting: deque[Tensor] = deque()

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        # Off the device, since the caller's thread reads it while the engine's goes on.
        self._waiting.append(scores[0].float().log_softmax(-1).cpu())
        return scores

    def entry(self, token: int) -> Entry:
        scores = self._waiting.popleft()
        tokens = [token, *scores.topk(min(self._top, len(scores))).indices.tolist()]
        values = scores[tokens].clamp(min=-9999).tolist()  # JSON has no infinity
        own, *best = map(self.logprob, tokens, values)
        return Entry(own, best)

    def logprob(self, token: int, value: float | None) -> Logprob:
        return Logprob(self._bytes[token] if token < len(self._bytes) else b"", value)


class Dictation:
    """A logits processor that has the model write a given text, so that it can be scored."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens = tokens

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        forced = torch.full_like(scores, -math.inf)
        forced[:, self._tokens[input_ids.shape[1]]] = 0
        return forced


@functools.lru_cache(maxsize=1)
def _bytes_of_tokens(tokenizer: Any) -> list[bytes]:
    return list(xgrammar.TokenizerInfo.from_huggingface(tokenizer).decoded_vocab)
