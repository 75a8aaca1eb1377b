"""Runs a head that guesses one token further with each pass, as EAGLE-3 and MTP heads do."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from hf_ahsd.drafts.heads.forward import HeadForward
from hf_ahsd.executor.forward.attention import attend
from hf_ahsd.executor.forward.batch import ForwardBatch
from hf_ahsd.executor.kv.dense import DenseCache, Part
from hf_ahsd.executor.kv.layout import Line
from hf_ahsd.executor.runners.base import ForwardRequest, PrefillChunk, Texts
from hf_ahsd.executor.runners.slots import SlotRunner

_OUTPUTS = Part("outputs")  # which a node's children read


class HeadRunner(SlotRunner):
    """Its texts begin where the target's features do."""

    model: HeadForward
    follows_target = True
    reads_chains = False

    def length(self, row: Hashable) -> int:
        read = self._cached_length(row)
        return read and read + self._first_token(row)

    def backlog(self, row: Hashable, text: Sequence[int]) -> int:
        return max(len(text) - self._first_token(row) - 1 - self._cached_length(row), 0)

    def prefill(self, chunks: Sequence[PrefillChunk]) -> None:
        super().prefill([each._replace(text=self._own(each.row, each.text)) for each in chunks])

    def forward(self, requests: Sequence[ForwardRequest]) -> list[Tensor]:
        for each in requests:
            self.model.token_products.follow(each.row, each.text)
        own = [each._replace(text=self._own(each.row, each.text)) for each in requests]
        return super().forward(own)

    def commit_accepted(self, texts: Texts) -> None:
        """Drops every guess. Accepted tokens are read again, now with the target's own features."""
        for row, text in texts:
            if self._cached_length(row):
                self.cache.slot(row).guesses.clear()
                super().commit_accepted([(row, self._own(row, text))])

    def release(self, row: Hashable) -> None:
        self.model.token_products.release(row)
        super().release(row)

    def _own(self, row: Hashable, text: Sequence[int]) -> Sequence[int]:
        return text[self._first_token(row) :]

    def _first_token(self, row: Hashable) -> int:
        """Its position p pairs the target's features at p with the token at p + 1."""
        return self.model.features.first_feature(row) + 1


class SteppedForward(HeadForward):
    """A guess's input is its parent's output, and a committed token's is the target's features."""

    _inputs: Tensor
    #: The rows of the pass, unless it gives no logits.
    _rows: list[Hashable]

    def __call__(self, lines: Sequence[Line], cache: DenseCache) -> Sequence[Tensor]:
        self._rows = [line.slot.row for line in lines if line.outputs]
        with self.products(sum(len(line.places) for line in lines)):
            self._inputs = self._hidden_inputs(lines, cache)
            return super().__call__(lines, cache)

    def run_batch(self, batch: ForwardBatch, cache: DenseCache, outputs: int) -> Tensor:
        head, at, dtype = self.head, batch.placement, self._inputs.dtype
        windows = head.windows
        masks = {w: batch.mask(dtype, w) if batch.needs_mask(w) else None for w in set(windows)}

        def attend_in_slots(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            keys = cache.store(Part("keys", layer), keys, at)
            values = cache.store(Part("values", layer), values, at)
            return attend(queries, keys, values, masks[windows[layer]], at.runs)

        hidden = head(self.embed(batch.tokens), self._inputs, batch.positions, attend_in_slots)
        cache.store(_OUTPUTS, hidden[:, None], at)
        states = head.normed(hidden[:, -outputs:])
        return self.logits(states, self._rows) if self._rows else states

    def _hidden_inputs(self, lines: Sequence[Line], cache: DenseCache) -> Tensor:
        """[rows, width, hidden], put together from views, which takes no upload."""
        fused = self.fused_features(lines)
        width = max(len(line.places) for line in lines)
        padding = fused[0].new_zeros(width, fused[0].shape[1])
        pieces: list[Tensor] = []
        for (slot, places, _), own in zip(lines, fused, strict=True):
            pieces += padding[: width - len(places)], own
            for place in places[len(own) :]:
                # The last flag before its own is its parent's. With none, that is the text's end.
                parent = place.trunk_end + place.ancestry[:-1].rfind(1)
                pieces.append(cache.buffers[_OUTPUTS][slot.index, 0, parent : parent + 1])
        return torch.cat(pieces).view(len(lines), width, -1)
