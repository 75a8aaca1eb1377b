"""Turns prompts into token ids, and new tokens into text."""

import functools
import inspect
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase, StopStringCriteria

from hf_ahsd.io.data.records import Chat
from hf_ahsd.io.loading.control_tokens import ControlTokens
from hf_ahsd.io.loading.setup import Setup
from hf_ahsd.support.aliases import Keywords
from hf_ahsd.support.tokens import as_token_set

_MOST_CHARACTERS = 4_000_000
_MOST_CHARACTERS_A_TOKEN = 64  # real text has about four
_USUAL_MARKERS = "<think></think><tool_call></tool_call><tool_response></tool_response>"
_TRIAL_TEXT = "a trial prompt"
_TRIAL_FUNCTION = {"description": "", "parameters": {"type": "object", "properties": {}}}
_TRIAL_TOOL = {"type": "function", "function": {"name": "a_trial_tool", **_TRIAL_FUNCTION}}


class Prompting:
    """Raises ValueError for an option that the chat template would ignore."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        setup: Setup,
        context: int,
        own_stops: Sequence[str] = (),
    ) -> None:
        """`own_stops` are the stop strings of the model's generation config."""
        self.own_stops, self.stops = own_stops, [*(setup.stop or ()), *own_stops]
        self._tokenizer = tokenizer
        self._setup = setup
        self._most_characters = min(_MOST_CHARACTERS, _MOST_CHARACTERS_A_TOKEN * context)
        self.has_template = not setup.no_chat_template and bool(tokenizer.chat_template)
        self.options = {"tools": setup.tools, **(setup.chat_template_kwargs or {})}
        #: The source of every template that the tokenizer has.
        self.template = str(tokenizer.chat_template or "")
        self._takes_parts = False
        if self.has_template:
            self._check_template()
        elif setup.tools or setup.chat_template_kwargs:
            raise ValueError("--tools and --chat-template-kwargs need a chat template in use.")

    @property
    def end_tokens(self) -> frozenset[int]:
        """The tokenizer's own, and the special token with which the template ends an answer."""
        own = as_token_set(self._tokenizer.eos_token_id)
        # With gpt-oss's channels, that token may end the reasoning too.
        if not self.has_template or "<|channel|>" in self.template:
            return own
        chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": _TRIAL_TEXT}]
        try:
            text = self.render(chat, self.options | {"add_generation_prompt": False})
        except ValueError:
            return own
        after = text.partition(_TRIAL_TEXT)[2].lstrip()
        added = self._tokenizer.added_tokens_decoder.items()
        return own | {id for id, each in added if each.special and after.startswith(each.content)}

    def encode(self, prompt: str | Chat) -> list[int]:
        """Raises ValueError for a prompt that cannot be tokenized."""
        self.check_text(prompt)
        chat = self._as_chat(prompt)
        if self.has_template:
            self._check_all_is_shown(chat)
            as_text = self.control_tokens.as_text
            chat = [each if each["role"] == "assistant" else as_text(each) for each in chat]
            return self.control_tokens.encode(self.render(chat, self.options))
        if [each["role"] for each in chat] not in (["user"], ["system", "user"]):
            raise ValueError("The prompt is a list of messages, and no chat template is in use.")
        return self.tokenize("\n\n".join(each["content"] for each in chat if each["content"]))

    def render(self, chat: Chat, options: Keywords) -> str:
        """Raises ValueError if the template refuses the chat."""
        if self._takes_parts:
            chat = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in chat]
        try:
            settings = {"add_generation_prompt": True, **options, "tokenize": False}
            return str(self._tokenizer.apply_chat_template(chat, **settings))
        except (TemplateError, TypeError, LookupError, ArithmeticError) as error:
            raise ValueError(f"The chat template refuses the prompt: {error}") from error

    def check_variables(self, names: Iterable[str]) -> None:
        """Any that `apply_chat_template` takes for itself could replace the template."""
        own = inspect.signature(self._tokenizer.apply_chat_template).parameters.keys() - {
            "documents"
        }
        for name in names:
            if name in (*own, "messages") or not re.search(
                rf"\b{re.escape(name)}\b", self.template
            ):
                raise ValueError(f"The chat template has no variable {name!r} to set.")

    @functools.cached_property
    def control_tokens(self) -> ControlTokens:
        return ControlTokens(self._tokenizer, self.template + _USUAL_MARKERS)

    def tokenize(self, text: str, special_tokens: bool = True) -> list[int]:
        self.check_text(text)
        return list(
            self._tokenizer(text, add_special_tokens=special_tokens, verbose=False)["input_ids"]
        )

    @functools.cached_property
    def knows_tools(self) -> bool:
        """Whether the chat template shows tools to the model."""
        options = self.options | {"tools": [_TRIAL_TOOL]}
        return self.has_template and "a_trial_tool" in self.render(
            self._as_chat(_TRIAL_TEXT), options
        )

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

    def check_text(self, prompt: object) -> None:
        text = prompt if isinstance(prompt, str) else json.dumps(prompt, ensure_ascii=False)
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

    def _as_chat(self, prompt: str | Chat) -> Chat:
        chat: Chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if (system := self._setup.system) is None:
            return chat
        if chat[0]["role"] == "system":
            raise ValueError("The prompt has a system message of its own, beside --system.")
        return [{"role": "system", "content": system}, *chat]

    def _check_all_is_shown(self, chat: Chat) -> None:
        """Many templates leave out a role or a call that they do not know, without a word."""
        if len(chat) == 1 and chat[0]["role"] == "user":
            return
        marked, causes = [], {}
        for number, message in enumerate(chat, 1):
            mark = f"mark_{number}_"
            if calls := message.get("tool_calls"):
                trial_call = {"type": "function", "function": {"name": mark, "arguments": {}}}
                marked.append(message | {"tool_calls": [calls[0] | trial_call]})
                causes[mark] = f"the tool calls of message {number}"
            else:
                marked.append(message | {"content": mark})
                causes[mark] = f"message {number}, whose role is {message['role']}"
        text = self.render(marked, self.options)
        if left_out := [cause for mark, cause in causes.items() if mark not in text]:
            raise ValueError(f"The chat template would leave out {left_out[0]}.")

    def _check_template(self) -> None:
        variables = self._setup.chat_template_kwargs or {}
        self.check_variables(variables.keys() - {"add_generation_prompt"})
        text = self.render(chat := self._as_chat(_TRIAL_TEXT), self.options)
        if _TRIAL_TEXT not in text:  # some multimodal models read only lists of parts
            self._takes_parts = True
            text = self.render(chat, self.options)
        if (self._setup.system or "").strip() not in text:
            raise ValueError("The chat template ignores --system. Put its text into --template.")
        if self._setup.tools and not self.knows_tools:
            raise ValueError("The chat template ignores --tools.")
