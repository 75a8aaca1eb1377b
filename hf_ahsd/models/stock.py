"""Drives a model's own `forward` with per-row positions, a 4D mask and a `LaneCache`."""

import contextlib
import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel

from hf_ahsd.models.cache import LaneCache, Placement
from hf_ahsd.models.compat import CACHE_ARGUMENT
from hf_ahsd.models.layout import Block
from hf_ahsd.models.traits import is_tested, read_traits
from hf_ahsd.models.widening import Widening, can_widen
from hf_ahsd.models.workload import Workload, is_toy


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
        self.device = self.input_device(model)
        self._model = model
        self._dtype = model.dtype
        self._traits = read_traits(model)
        self._trusted = is_tested(model)
        widens = can_widen(model) and not is_toy(model)
        self._widening = Widening(Workload.of(model).size) if widens else None
        self._trims_logits = "logits_to_keep" in inspect.signature(type(model).forward).parameters

    @staticmethod
    def input_device(model: PreTrainedModel) -> torch.device:
        # Offloaded weights live on "meta", and accelerate's hooks move the inputs.
        return torch.device("cpu") if model.device.type == "meta" else model.device

    def __call__(self, block: Block, cache: LaneCache, outputs: int) -> Tensor:
        windows = self._traits.windows
        masks = {size: block.mask(self._dtype, size) for size in set(windows.values())}
        by_layer_type = {kind: masks[size] for kind, size in windows.items()}
        arguments: dict[str, Any] = {
            "input_ids": block.tokens,
            "position_ids": block.positions,
            "attention_mask": next(iter(masks.values())) if len(masks) == 1 else by_layer_type,
            CACHE_ARGUMENT: _CacheView(cache, block.placement, self._trusted),
        }
        if self._trims_logits:
            arguments["logits_to_keep"] = outputs
        tokens = block.tokens.numel()
        with self._widening.applied(tokens) if self._widening else contextlib.nullcontext():
            logits: Tensor = self._model(**arguments, use_cache=True, return_dict=True).logits
        return logits[:, -outputs:]
