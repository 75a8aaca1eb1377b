"""Drives Whisper's decoder in lanes, so that the rows of a batch advance on their own."""

from typing import Any

from transformers import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from hf_ahsd.models.cache import LaneCache
from hf_ahsd.models.compat import CACHE_ARGUMENT
from hf_ahsd.models.layout import Block
from hf_ahsd.models.prompt import decoder_input
from hf_ahsd.models.stock import StockForward


class WhisperForward(StockForward):
    """For the whole model, or a decoder alone. The lanes hold the audio's keys and values."""

    def arguments(self, block: Block, cache: LaneCache, outputs: int) -> dict[str, Any]:
        own = super().arguments(block, cache, outputs)
        audio = DynamicCache()
        for index in range(self._model.config.decoder_layers):
            keys, values = (cache.attached((name, index), block.placement) for name in "kv")
            audio.update(keys[:, :, :0], values[:, :, :0], index)  # this would copy them
            audio.layers[index].keys, audio.layers[index].values = keys, values
        # With its keys cached, the encoder's output is only checked for being there.
        unread = keys.new_empty(len(keys), 0, self._model.config.d_model)
        return {
            CACHE_ARGUMENT: EncoderDecoderCache(own.pop(CACHE_ARGUMENT), audio),
            "encoder_outputs": BaseModelOutput(last_hidden_state=unread),
            **{
                decoder_input(self._model, name): own[name]
                for name in ("input_ids", "position_ids", "attention_mask")
            },
        }
