"""Drives a model's own `forward` with per-row positions, a 4D mask and a `DenseCache`."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, EncoderDecoderCache, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from hf_ahsd.executor.features import FeatureTap
from hf_ahsd.executor.forward.attention import with_our_attention
from hf_ahsd.executor.forward.batch import ForwardBatch, PaddedForward
from hf_ahsd.executor.kv.dense import FEATURES, DenseCache, Part
from hf_ahsd.executor.model.info import model_info
from hf_ahsd.executor.prompt import decoder_input, input_device
from hf_ahsd.kernels.cache_specs import Features
from hf_ahsd.kernels.timings.float_products import faster_products
from hf_ahsd.support.aliases import Keywords
from hf_ahsd.support.model_kinds import has_cross_attention


class _CacheView(Cache):
    """A `DenseCache` as attention layers expect it, for one pass."""

    def __init__(
        self, cache: DenseCache, batch: ForwardBatch, trusted: bool, gathers: bool
    ) -> None:
        super().__init__(layers=[])
        self._cache = cache
        self._batch = batch
        self._trusted = trusted
        self._gathers = gathers

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        at = self._batch.placement_in(self._cache.window_of(layer_idx))
        keys = self._cache.store(Part("keys", layer_idx), key_states, at)
        values = self._cache.store(Part("values", layer_idx), value_states, at)
        return (at.gather(keys), at.gather(values)) if self._gathers else (keys, values)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        if self._batch.is_causal:
            return self._batch.placement.span - self._batch.tokens.shape[1]
        # No single length is true of every row. Tested models ask, but do not use the answer.
        if not self._trusted:
            raise NotImplementedError("it takes positions from the length of its cache")
        return 0

    def get_mask_sizes(self, query_length: Any, layer_idx: int) -> tuple[int, int]:
        return self._batch.placement.span, 0


class StockForward(PaddedForward):
    def __init__(self, model: PreTrainedModel) -> None:
        self.device = input_device(model)
        self._model, self._configs = with_our_attention(model)
        self._is_copy = self._model is not model
        self._tap: FeatureTap | None = None
        self._dtype = model.dtype
        self._info = model_info(model)
        self._trusted = model_info(model).is_tested
        # An unknown model may work on its keys before it attends, so it gets only its own rows'.
        self._gathers = not (self._trusted and self._configs) or has_cross_attention(model)
        self._products = faster_products(model)
        self._switches = {
            "use_cache": True,
            "return_dict": True,
            **model_info(model).without_router_loss,
        }
        self._trims_logits = "logits_to_keep" in inspect.signature(type(model).forward).parameters

    def new_cache(self, slots: int, features: Features | None) -> DenseCache:
        if features is not None and self._tap is None:
            if self._is_copy:
                self._model, self._tap = FeatureTap.on_copy(self._model, features.layers)
            else:
                self._tap = FeatureTap(self._model, features.layers)
        return DenseCache(slots, self._info.key_values, features)

    @contextlib.contextmanager
    def uncompiled(self, tokens: int) -> Iterator[None]:
        with contextlib.ExitStack() as around:
            around.enter_context(self._products(tokens))
            if self._tap is not None and not self._is_copy:
                around.enter_context(self._tap.listening())
            yield

    def run_batch(self, batch: ForwardBatch, cache: DenseCache, outputs: int) -> Tensor:
        arguments = self.arguments(batch, cache, outputs)
        if self._tap is not None:
            self._tap.forget()  # what a pass that failed has left
        logits: Tensor = self._model(**arguments, **self._switches).logits
        if self._tap is not None:
            cache.store(FEATURES, self._tap.take(self.device)[:, None], batch.placement)
        return logits[:, -outputs:]

    def arguments(self, batch: ForwardBatch, cache: DenseCache, outputs: int) -> Keywords:
        if not torch.compiler.is_compiling():
            runs = batch.placement.runs
            for config in self._configs:
                config.slot_runs = runs if runs[1:] and not self._gathers else ()
        return {
            "input_ids": batch.tokens,
            "position_ids": batch.model_positions(cache),
            "attention_mask": self._masks(batch),
            "cache": _CacheView(cache, batch, self._trusted, self._gathers),
            **({"logits_to_keep": outputs} if self._trims_logits else {}),
        }

    def _masks(self, batch: ForwardBatch) -> Tensor | dict[str | None, Tensor] | None:
        windows = self._info.windows
        if self._configs and not any(map(batch.needs_mask, windows.values())):
            return None
        masks = {size: batch.mask(self._dtype, size) for size in set(windows.values())}
        by_layer_type = {kind: masks[size] for kind, size in windows.items()}
        return next(iter(masks.values())) if len(masks) == 1 else by_layer_type


class WhisperForward(StockForward):
    """Whisper's forward, whole or its decoder alone. The slots hold the audio's keys and values."""

    def arguments(self, batch: ForwardBatch, cache: DenseCache, outputs: int) -> Keywords:
        own = super().arguments(batch, cache, outputs)
        audio = DynamicCache()
        for index in range(self._model.config.decoder_layers):
            keys, values = (batch.placement.rows_of(cache.attached[name, index]) for name in "kv")
            audio.update(keys[:, :, :0], values[:, :, :0], index)  # this would copy them
            audio.layers[index].keys, audio.layers[index].values = keys, values
        # With its keys cached, the encoder's output is only checked for being there.
        unread = keys.new_empty(len(keys), 0, self._model.config.d_model)
        return {
            "cache": EncoderDecoderCache(own.pop("cache"), audio),
            "encoder_outputs": BaseModelOutput(last_hidden_state=unread),
            **{
                decoder_input(self._model, name): own[name]
                for name in ("input_ids", "position_ids", "attention_mask")
            },
        }


def stock_forward(model: PreTrainedModel) -> StockForward:
    return WhisperForward(model) if model.config.model_type == "whisper" else StockForward(model)
