"""Loads a target, its draft and its tokenizer by name, and turns examples into token ids."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_ahsd.config import SELF_DRAFT
from hf_ahsd.integration.request import check_prompt
from hf_ahsd.models.packing import pack_weights


@dataclass
class Pair:
    model: Any
    #: What to pass as `assistant_model`: a model, "self" or None.
    draft: Any
    tokenizer: Any
    #: Whether plain text is wrapped as a user's message, where the tokenizer has a template.
    chat_template: bool = True
    #: Only if it differs from the target's.
    draft_tokenizer: Any = None

    @classmethod
    def load(
        cls,
        model: str,
        draft: str | None,
        dtype: str,
        device: str | None,
        chat_template: bool,
        target_precision: str | None = None,
    ) -> "Pair":
        try:
            place = torch.device(device or torch.accelerator.current_accelerator(True) or "cpu")
            torch.empty(0, device=place)
        except (RuntimeError, AssertionError) as error:
            raise ValueError(f"--device {device} cannot be used: {error}") from error
        drafts_itself = draft == SELF_DRAFT
        if drafts_itself and target_precision:
            raise ValueError("--draft self is an int8 copy, so an int8 target gains nothing by it.")
        if (drafts_itself or target_precision) and place.type != "cpu":
            option = "--draft self" if drafts_itself else "--target-precision int8"
            raise ValueError(f"{option} is for CPUs, and the device is {place}. Add --device cpu.")
        tokenizer = AutoTokenizer.from_pretrained(model)
        draft = None if drafts_itself else draft
        theirs = AutoTokenizer.from_pretrained(draft) if draft else None
        if theirs is not None and theirs.get_vocab() == tokenizer.get_vocab():
            theirs = None
        load = functools.partial(
            AutoModelForCausalLM.from_pretrained, dtype=dtype, device_map=place
        )
        target, assistant = load(model), load(draft) if draft else None
        if target_precision:
            pack_weights(target, target_precision)
        assistant = SELF_DRAFT if drafts_itself else assistant
        return cls(target, assistant, tokenizer, chat_template, theirs)

    @property
    def draft_arguments(self) -> dict[str, Any]:
        """What `generate` needs in order to use the draft."""
        tokenizers = {"tokenizer": self.tokenizer, "assistant_tokenizer": self.draft_tokenizer}
        return {"assistant_model": self.draft} | (
            {} if self.draft_tokenizer is None else tokenizers
        )

    @property
    def second_model(self) -> Any:
        """The draft, if it is a model of its own."""
        return None if isinstance(self.draft, str) else self.draft

    def encode(self, prompt: str | list[dict[str, str]]) -> list[int]:
        """Raises ValueError for a prompt that the model cannot take."""
        has_template = self.chat_template and self.tokenizer.chat_template
        try:
            if has_template:
                chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
                encoded = self.tokenizer.apply_chat_template(chat, add_generation_prompt=True)
            elif isinstance(prompt, str):
                encoded = self.tokenizer(prompt, verbose=False)
            else:
                raise ValueError(
                    "The prompt is a list of messages, and no chat template is in use."
                )
        except (TemplateError, TypeError) as error:  # TypeError: text with a broken surrogate
            raise ValueError(f"The prompt cannot be tokenized: {error}") from error
        check_prompt(self.model, len(encoded["input_ids"]))
        return list(encoded["input_ids"])

    def decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True))
