"""Loads a target, its draft and its tokenizer by name, and turns examples into token ids."""

from dataclasses import dataclass
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_ahsd.integration.request import check_prompt


@dataclass
class Pair:
    model: Any
    draft: Any
    tokenizer: Any
    #: Whether plain text is wrapped as a user's message, where the tokenizer has a template.
    chat_template: bool = True

    @classmethod
    def load(
        cls, model: str, draft: str | None, dtype: str, device: str | None, chat_template: bool
    ) -> "Pair":
        try:
            place = torch.device(device or torch.accelerator.current_accelerator(True) or "cpu")
            torch.empty(0, device=place)
        except (RuntimeError, AssertionError) as error:
            raise ValueError(f"--device {device} cannot be used: {error}") from error
        tokenizer = AutoTokenizer.from_pretrained(model)
        if draft and AutoTokenizer.from_pretrained(draft).get_vocab() != tokenizer.get_vocab():
            raise ValueError(
                f"{draft} and {model} have different tokenizers. Pick a draft of the same family."
            )
        target, assistant = (
            name and AutoModelForCausalLM.from_pretrained(name, dtype=dtype, device_map=place)
            for name in (model, draft)
        )
        return cls(target, assistant, tokenizer, chat_template)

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
