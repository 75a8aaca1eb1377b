"""What the passes of all kinds of head share: their features, embeddings and logits."""

import contextlib
import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

from hf_ahsd.drafts.forward import kept_int8_copy
from hf_ahsd.drafts.heads.common import Head
from hf_ahsd.drafts.heads.output import TokenProducts
from hf_ahsd.executor.costs import PassMethod
from hf_ahsd.executor.features import FeatureStore
from hf_ahsd.executor.forward.batch import PaddedForward
from hf_ahsd.executor.kv.layout import Line
from hf_ahsd.executor.prompt import input_device
from hf_ahsd.kernels.timings.float_products import faster_products


class HeadForward(PaddedForward):
    """A head's position 0 is the target's first position with features."""

    def __init__(
        self, head: Head, method: PassMethod, target: PreTrainedModel, features: FeatureStore
    ) -> None:
        self.device, self.features = head.device, features
        head.rotary.to(head.device)  # which does not follow the head by itself
        self.token_products = TokenProducts(head, target)
        self._original, self._method, self._target = head, method, target
        self._table = (head.embed_tokens or target.get_input_embeddings()).weight.detach()
        self._embedding_scale = head.embedding_scale(target)

    @functools.cached_property
    def head(self) -> Any:
        """It is copied at its first pass, since a draft that is too costly never runs."""
        return kept_int8_copy(self._original) if self._method.int8_copy else self._original

    @functools.cached_property
    def products(self) -> Any:
        return faster_products(self.head)

    @functools.cached_property
    def _targets_products(self) -> Any:
        return faster_products(self._target)

    def uncompiled(self, tokens: int) -> contextlib.AbstractContextManager[object]:
        return self.products(tokens)

    def embed(self, tokens: Tensor) -> Tensor:
        tokens = tokens.to(self._table.device).clamp(max=len(self._table) - 1)
        embeddings = functional.embedding(tokens, self._table).to(self.device, self.head.dtype)
        return embeddings if self._embedding_scale == 1 else embeddings * self._embedding_scale

    def fused_features(self, lines: Sequence[Line]) -> Sequence[Tensor]:
        """[tokens, hidden] for each line's committed tokens. It takes no upload."""
        features, counts = [], []
        for slot, places, _ in lines:
            start = self.features.first_feature(slot.row) + places[0].position
            counts.append(sum(not place.ancestry for place in places))
            if counts[-1]:
                features += self.features.read_features(slot.row, start, start + counts[-1])
        head = self.head
        if not features:
            nothing = torch.empty(0, head.config.hidden_size, dtype=head.dtype, device=self.device)
            return [nothing] * len(lines)
        return head.fuse(torch.cat(features).to(self.device, head.dtype)).split(counts)

    def logits(self, states: Tensor, rows: Sequence[Hashable]) -> Tensor:
        """[rows, width, hidden] to [rows, width, the target's vocabulary]."""
        if self.head.lm_head is not None:
            return self.head.finish_logits(self.token_products(self.head.lm_head, states, rows))
        layer = self._target.get_output_embeddings()
        theirs = states.to(input_device(self._target), self._target.dtype)
        with self._targets_products(states.shape[:2].numel()):
            logits = self.token_products(layer, theirs, rows)
        return self.head.finish_logits(logits.to(self.device))
