"""Runs the backbone of a block head. Its cache holds only the context, and never a block."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from hf_ahsd.drafts.heads.forward import HeadForward
from hf_ahsd.drafts.heads.runner import HeadRunner
from hf_ahsd.executor.forward.attention import attend
from hf_ahsd.executor.forward.batch import ForwardBatch
from hf_ahsd.executor.kv.dense import DenseCache, Part
from hf_ahsd.executor.kv.layout import Entry, Line
from hf_ahsd.executor.runners.base import ForwardRequest
from hf_ahsd.executor.tree import DraftTree


class BlockRunner(HeadRunner):
    def forward(self, requests: Sequence[ForwardRequest]) -> list[Tensor]:
        """The states of each row's block, [slots, hidden], and not yet its logits."""
        config, entries = self.head_forward.head.config, []
        for row, text, *_ in requests:
            self.head_forward.token_products.follow(row, text)
            slot, (*context, anchor) = self.cache.slot(row), self._own(row, text)
            slot.tree = DraftTree()
            block = slot.tree.add_chain([anchor, *[config.mask_token] * (config.block_size - 1)])
            entries.append(Entry(slot, context[slot.length :], block, outputs=len(block)))
        states = self._run(entries)
        for entry in entries:
            entry.slot.guesses.clear()
        return states

    def _first_token(self, row: Hashable) -> int:
        return self.head_forward.features.first_feature(row)


class BlockForward(HeadForward):
    """A pass has each row's new context, and then its block. A prompt's pass has no block."""

    @property
    def block_size(self) -> int:  # type: ignore[override]
        return int(self.head.config.block_size)

    def states_for(self, lines: Sequence[Line], cache: DenseCache) -> list[Tensor]:
        return list(self.fused_features(lines))

    def run_batch(self, batch: ForwardBatch, cache: DenseCache, outputs: int) -> Tensor:
        head, at, context = self.head, batch.placement, batch.states
        assert context is not None

        def store(layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
            keys = cache.store(Part("keys", layer), keys, at)
            return keys, cache.store(Part("values", layer), values, at)

        if context.shape[1] == batch.tokens.shape[1]:
            for layer, (keys, values) in enumerate(head.read(context, batch.positions)):
                store(layer, keys, values)
            return context[:, -outputs:]

        kinds = list(zip(head.windows, head.config.causal_layers, strict=True))
        slots = batch.positions[:, -outputs:]
        masks = {kind: self._mask(slots, at.span, *kind) for kind in set(kinds)}

        def attend_in_slots(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            return attend(queries, *store(layer, keys, values), masks[kinds[layer]], at.runs)

        block = self.embed(batch.tokens[:, -outputs:])
        return head(block, context, batch.positions, attend_in_slots)

    def _mask(self, slots: Tensor, span: int, window: int | None, is_causal: bool) -> Tensor:
        """[rows, 1, slots, span], from the positions of the slots, which are their cells too."""
        cells, own = torch.arange(span, device=slots.device), slots[..., None]
        anchor, last = own[:, :1], own[:, -1:]
        visible = cells <= (own if is_causal else last.expand_as(own))
        if window is not None and self.head.config.window_ends_at_anchor:
            visible &= cells >= anchor - window
        elif window is not None:
            visible &= (cells - own).abs() < window
        dtype = self.head.dtype
        mask = torch.zeros(visible.shape, dtype=dtype, device=slots.device)
        return mask.masked_fill_(~visible, torch.finfo(dtype).min)[:, None]
