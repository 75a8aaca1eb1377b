"""A batch of prompts as `generate` has prepared it, for the model to read in its own way."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import (
    DynamicCache,
    EncoderDecoderCache,
    GenerationConfig,
    GenerationMixin,
    LogitsProcessor,
    PreTrainedConfig,
    PreTrainedModel,
    StoppingCriteria,
)

from hf_ahsd.executor.embedded import Embedded, stopping_at_tower
from hf_ahsd.executor.kv.padded import self_attention
from hf_ahsd.executor.model.info import model_info
from hf_ahsd.kernels.timings.float_products import faster_products
from hf_ahsd.support.aliases import Arguments, Keywords
from hf_ahsd.support.compat import (
    dropped_mask_length,
    is_callers_cache,
    prefill,
    prepared_pad_token,
)
from hf_ahsd.support.model_copies import shallow_copy
from hf_ahsd.support.tokens import left_pad

T = TypeVar("T")


@dataclass
class Prompt:
    """What `generate` hands to its decoding loop."""

    model: PreTrainedModel
    #: The decoder's tokens. With `inputs_embeds` alone there are no columns.
    input_ids: Tensor
    processors: list[LogitsProcessor]
    criteria: list[StoppingCriteria]
    config: PreTrainedConfig
    #: The model's other inputs: masks, positions, images, the encoder's output and the cache.
    inputs: Keywords
    #: The main input as it was given, which for an encoder-decoder is the encoder's.
    source: Tensor
    #: The arguments as the user gave them.
    given: Arguments
    #: Whether an exception came while the cache was being written.
    is_torn: bool = False

    @property
    def cache(self) -> Any:
        return self.inputs.get("cache")

    @property
    def shows_cache(self) -> bool:
        """Whether the caller will see the cache after the call."""
        is_returned = self.cache is not None and self.config.return_dict_in_generate
        return bool(is_returned or is_callers_cache(self.cache))

    @property
    def pad_token(self) -> int:
        return 0 if (pad := prepared_pad_token(self.config)) is None else int(pad)

    @property
    def past_length(self) -> int:
        return 0 if self.cache is None else int(self.cache.get_seq_length())

    @property
    def embeddings(self) -> Tensor | None:
        return None if self.model.config.is_encoder_decoder else self.inputs.get("inputs_embeds")

    @functools.cached_property
    def mask(self) -> Tensor:
        """[rows, columns] on the CPU: which of the decoder's columns are no padding."""
        if (mask := self.inputs.get(decoder_input(self.model, "attention_mask"))) is not None:
            return mask.bool().cpu()
        text = self.input_ids if self.embeddings is None else self.embeddings
        # With no mask at all, transformers takes the tokens to follow those in the cache.
        width = text.shape[1] + (self.past_length if self.embeddings is None else 0)
        width = dropped_mask_length(self.config) or width
        return torch.ones(len(text), width, dtype=torch.bool, device="cpu")

    @property
    def positions(self) -> Tensor | None:
        """[rows, columns], after further axes in models that number an image's patches."""
        positions = self.inputs.get(decoder_input(self.model, "position_ids"))
        if positions is None:
            return None
        return positions.expand(*positions.shape[:-2], len(self.input_ids), -1)

    def returns(self, *names: str) -> bool:
        """Whether the output is to have any of these, such as "scores"."""
        wanted = (getattr(self.config, f"output_{name}") for name in names)
        return bool(self.config.return_dict_in_generate and any(wanted))

    def last_positions(self) -> Tensor:
        """The position of each row's last token, [..., rows], as the model itself would set it."""
        inputs = self.model.prepare_inputs_for_generation(
            self.input_ids, is_first_iteration=True, **self.inputs
        )
        positions = inputs.get(decoder_input(self.model, "position_ids"))
        if positions is None:  # it then numbers its columns, padding and all
            positions = torch.tensor([[self.mask.shape[1] - 1]])
        return positions[..., -1].expand(*positions.shape[:-2], len(self.input_ids))

    @contextlib.contextmanager
    def writing_cache(self) -> Iterator[None]:
        """An exception would leave some layers longer than others, so it empties the cache."""
        try:
            yield
        except BaseException:
            self.is_torn, config = True, self.model.config.get_text_config(decoder=True)
            if is_dynamic(self.cache):
                vars(self_attention(self.cache)).update(vars(DynamicCache(config=config)))
            elif self.cache is not None:
                self.cache.reset()
            raise

    def read(self, stops_at_tower: bool = False, **overrides: Any) -> Any:
        """Run plain decoding's first pass. `inputs` then holds a cache that can grow and shrink.

        If it `stops_at_tower`, the result may be the `Embedded` prompt instead.
        """
        if not is_dynamic(self.cache):
            config = self.model.config.get_text_config(decoder=True)
            self.inputs["cache"] = DynamicCache(config=config)
        if "encoder_outputs" in self.inputs and isinstance(self.cache, DynamicCache):
            # A lone Whisper decoder's config would give it as many layers as the encoder had.
            own = self.cache if self.past_length else DynamicCache()
            self.inputs["cache"] = EncoderDecoderCache(own, DynamicCache())
        self.inputs |= {"use_cache": True, **model_info(self.model).without_router_loss}
        model = stopping_at_tower(self.model, self.mask.shape[1]) if stops_at_tower else self.model
        with self.writing_cache(), faster_products(self.model)(self.mask.numel()):
            try:
                return prefill(model)(self.input_ids, self.config, self.inputs | overrides)
            except Embedded as embedded:
                return embedded


def intercept(
    generate: Callable[..., Any], arguments: Arguments, loop: Callable[[Prompt], T]
) -> Any:
    """Let `generate` prepare its inputs and shape its result, with `loop` to do the decoding."""

    def custom_generate(
        model: PreTrainedModel,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: GenerationConfig,
        inputs_tensor: Tensor,
        **inputs: Any,
    ) -> T:
        steps = list(logits_processor), list(stopping_criteria), generation_config
        return loop(Prompt(model, input_ids, *steps, inputs, inputs_tensor, arguments))

    return generate(**arguments, custom_generate=custom_generate)


def prepare_prompt(model: PreTrainedModel, **inputs: Any) -> Prompt:
    """A prompt for a draft or a trial, which follow none of the model's generation settings."""
    # Qwen-VL notes positions in its base model.
    copied = shallow_copy(model, lambda part: part is model.base_model)
    copied.generation_config = GenerationConfig(max_new_tokens=1, pad_token_id=0)
    if (ids := inputs.get("decoder_input_ids")) is not None:
        copied.generation_config.decoder_start_token_id = int(ids[0, 0])  # so that none is added
    prompt: Prompt = intercept(GenerationMixin.generate.__get__(copied), inputs, lambda each: each)
    prompt.model = model
    return prompt


def padded_inputs(model: PreTrainedModel, prompts: Sequence[list[int]]) -> dict[str, Tensor]:
    """The decoder's tokens and mask, padded on the left."""
    ids, mask = (each.to(input_device(model)) for each in left_pad(prompts, 0))
    return {decoder_input(model, "input_ids"): ids, decoder_input(model, "attention_mask"): mask}


def input_device(model: PreTrainedModel) -> torch.device:
    # Offloaded weights live on "meta", and accelerate's hooks move the inputs.
    return torch.device("cpu") if model.device.type == "meta" else model.device


def decoder_input(model: PreTrainedModel, name: str) -> str:
    return f"decoder_{name}" if model.config.is_encoder_decoder else name


def is_dynamic(cache: Any) -> bool:
    return type(self_attention(cache)) is DynamicCache
