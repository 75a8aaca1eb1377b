"""Keeps a user's text from becoming one of a chat template's control tokens."""

import re
import secrets
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class ControlTokens:
    """Keeps spelled-out control tokens text, by a secret break in each, around which it tokenizes.

    transformers' `sanitize_control_tokens` skips a dict's keys, and loses its marks where a
    template prints a dict, as many do with tools.
    """

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", markup: str) -> None:
        """Special tokens count, and those added tokens that `markup` holds."""
        self._tokenizer = tokenizer
        added = getattr(tokenizer, "added_tokens_decoder", {}).values()
        spellings = [
            token.content
            for token in added
            if len(token.content) > 1
            and (token.special or (token.content in markup and not token.content.isspace()))
        ]
        self._first_character = re.compile(f"(?=(?:{_any_of(spellings)})).", re.DOTALL)
        self._break = secrets.token_hex(8)

    def as_text(self, value: object) -> Any:
        """The same text, or lists and dicts of texts, in which no control token will be found."""
        if isinstance(value, str):
            return self._first_character.sub(rf"\g<0>{self._break}", value)
        if isinstance(value, dict):
            return {self.as_text(name): self.as_text(each) for name, each in value.items()}
        return list(map(self.as_text, value)) if isinstance(value, list) else value

    def encode(self, rendered: str) -> list[int]:
        first, *others = rendered.split(self._break)
        # After a line break, or some tokenizers would start each piece with a space.
        texts = [first, *(f"\n{piece}" for piece in ["", *others])] if others else [first]
        tokens, *later = self._tokenizer(texts, add_special_tokens=False, verbose=False)[
            "input_ids"
        ]
        for piece in later[1:]:
            tokens += piece[len(later[0]) :]
        return list(tokens)


def _any_of(spellings: Iterable[str]) -> str:
    return "|".join(map(re.escape, spellings)) or "(?!)"
