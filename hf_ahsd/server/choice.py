"""One answer while it is written: its text so far, where it stops, and its log-probabilities."""

from collections import deque
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_ahsd.support.text_stream import TextStream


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
        self._stream = TextStream(tokenizer, context)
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
        logprobs = [] if self.top_logprobs is None else [self._logprobs(token)]
        return Piece(self._release(self._stream.add(token), is_last=False), logprobs)

    def flush(self) -> Piece:
        return Piece(self._release(self._stream.flush(), is_last=True), [])

    def _release(self, new: str, is_last: bool) -> str:
        text = self._held + new
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self.has_stopped, self._held = True, ""
            return text[: min(found)]
        starts = (
            at for at in range(len(text)) if any(s.startswith(text[at:]) for s in self._stops)
        )
        cut = len(text) if is_last else next(starts, len(text))
        self._held = text[cut:]
        return text[:cut]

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
