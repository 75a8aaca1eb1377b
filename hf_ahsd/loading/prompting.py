"""Turns prompts into token ids, and new tokens into text."""

import functools
import json
from collections.abc import Sequence
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import StopStringCriteria

from hf_ahsd.data.records import Chat
from hf_ahsd.loading.setup import Setup

_MOST_CHARACTERS = 4_000_000
_MOST_CHARACTERS_A_TOKEN = 64  # real text has about four
_TRIAL_TEXT = "a trial prompt"
_TRIAL_FUNCTION = {"description": "", "parameters": {"type": "object", "properties": {}}}
_TRIAL_TOOL = {"type": "function", "function": {"name": "a_trial_tool", **_TRIAL_FUNCTION}}


class Prompting:
    """Raises ValueError for an option that the chat template would ignore."""

    def __init__(
        self, tokenizer: Any, setup: Setup, context: int, own_stops: Sequence[str] = ()
    ) -> None:
        """`own_stops` are the stop strings of the model's generation config."""
        self.own_stops, self.stops = own_stops, [*(setup.stop or ()), *own_stops]
        self._tokenizer = tokenizer
        self._setup = setup
        self._most_characters = min(_MOST_CHARACTERS, _MOST_CHARACTERS_A_TOKEN * context)
        self.has_template = not setup.no_chat_template and bool(tokenizer.chat_template)
        self._options = {"tools": setup.tools, **(setup.chat_template_kwargs or {})}
        self._takes_parts = False
        if self.has_template:
            self._check_template()
        elif setup.tools or setup.chat_template_kwargs:
            raise ValueError("--tools and --chat-template-kwargs need a chat template in use.")

    def encode(self, prompt: str | Chat, tools: Any = None, is_request: bool = False) -> list[int]:
        """Raises ValueError for a prompt that cannot be tokenized.

        A server's request has its own `tools`, and its system message wins over --system.
        """
        self._check_text(
            prompt if isinstance(prompt, str) else json.dumps(prompt, ensure_ascii=False)
        )
        if self.has_template:  # which writes its own special tokens
            options = self._options | ({"tools": tools} if is_request else {})
            return self.tokenize(self._render(prompt, options, is_request), special_tokens=False)
        chat = self._as_chat(prompt, is_request)
        is_one_turn = [each["role"] for each in chat] in (["user"], ["system", "user"])
        if is_request or not is_one_turn:
            raise ValueError("The prompt is a list of messages, and no chat template is in use.")
        return self.tokenize("\n\n".join(each["content"] for each in chat if each["content"]))

    def tokenize(self, text: str, special_tokens: bool = True) -> list[int]:
        self._check_text(text)
        return list(
            self._tokenizer(text, add_special_tokens=special_tokens, verbose=False)["input_ids"]
        )

    @functools.cached_property
    def knows_tools(self) -> bool:
        """Whether the chat template shows tools to the model."""
        options = self._options | {"tools": [_TRIAL_TOOL]}
        return self.has_template and "a_trial_tool" in self._render(_TRIAL_TEXT, options)

    def decode(self, context: list[int], tokens: list[int]) -> str:
        """What `tokens` add to the context, up to the first stop string and without it."""
        # Alone, they would lose their first space to some tokenizers.
        before, whole = self._text(context), self._text(context + tokens)
        text = whole.removeprefix(before) if whole.startswith(before) else self._text(tokens)
        stops = (text.index(stop) for stop in self.stops if stop in text)
        return text[: min(stops, default=None)]

    def up_to_stop(self, tokens: list[int]) -> list[int]:
        """A row without what a batch, or a block of stock's, added after its stop string."""
        ends = (end for end in range(1, len(tokens)) if self.ends_in_stop(tokens[:end]))
        return tokens[: next(ends, None)]

    def ends_in_stop(self, tokens: list[int]) -> bool:
        criteria = self.stop_criteria
        return criteria is not None and bool(criteria(torch.tensor([tokens]), None))

    @functools.cached_property
    def stop_criteria(self) -> Any:
        """Built once, since it indexes the vocabulary."""
        return StopStringCriteria(self._tokenizer, self.stops) if self.stops else None

    def _text(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

    def _check_text(self, text: str) -> None:
        if len(text) > self._most_characters:  # tokenizing takes hundreds of bytes a character
            raise ValueError(
                f"The prompt has {len(text):,} characters, past the limit of "
                f"{self._most_characters:,} for this model's context."
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(
                f"The prompt cannot be tokenized: it has half of a surrogate pair "
                f"({text[error.start]!a}), as when an emoji is cut in two."
            ) from error

    def _as_chat(self, prompt: str | Chat, is_request: bool) -> Chat:
        chat: Chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if (system := self._setup.system) is not None:
            if chat[0]["role"] != "system":
                chat = [{"role": "system", "content": system}, *chat]
            elif not is_request:
                raise ValueError("The prompt has a system message of its own, beside --system.")
        return chat

    def _render(self, prompt: str | Chat, options: dict[str, Any], is_request: bool = False) -> str:
        chat = self._as_chat(prompt, is_request)
        if self._takes_parts:
            chat = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in chat]
        try:
            settings = {"add_generation_prompt": True, **options, "tokenize": False}
            return str(self._tokenizer.apply_chat_template(chat, **settings))
        except (TemplateError, TypeError) as error:
            raise ValueError(f"The chat template refuses the prompt: {error}") from error

    def _check_template(self) -> None:
        text = self._render(_TRIAL_TEXT, self._options)
        if _TRIAL_TEXT not in text:  # some multimodal models read only lists of parts
            self._takes_parts = True
            text = self._render(_TRIAL_TEXT, self._options)
        if (self._setup.system or "").strip() not in text:
            raise ValueError("The chat template ignores --system. Put its text into --template.")
        if self._setup.tools and not self.knows_tools:
            raise ValueError("The chat template ignores --tools.")
        for name in self._setup.chat_template_kwargs or ():
            if name not in str(self._tokenizer.chat_template):
                raise ValueError(f"The chat template has no variable {name!r}.")
