"""Runs a head that guesses one token further with each pass, as EAGLE-3 and MTP heads do."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from hf_ahsd.drafts.heads.forward import HeadForward
from hf_ahsd.executor.compiled.compiler import Compiler
from hf_ahsd.executor.compiled.forward import CompiledForward
from hf_ahsd.executor.forward.attention import attend
from hf_ahsd.executor.forward.batch import ForwardBatch
from hf_ahsd.executor.kv.dense import DenseCache, Part
from hf_ahsd.executor.kv.layout import Line
from hf_ahsd.executor.runners.base import ForwardRequest, PrefillChunk, Texts
from hf_ahsd.executor.runners.slots import SlotRunner

_OUTPUTS = Part("outputs")  # which a node's children read


class HeadRunner(SlotRunner):
    """Its texts begin where the target's features do."""

    follows_target = True
    reads_chains = False

    def __init__(self, forward: HeadForward, slots: int, compiler: Compiler | None = None) -> None:
        compiled = compiler and CompiledForward(forward, forward.head, compiler)
        super().__init__(compiled or forward, slots)
        self.head_forward = forward

    def length(self, row: Hashable) -> int:
        read = self._cached_length(row)
        return read and read + self._first_token(row)

    def backlog(self, row: Hashable, text: Sequence[int]) -> int:
        return max(len(text) - self._first_token(row) - 1 - self._cached_length(row), 0)

    def prefill(self, chunks: Sequence[PrefillChunk]) -> None:
        super().prefill([each._replace(text=self._own(each.row, each.text)) for each in chunks])

    def forward(self, requests: Sequence[ForwardRequest]) -> list[Tensor]:
        for each in requests:
            self.head_forward.token_products.follow(each.row, each.text)
        own = [each._replace(text=self._own(each.row, each.text)) for each in requests]
        return super().forward(own)

    def commit_accepted(self, texts: Texts) -> None:
        """Drops every guess. Accepted tokens are read again, now with the target's own features."""
        for row, text in texts:
            if self._cached_length(row):
                self.cache.slot(row).guesses.clear()
                super().commit_accepted([(row, self._own(row, text))])

    def release(self, row: Hashable) -> None:
        self.head_forward.token_products.release(row)
        super().release(row)

    def _own(self, row: Hashable, text: Sequence[int]) -> Sequence[int]:
        return text[self._first_token(row) :]

    def _first_token(self, row: Hashable) -> int:
        """Its position p pairs the target's features at p with the token at p + 1."""
        return self.head_forward.features.first_feature(row) + 1


class SteppedForward(HeadForward):
    """A guess's input is its parent's output, and a committed token's is the target's features."""

    def run_batch(self, batch: ForwardBatch, cache: DenseCache, outputs: int) -> Tensor:
        assert batch.states is not None
        head, at, dtype = self.head, batch.placement, batch.states.dtype
        windows = head.windows
        masks = {w: batch.mask(dtype, w) if batch.needs_mask(w) else None for w in set(windows)}

        def attend_in_slots(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            keys = cache.store(Part("keys", layer), keys, at)
            values = cache.store(Part("values", layer), values, at)
            return attend(queries, keys, values, masks[windows[layer]], at.runs)

        hidden = head(self.embed(batch.tokens), batch.states, batch.positions, attend_in_slots)
        cache.store(_OUTPUTS, hidden[:, None], at)
        return head.normed(hidden[:, -outputs:])

    def by_line(self, results: Tensor, lines: Sequence[Line]) -> list[Tensor]:
        if outputs := max(line.outputs for line in lines):
            results = self.logits(results[:, -outputs:], [line.slot.row for line in lines])
        return super().by_line(results, lines)

    def states_for(self, lines: Sequence[Line], cache: DenseCache) -> list[Tensor]:
        """They are put together from views, which takes no upload."""
        states = []
        for (slot, places, _), own in zip(lines, self.fused_features(lines), strict=True):
            pieces = [own]
            for place in places[len(own) :]:
                # The last flag before its own is its parent's. With none, that is the text's end.
                parent = place.trunk_end + place.ancestry[:-1].rfind(1)
                pieces.append(cache.buffers[_OUTPUTS][slot.index, 0, parent : parent + 1])
            states.append(torch.cat(pieces))
        return states
