"""How much memory the keys and values of some rows take."""

import bisect
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from transformers import PreTrainedModel

from hf_ahsd.executor.compiled.cache import SPARE_CELLS
from hf_ahsd.executor.compiled.shapes import padded_rows, padded_span
from hf_ahsd.executor.kv.prefixes import PrefixCache
from hf_ahsd.executor.model.info import model_info
from hf_ahsd.kernels.cache import BLOCK_CELLS, SCALE_BYTES


class Kept(NamedTuple):
    """What some layers keep of a text."""

    bytes_per_token: int
    #: None unless they have a window.
    most_tokens: int | None = None
    #: Whether all rows take as much as the longest.
    is_padded: bool = False


class Demand(NamedTuple):
    """A row's claim on the cache."""

    tokens: int
    keeps_all_states: bool = False


@dataclass(frozen=True)
class Footprint:
    """Memory for the keys and values of a target and its draft."""

    layers: Sequence[Kept]
    #: Cells that a round may fill beyond a row's text.
    lookahead: int
    #: Up to this length, layers with a window keep the whole text.
    keeps_all_up_to: int = 0
    #: For recurrent layers, however long the text is.
    bytes_per_row: int = 0
    #: For compiled passes, whose buffers are padded and keep every token: the most rows.
    pinned_slots: int | None = None

    def bytes(self, demands: Iterable[Demand]) -> int:
        demands = list(demands)
        total = len(demands) * self.bytes_per_row
        if self.pinned_slots is not None and demands:
            span = padded_span(max(demand.tokens for demand in demands) + self.lookahead)
            padded = padded_rows(len(demands), self.pinned_slots) * (span + SPARE_CELLS)
            return total + padded * sum(layer.bytes_per_token for layer in self.layers)
        for layer in self.layers:
            cells = [self._cells(layer, demand) for demand in demands]
            used = len(cells) * max(cells, default=0) if layer.is_padded else sum(cells)
            total += used * layer.bytes_per_token
        return total

    def new_tokens_within(self, limit: int, lengths: Sequence[int], most: int) -> int:
        """How many tokens, up to `most`, rows of these lengths can write within `limit` bytes."""

        def needed(ahead: int) -> int:
            return self.bytes(Demand(length + ahead) for length in lengths)

        return min(max(bisect.bisect(range(most), limit, key=needed), 1), most)

    def _cells(self, layer: Kept, demand: Demand) -> int:
        if layer.most_tokens is None or demand.keeps_all_states:
            return demand.tokens + self.lookahead
        return min(demand.tokens, layer.most_tokens + self.keeps_all_up_to) + self.lookahead


def kept_by(model: PreTrainedModel, in_core: bool, is_int8: bool, chunk_size: int) -> list[Kept]:
    """What a model's attention layers keep, with one entry for each size of window."""
    itemsize = 2 if in_core and is_int8 else model.dtype.itemsize
    by_window: Counter[int | None] = Counter()
    for layer in model_info(model).key_values:
        scales = layer.heads * SCALE_BYTES if in_core else 0
        by_window[layer.window] += layer.numbers_per_token * itemsize + scales

    def most_tokens(window: int) -> int:
        """What has left the window is dropped between passes, and only in larger pieces."""
        return window + chunk_size + max(window // 4, BLOCK_CELLS)

    return [
        Kept(size, window and most_tokens(window), is_padded=not in_core)
        for window, size in by_window.items()
    ]


def recurrent_bytes(
    model: PreTrainedModel, max_block: int, prefix_cache: PrefixCache | None
) -> int:
    """A row's recurrent state, its usual checkpoints, and the traces of its guesses, in fp32."""
    states = 2  # its own, and the one that it started from
    if prefix_cache is not None:  # those near the prompt's end, and one where it parts from others
        states += len(prefix_cache.checkpoint_offsets) + 1
    return 4 * sum(
        states * layer.numbers_per_row + max_block * layer.numbers_per_guess
        for layer in model_info(model).recurrent
    )
