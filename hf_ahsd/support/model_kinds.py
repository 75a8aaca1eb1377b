"""Finds the model inside its wrappers, and tells what kind of inputs it takes."""

from transformers import PreTrainedModel

from hf_ahsd.support.compat import uncompiled


def unwrap(model: PreTrainedModel) -> PreTrainedModel:
    """The transformers model inside `torch.compile` and PEFT wrappers."""
    model = uncompiled(model)
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def is_multimodal(model: PreTrainedModel) -> bool:
    config = model.config
    return not config.is_encoder_decoder and config.get_text_config(decoder=True) is not config


def has_cross_attention(model: PreTrainedModel) -> bool:
    """True of encoder-decoders, and of a Whisper decoder that is loaded alone."""
    return bool(model.config.is_encoder_decoder or model.config.model_type == "whisper")
