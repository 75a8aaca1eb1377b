"""Runs a draft head on the hidden states that the target's own passes have left in its cache."""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

from hf_ahsd.drafts.forward import kept_int8_copy
from hf_ahsd.executor.costs import PassMethod
from hf_ahsd.executor.forward.attention import attend
from hf_ahsd.executor.forward.batch import ForwardBatch, PaddedForward
from hf_ahsd.executor.kv.cache import KVCache
from hf_ahsd.executor.kv.dense import DenseCache, Part
from hf_ahsd.executor.kv.layout import Line
from hf_ahsd.executor.model.info import model_info
from hf_ahsd.executor.prompt import input_device
from hf_ahsd.executor.runners.base import ForwardRequest, PrefillChunk, Texts
from hf_ahsd.executor.runners.slots import SlotRunner
from hf_ahsd.kernels.timings.float_products import faster_products

_OUTPUTS = Part("outputs")  # which a node's children read


class HeadRunner(SlotRunner):
    """The head's position p pairs the target's features at p with the token at p + 1."""

    follows_target = True
    reads_chains = False

    def __init__(
        self,
        head: PreTrainedModel,
        method: PassMethod,
        model: PreTrainedModel,
        target: SlotRunner,
        slots: int,
    ) -> None:
        self._target = target.cache
        super().__init__(_HeadForward(head, method, model, self._target), slots)

    def length(self, row: Hashable) -> int:
        read = self._cached_length(row)
        return read and read + self._first_token(row)

    def backlog(self, row: Hashable, text: Sequence[int]) -> int:
        return max(len(text) - self._first_token(row) - 1 - self._cached_length(row), 0)

    def prefill(self, chunks: Sequence[PrefillChunk]) -> None:
        super().prefill([each._replace(text=self._own(each.row, each.text)) for each in chunks])

    def forward(self, requests: Sequence[ForwardRequest]) -> list[Tensor]:
        own = [each._replace(text=self._own(each.row, each.text)) for each in requests]
        return super().forward(own)

    def commit_accepted(self, texts: Texts) -> None:
        """Drops every guess. Accepted tokens are read again, now with the target's own features."""
        for row, text in texts:
            if self._cached_length(row):
                self.cache.slot(row).guesses.clear()
                super().commit_accepted([(row, self._own(row, text))])

    def _own(self, row: Hashable, text: Sequence[int]) -> Sequence[int]:
        return text[self._first_token(row) :]

    def _first_token(self, row: Hashable) -> int:
        return int(self._target.slot(row).first_feature) + 1


class _HeadForward(PaddedForward):
    def __init__(
        self,
        head: PreTrainedModel,
        method: PassMethod,
        model: PreTrainedModel,
        target: KVCache[Any],
    ) -> None:
        self.device = head.device
        self._original, self._method, self._target = head, method, target
        self._vocabulary = model_info(model).vocabulary
        self._table = (head.embed_tokens or model.get_input_embeddings()).weight.detach()
        self._model = model
        kinds = getattr(head.config, "layer_types", None) or [None] * len(head.layers)
        self._windows = [
            head.config.sliding_window if k == "sliding_attention" else None for k in kinds
        ]
        self._inputs: Tensor

    @functools.cached_property
    def _head(self) -> Any:
        return kept_int8_copy(self._original) if self._method.int8_copy else self._original

    @functools.cached_property
    def _products(self) -> Any:
        return faster_products(self._head)

    @functools.cached_property
    def _targets_products(self) -> Any:
        return faster_products(self._model)

    @functools.cached_property
    def _token_ids(self) -> Tensor:
        offsets = self._original.d2t
        return offsets + torch.arange(len(offsets), device=self.device)

    def __call__(self, lines: Sequence[Line], cache: DenseCache) -> Sequence[Tensor]:
        with self._products(sum(len(line.places) for line in lines)):
            self._inputs = self._hidden_inputs(lines, cache)
            return super().__call__(lines, cache)

    def run_batch(self, batch: ForwardBatch, cache: DenseCache, outputs: int) -> Tensor:
        head, at, dtype = self._head, batch.placement, self._inputs.dtype
        masks = {
            w: batch.mask(dtype, w) if batch.needs_mask(w) else None for w in set(self._windows)
        }

        def attend_in_slots(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            keys = cache.store(Part("keys", layer), keys, at)
            values = cache.store(Part("values", layer), values, at)
            return attend(queries, keys, values, masks[self._windows[layer]], at.runs)

        tokens = batch.tokens.to(self._table.device).clamp(max=len(self._table) - 1)
        embeddings = functional.embedding(tokens, self._table).to(self._inputs)
        hidden = head(embeddings, self._inputs, batch.positions, attend_in_slots)
        cache.store(_OUTPUTS, hidden[:, None], at)
        return self._logits(head.normed(hidden[:, -outputs:]))

    def _logits(self, states: Tensor) -> Tensor:
        if self._head.lm_head is None:
            theirs = states.to(input_device(self._model), self._model.dtype)
            with self._targets_products(states.shape[:2].numel()):
                return self._model.get_output_embeddings()(theirs).to(self.device)
        own = self._head.lm_head(states)
        logits = own.new_full((*own.shape[:2], self._vocabulary), -math.inf)
        return logits.index_copy_(2, self._token_ids, own)

    def _hidden_inputs(self, lines: Sequence[Line], cache: DenseCache) -> Tensor:
        """[rows, width, hidden], put together from views, which takes no upload."""
        features, counts = [], []
        for slot, places, _ in lines:
            start = self._target.slot(slot.row).first_feature + places[0].position
            counts.append(sum(not place.ancestry for place in places))
            features += self._target.read_features(slot.row, start, start + counts[-1])
        fused = self._head.fuse(torch.cat(features).to(self.device, self._head.dtype))
        width = max(len(line.places) for line in lines)
        padding = fused.new_zeros(width, fused.shape[1])
        pieces: list[Tensor] = []
        for (slot, places, _), own in zip(lines, fused.split(counts), strict=True):
            pieces += padding[: width - len(places)], own
            for place in places[len(own) :]:
                # The last flag before its own is its parent's. With none, that is the text's end.
                parent = place.trunk_end + place.ancestry[:-1].rfind(1)
                pieces.append(cache.buffers[_OUTPUTS][slot.index, 0, parent : parent + 1])
        return torch.cat(pieces).view(len(lines), width, -1)
