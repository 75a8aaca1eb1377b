"""Drives a model's own `forward` with per-row positions, a 4D mask and a `LaneCache`."""

import inspect
from typing import Any

from torch import Tensor
from transformers import Cache, PreTrainedModel

from hf_ahsd.models.cache import LaneCache, Placement
from hf_ahsd.models.compat import CACHE_ARGUMENT
from hf_ahsd.models.layout import Block
from hf_ahsd.models.prompt import input_device
from hf_ahsd.models.traits import is_tested, read_traits
from hf_ahsd.models.widening import widener


class _CacheView(Cache):
    """A `LaneCache` as attention layers expect it, for one pass."""

    def __init__(self, cache: LaneCache, placement: Placement, trusted: bool) -> None:
        super().__init__(layers=[])
        self._cache = cache
        self._placement = placement
        self._trusted = trusted

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        return (
            self._cache.store(2 * layer_idx, key_states, self._placement),
            self._cache.store(2 * layer_idx + 1, value_states, self._placement),
        )

    def get_seq_length(self, layer_idx: int = 0) -> int:
        # No single length is true of every row. Tested models ask, but do not use the answer.
        if not self._trusted:
            raise NotImplementedError("it takes positions from the length of its cache")
        return 0


class StockForward:
    def __init__(self, model: PreTrainedModel) -> None:
        self.device = input_device(model)
        self._model: Any = model
        self._dtype = model.dtype
        self._traits = read_traits(model)
        self._trusted = is_tested(model)
        self._widened = widener(model)
        self._trims_logits = "logits_to_keep" in inspect.signature(type(model).forward).parameters

    def __call__(self, block: Block, cache: LaneCache, outputs: int) -> Tensor:
        arguments = self.arguments(block, cache, outputs)
        with self._widened(block.tokens.numel()):
            logits: Tensor = self._model(**arguments, use_cache=True, return_dict=True).logits
        return logits[:, -outputs:]

    def arguments(self, block: Block, cache: LaneCache, outputs: int) -> dict[str, Any]:
        windows = self._traits.windows
        masks = {size: block.mask(self._dtype, size) for size in set(windows.values())}
        by_layer_type = {kind: masks[size] for kind, size in windows.items()}
        return {
            "input_ids": block.tokens,
            "position_ids": block.model_positions(cache),
            "attention_mask": next(iter(masks.values())) if len(masks) == 1 else by_layer_type,
            CACHE_ARGUMENT: _CacheView(cache, block.placement, self._trusted),
            **({"logits_to_keep": outputs} if self._trims_logits else {}),
        }
