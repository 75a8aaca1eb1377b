"""Drives a model's own `forward` with per-row positions, a 4D mask and a `LaneCache`."""

import inspect
from typing import Any

from torch import Tensor
from transformers import Cache, PreTrainedModel

from hf_ahsd.models.attention import AttentionTwin
from hf_ahsd.models.cache import LaneCache
from hf_ahsd.models.compat import CACHE_ARGUMENT
from hf_ahsd.models.float_products import faster_products
from hf_ahsd.models.layout import Block, PaddedForward
from hf_ahsd.models.prompt import input_device
from hf_ahsd.models.traits import hears_encoder, is_tested, read_traits


class _CacheView(Cache):
    """A `LaneCache` as attention layers expect it, for one pass."""

    def __init__(self, cache: LaneCache, block: Block, trusted: bool, gathers: bool) -> None:
        super().__init__(layers=[])
        self._cache = cache
        self._block = block
        self._trusted = trusted
        self._gathers = gathers

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        at = self._block.placement
        keys = self._cache.store(2 * layer_idx, key_states, at)
        values = self._cache.store(2 * layer_idx + 1, value_states, at)
        return (at.gather(keys), at.gather(values)) if self._gathers else (keys, values)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        if self._block.is_causal:
            return self._block.placement.span - self._block.tokens.shape[1]
        # No single length is true of every row. Tested models ask, but do not use the answer.
        if not self._trusted:
            raise NotImplementedError("it takes positions from the length of its cache")
        return 0

    def get_mask_sizes(self, query_length: Any, layer_idx: int) -> tuple[int, int]:
        return self._block.placement.span, 0


class StockForward(PaddedForward):
    def __init__(self, model: PreTrainedModel) -> None:
        self.device = input_device(model)
        self._twin = AttentionTwin(model)
        self._model = self._twin.model
        self._dtype = model.dtype
        self._traits = read_traits(model)
        self._trusted = is_tested(model)
        self._products = faster_products(model)
        self._trims_logits = "logits_to_keep" in inspect.signature(type(model).forward).parameters

    def run_block(self, block: Block, cache: LaneCache, outputs: int) -> Tensor:
        arguments = self.arguments(block, cache, outputs)
        with self._products(block.tokens.numel()):
            logits: Tensor = self._model(**arguments, use_cache=True, return_dict=True).logits
        return logits[:, -outputs:]

    def arguments(self, block: Block, cache: LaneCache, outputs: int) -> dict[str, Any]:
        # An unknown model may work on its keys before it attends, so it gets only its own rows'.
        gathers = not (self._trusted and self._twin.is_in_use) or hears_encoder(self._model)
        self._twin.set_runs(() if gathers else block.placement.runs)
        return {
            "input_ids": block.tokens,
            "position_ids": block.model_positions(cache),
            "attention_mask": self._masks(block),
            CACHE_ARGUMENT: _CacheView(cache, block, self._trusted, gathers),
            **({"logits_to_keep": outputs} if self._trims_logits else {}),
        }

    def _masks(self, block: Block) -> Tensor | dict[str | None, Tensor] | None:
        windows = self._traits.windows
        if self._twin.is_in_use and not any(map(block.needs_mask, windows.values())):
            return None
        masks = {size: block.mask(self._dtype, size) for size in set(windows.values())}
        by_layer_type = {kind: masks[size] for kind, size in windows.items()}
        return next(iter(masks.values())) if len(masks) == 1 else by_layer_type
