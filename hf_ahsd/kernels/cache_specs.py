"""What a model's layers keep of a text, as they declare it to a cache."""

from collections.abc import Sequence
from typing import NamedTuple


class KeyValues(NamedTuple):
    """The shape of what one attention layer keeps."""

    heads: int
    head_size: int
    #: How many of the latest tokens the layer sees, and so has to keep.
    window: int | None = None

    @property
    def numbers_per_token(self) -> int:
        return 2 * self.heads * self.head_size


class Recurrent(NamedTuple):
    """A convolution's latest inputs, and for the delta rule a matrix for each value head."""

    channels: int
    kernel_size: int
    key_heads: int = 0
    value_heads: int = 0
    key_size: int = 0
    value_size: int = 0
    #: Whether transformers keeps each matrix as [value size, key size], as it does for Mamba-2.
    has_values_first: bool = False

    @property
    def numbers_per_row(self) -> int:
        return self.channels * self.kernel_size + self.value_heads * self.key_size * self.value_size

    @property
    def numbers_per_guess(self) -> int:
        """The size of a guess's trace: the convolution's input, and its keys, deltas and decays."""
        heads = self.key_heads * self.key_size + self.value_heads * (self.value_size + 1)
        return self.channels + heads


class Features(NamedTuple):
    """The inputs of some layers, from which a draft head predicts."""

    layers: Sequence[int]
    hidden_size: int

    @property
    def numbers_per_token(self) -> int:
        return len(self.layers) * self.hidden_size
