"""What a draft gets to see of a prompt besides its text: images, audio or an encoder's input."""

from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from hf_ahsd.executor.abilities import Unsupported
from hf_ahsd.executor.prompt import Prompt, input_device, padded_inputs, prepare_prompt
from hf_ahsd.support.aliases import Arguments, Keywords
from hf_ahsd.support.model_kinds import has_cross_attention, is_multimodal

#: What processors make of images, video and audio.
MEDIA = frozenset(
    "pixel_values pixel_values_videos pixel_attention_mask image_sizes image_grid_thw "
    "video_grid_thw second_per_grid_ts image_position_ids video_position_ids "
    "num_frames_per_video input_features input_features_mask feature_attention_mask".split()
)
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_PLACEHOLDERS = ("image_token_id", "video_token_id", "audio_token_id")
# These decide how many placeholders stand for an image.
_GEOMETRY = (
    *_PLACEHOLDERS,
    *"model_type image_size patch_size spatial_merge_size pooling_kernel_size".split(),
    *"scale_factor mm_tokens_per_image image_seq_length".split(),
)


def placeholders(model: PreTrainedModel) -> set[int]:
    """The tokens that stand for media, and mean nothing to a model that is shown none."""
    ids = (getattr(model.config, name, None) for name in _PLACEHOLDERS)
    return {token for token in ids if token is not None} if is_multimodal(model) else set()


def sees_media(draft: PreTrainedModel, prompt: Prompt, has_own_tokenizer: bool) -> bool:
    def geometry(model: PreTrainedModel) -> list[object]:
        configs = model.config, getattr(model.config, "vision_config", None)
        return [getattr(config, name, None) for config in configs for name in _GEOMETRY]

    has_media = any(prompt.given.get(name) is not None for name in MEDIA)
    is_same_text = not has_own_tokenizer and prompt.embeddings is None
    is_alike = is_multimodal(draft) and geometry(draft) == geometry(prompt.model)
    return has_media and is_same_text and is_alike and not prompt.past_length


def check_encoder(draft: PreTrainedModel, prompt: Prompt, has_own_tokenizer: bool) -> None:
    """Raises ValueError for a draft that cannot fit the target's encoder or its audio."""
    if not has_cross_attention(draft):
        return
    if (encoded := prompt.inputs.get("encoder_outputs")) is None:
        raise Unsupported("the draft needs an encoder's output, and the model has none")
    if has_own_tokenizer:
        raise Unsupported("the draft is an encoder-decoder with a different tokenizer")
    if _encodes_for_itself(draft, prompt.given):
        bins = [getattr(each.config, "num_mel_bins", None) for each in (prompt.model, draft)]
        if bins[0] != bins[1]:
            raise ValueError(
                f"The model hears {bins[0]} mel bins and the draft {bins[1]}, so they cannot share "
                "`input_features`. Use a draft with the same `num_mel_bins`."
            )
    elif (width := encoded[0].shape[-1]) != draft.config.hidden_size:
        mismatch = f"its width is {draft.config.hidden_size}, and the encoder's is {width}"
        if draft.config.is_encoder_decoder:
            raise Unsupported(f"the draft shares the encoder, but {mismatch} (pass raw inputs)")
        raise ValueError(
            f"A draft with no encoder reads the model's, but {mismatch}. Load the draft with its "
            "own encoder, or use one that was distilled from this model."
        )


def prepare_for_draft(
    draft: PreTrainedModel, prompt: Prompt, media: bool, texts: list[list[int]]
) -> Prompt:
    copies = len(prompt.input_ids) // len(prompt.source)  # `num_return_sequences`
    inputs: Keywords = {}
    if media:
        inputs = {name: prompt.given.get(name) for name in (*MEDIA, *_TOKEN_TYPES)}
        inputs |= {"input_ids": prompt.source, "attention_mask": prompt.mask[::copies].long()}
        inputs |= {"num_return_sequences": copies, "do_sample": True}
    elif has_cross_attention(draft):
        if _encodes_for_itself(draft, prompt.given):
            inputs["inputs"] = prompt.source.repeat_interleave(copies, 0)
        else:
            shared = _moved(prompt.inputs["encoder_outputs"][0], draft)
            inputs["encoder_outputs"] = BaseModelOutput(last_hidden_state=shared)
        if draft.config.is_encoder_decoder:
            inputs["attention_mask"] = prompt.inputs.get("attention_mask")
    moved = {name: _moved(value, draft) for name, value in inputs.items() if value is not None}
    return prepare_prompt(draft, **moved, **({} if media else padded_inputs(draft, texts)))


def _encodes_for_itself(draft: PreTrainedModel, given: Arguments) -> bool:
    is_raw = given.get("encoder_outputs") is None and given.get("inputs_embeds") is None
    return is_raw and draft.config.is_encoder_decoder


def _moved(value: object, draft: PreTrainedModel) -> PreTrainedModel:
    if not isinstance(value, Tensor):
        return value
    return value.to(input_device(draft), draft.dtype if value.is_floating_point() else None)
