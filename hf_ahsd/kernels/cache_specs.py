"""What a model's layers keep of each token, as they declare it to a cache."""

from collections.abc import Sequence
from typing import NamedTuple


class KeyValues(NamedTuple):
    """Of one attention layer."""

    heads: int
    head_size: int
    #: How many of the latest tokens the layer sees, and so has to keep.
    window: int | None = None

    @property
    def numbers_per_token(self) -> int:
        return 2 * self.heads * self.head_size


class Features(NamedTuple):
    """The inputs of some layers, from which a draft head predicts."""

    layers: Sequence[int]
    hidden_size: int

    @property
    def numbers_per_token(self) -> int:
        return len(self.layers) * self.hidden_size
