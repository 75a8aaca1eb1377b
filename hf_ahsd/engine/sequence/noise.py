"""The randomness of one row's samples, which draft and target share."""

import torch
from torch import Tensor

_MANY_TOKENS = 1024


class GumbelNoise:
    """A vector for each position, drawn once and in order, so that no draft changes a sample.

    It is minus the log of each token's waiting time in a race, which the sample wins.
    """

    def __init__(self, stream: torch.Generator) -> None:
        self._stream = stream
        self._by_position: dict[int, Tensor] = {}
        self._next = 0

    def at(self, position: int, committed: int, like: Tensor) -> Tensor:
        """`committed` is the length of the text, before which no position is asked for again."""
        self._next = max(self._next, committed)
        if position >= self._next:
            self._by_position = {at: v for at, v in self._by_position.items() if at >= committed}
        while position >= self._next:
            self._by_position[self._next] = _as_noise(self._waits(like))
            self._next += 1
        return self._by_position[position]

    def draw_again(self, committed: int) -> None:
        """Forget the noise past the text."""
        self._by_position, self._next = {}, committed

    def explain(self, token: int, probabilities: Tensor) -> None:
        """Draw the next position's noise, given that the token was its sample of this distribution.

        If it was a fair sample, the noise is as random as any other.
        """
        waits = self._waits(probabilities)
        finish = waits[token].clone()  # the time at which the race was won
        waits[token] *= 0
        self._by_position[self._next] = _as_noise(waits + finish * probabilities)
        self._next += 1

    def _waits(self, like: Tensor) -> Tensor:
        if not like.is_cpu or len(like) < _MANY_TOKENS:
            return torch.empty_like(like).exponential_(generator=self._stream)
        # The same numbers in half the time, since torch takes their logarithms one by one.
        uniform = torch.empty_like(like, dtype=torch.float64).uniform_(generator=self._stream)
        return uniform.neg_().log1p_().to(like.dtype).neg_()


def _as_noise(waits: Tensor) -> Tensor:
    # A wait of 0 would make its token certain, even if the scores forbid it.
    return waits.clamp_(min=1e-30).log_().neg_()
