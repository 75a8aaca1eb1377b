"""One answer while it is written: its text so far, where it stops, and its log-probabilities."""

from collections import deque
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_CONTEXT_TOKENS = 4  # some tokenizers drop the space at the start of a text


class Logprob(NamedTuple):
    token: str
    logprob: float


class Piece(NamedTuple):
    text: str
    #: For each new token: its own, and then those of the best tokens in its place.
    logprobs: list[list[Logprob]]


class Choice:
    def __init__(
        self,
        tokenizer: Any,
        context: Sequence[int],
        stops: Sequence[str],
        end_tokens: Collection[int],
        top_logprobs: int | None,
    ) -> None:
        """`context` is the text that the answer continues, if it is no new message."""
        self.has_stopped = False
        self.new_tokens = 0
        self.top_logprobs = top_logprobs
        self._tokenizer, self._stops, self._end_tokens = tokenizer, stops, end_tokens
        #: The latest tokens, of which the first `_shown` have been turned into text.
        self._window = list(context[-_CONTEXT_TOKENS:])
        self._shown = len(self._window)
        #: Text that may be the start of a stop string, and so has not been sent.
        self._held = ""
        #: The log-probabilities for the tokens that the engine has yet to hand over.
        self._scores: deque[Tensor] = deque()

    def note_scores(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """A logits processor, for a request that wants log-probabilities."""
        self._scores.append(scores[0].float().log_softmax(-1))
        return scores

    def add(self, token: int) -> Piece:
        self.new_tokens += 1
        if token in self._end_tokens:
            self.has_stopped = True
            return self.flush()
        self._window.append(token)
        logprobs = [] if self.top_logprobs is None else [self._logprobs(token)]
        return Piece(self._release(is_last=False), logprobs)

    def flush(self) -> Piece:
        return Piece(self._release(is_last=True), [])

    def _release(self, is_last: bool) -> str:
        text = self._held + self._new_text(is_last)
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self.has_stopped, self._held, self._window, self._shown = True, "", [], 0
            return text[: min(found)]
        starts = (
            at for at in range(len(text)) if any(s.startswith(text[at:]) for s in self._stops)
        )
        cut = len(text) if is_last else next(starts, len(text))
        self._held = text[cut:]
        return text[:cut]

    def _new_text(self, is_last: bool) -> str:
        text = self._decode(self._window)
        if text.endswith("\N{REPLACEMENT CHARACTER}") and not is_last:
            return ""  # the next token may complete the character
        new = text[len(self._decode(self._window[: self._shown])) :]
        if new:
            del self._window[: self._shown]
            self._shown = len(self._window)
        return new

    def _decode(self, tokens: list[int]) -> str:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(tokens, **options))

    def _logprobs(self, token: int) -> list[Logprob]:
        scores = self._scores.popleft()
        best = scores.topk(min(self.top_logprobs or 0, len(scores))).indices.tolist()
        values = scores[[token, *best]].clamp(min=-9999).tolist()  # JSON has no infinity
        return list(
            map(Logprob, (self._tokenizer.decode([each]) for each in (token, *best)), values)
        )


class Penalties:
    """OpenAI's frequency and presence penalties, which count only the answer's tokens."""

    stateless = True

    def __init__(self, start: int, frequency: float, presence: float) -> None:
        self._start, self._frequency, self._presence = start, frequency, presence

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        written = input_ids[:, self._start :]
        counts = torch.zeros_like(scores).scatter_add_(
            1, written, torch.ones_like(written).to(scores)
        )
        return scores - self._frequency * counts - self._presence * counts.sign()
