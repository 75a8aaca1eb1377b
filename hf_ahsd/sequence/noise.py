"""The randomness of one row's samples, which draft and target share."""

from typing import Any

import torch
from torch import Tensor


class GumbelNoise:
    """A vector for each position, drawn once and in order, so that no draft changes a sample."""

    def __init__(self) -> None:
        #: The first position whose noise has had no say in any decision.
        self.unseen_from = 0
        self._by_position: dict[int, Tensor] = {}
        self._next = 0

    def at(self, position: int, committed: int, like: Tensor, stream: Any) -> Tensor:
        """`committed` is the length of the text, before which no position is asked for again."""
        self._next = max(self._next, committed)
        if position >= self._next:
            self._by_position = {at: v for at, v in self._by_position.items() if at >= committed}
        while position >= self._next:
            # A draw of 0 would make its token certain, even if the scores forbid it.
            waits = torch.empty_like(like).exponential_(generator=stream).clamp_(min=1e-30)
            self._by_position[self._next] = waits.log_().neg_()
            self._next += 1
        return self._by_position[position]

    def mark_seen(self) -> None:
        self.unseen_from = self._next
