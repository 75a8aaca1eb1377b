"""A head's products with a row for each token. On a CPU, a large one reads only the likely rows.

Tokenizers number their tokens roughly by frequency. So the likely ones are those with low ids, and
the rare ones that a text has already had.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from hf_ahsd.drafts.heads.common import Head
from hf_ahsd.executor.model.info import model_info
from hf_ahsd.kernels.int8_format import PANEL
from hf_ahsd.kernels.products import linear
from hf_ahsd.quantize.layers import is_quantized, precision_of
from hf_ahsd.support.arithmetic import round_up
from hf_ahsd.support.workload import Workload

_FEWEST_COMMON = 2**15
COMMON_SHARE = 0.4  # of the vocabulary; at a quarter, English prose has 5% of unlisted tokens
_MOST_RARE = 512  # for each row, whose weights are kept in fp32
_MEMORY = 0.99  # about the last 100 tokens count


class Cut(NamedTuple):
    """Where a vocabulary's common tokens end."""

    common: int
    #: With more unlisted tokens than this share in a text, the lost guesses outweigh the saving.
    most_misses: float


def plan_cut(head: Head, target: PreTrainedModel) -> Cut | None:
    """None if the whole layer is to be read. An accelerator waits for its host, not for weights."""
    layer, vocabulary = (
        head.lm_head or target.get_output_embeddings(),
        model_info(target).vocabulary,
    )
    is_int8 = precision_of(layer) == "int8" and is_quantized(layer)
    is_plain = is_int8 or (type(layer) is nn.Linear and layer.weight.is_cpu)
    common = round_up(max(int(COMMON_SHARE * vocabulary), _FEWEST_COMMON), PANEL)
    if not is_plain or head.device.type != "cpu" or 2 * common > vocabulary:
        return None
    if head.token_ids is not None or layer.out_features != vocabulary:
        return None
    in_a_pass = sum(each.weights * each.share for each in Workload.of(target).matrices)
    return Cut(common, (vocabulary - common) * layer.in_features / in_a_pass)


class _Shortlist:
    """The rare tokens of one row's text."""

    def __init__(self, common: int) -> None:
        self._common, self._followed = common, 0
        self.tokens: dict[int, None] = {}
        #: The share of the latest tokens that were not listed when they came.
        self.misses = 0.0
        self._weights: dict[nn.Module, Tensor] = {}

    def follow(self, text: Sequence[int]) -> None:
        for token in text[self._followed :]:
            is_missed = token >= self._common and token not in self.tokens
            self.misses += (1 - _MEMORY) * (is_missed - self.misses)
            if is_missed:
                self.tokens[token] = None
        self._followed = len(text)
        if len(self.tokens) > _MOST_RARE:
            self.tokens, self._weights = dict.fromkeys(list(self.tokens)[-_MOST_RARE // 2 :]), {}

    def weights(self, layer: Any, ids: Tensor) -> Tensor:
        """The layer's rows for these tokens. They are kept, since int8 rows are slow to read."""
        held = self._weights.get(layer, torch.empty(0, layer.in_features, device="cpu"))
        if len(held) < len(ids):
            new = functional.embedding(ids[len(held) :], layer.weight).float()
            held = self._weights[layer] = torch.cat([held, new])
        return held


class TokenProducts:
    """Gives a score to every token of the target. One that was not read gets minus infinity."""

    def __init__(self, head: Head, target: PreTrainedModel) -> None:
        self._ids, self._vocabulary = head.token_ids, model_info(target).vocabulary
        self._cut = plan_cut(head, target)
        self._shortlists: dict[Hashable, _Shortlist] = {}

    def follow(self, row: Hashable, text: Sequence[int]) -> None:
        if self._cut is not None:
            self._shortlists.setdefault(row, _Shortlist(self._cut.common)).follow(text)

    def release(self, row: Hashable) -> None:
        self._shortlists.pop(row, None)

    def __call__(self, layer: Any, states: Tensor, rows: Sequence[Hashable]) -> Tensor:
        """[rows, width, inputs] to [rows, width, vocabulary]."""
        if self._cut is not None:
            shortlists = [self._shortlists[row] for row in rows]
            if sum(each.misses for each in shortlists) <= len(rows) * self._cut.most_misses:
                return self._shortlisted(layer, states, shortlists, self._cut.common)
        own = layer(states)
        if self._ids is None:
            return self._padded(own)
        scores = own.new_full((*own.shape[:2], self._vocabulary), -math.inf)
        return scores.index_copy_(2, self._ids, own)

    def _shortlisted(
        self, layer: Any, states: Tensor, shortlists: Sequence[_Shortlist], common: int
    ) -> Tensor:
        scores = self._padded(_first_outputs(layer, states, common))
        for own, inputs, shortlist in zip(scores, states.float(), shortlists, strict=True):
            ids = torch.tensor(list(shortlist.tokens), dtype=torch.int64, device="cpu")
            rare = inputs @ shortlist.weights(layer, ids).T
            own[:, ids] = (rare if layer.bias is None else rare + layer.bias[ids]).to(own.dtype)
        return scores

    def _padded(self, scores: Tensor) -> Tensor:
        missing = self._vocabulary - scores.shape[-1]
        return functional.pad(scores, (0, missing), value=-math.inf) if missing else scores


def _first_outputs(layer: Any, states: Tensor, count: int) -> Tensor:
    """It copies no weights. `count` is a whole number of panels."""
    bias = None if layer.bias is None else layer.bias[:count]
    if not is_quantized(layer):
        return functional.linear(states, layer.weight[:count], bias)
    whole = layer.weights()
    exact_rows = None if whole.exact_rows is None else whole.exact_rows[:count]
    first = whole._replace(data=whole.data[: count // PANEL], outputs=count, bias=bias)
    return linear(states, first._replace(exact_rows=exact_rows))
