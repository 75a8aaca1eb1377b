"""Turns a row into an example: its prompt, its references and what is carried along."""

import ast
import contextlib
import json
import re
import string
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas

from hf_ahsd.io.data.records import (
    CONVERSATION_COLUMNS,
    TOO_DEEP,
    Chat,
    DamagedRow,
    Record,
    SheetError,
    as_message,
    as_prompt,
    cell,
    is_chat,
    is_too_deep,
    normalized,
    with_numbers,
)
from hf_ahsd.support.aliases import Json


@dataclass
class Example:
    prompt: str | Chat = ""
    references: list[str] = field(default_factory=list)
    category: str | None = None
    #: Why the row cannot be run.
    error: str | None = None
    kept: Json = field(default_factory=dict)


class Examples(list[Example]):
    #: The columns that the prompts came from.
    columns: Sequence[str] = ()


@dataclass(frozen=True)
class Layout:
    """Which columns of a row hold what."""

    #: The one without which a row has no prompt.
    prompt: str
    #: All that make the prompt. Without a template, they are joined as paragraphs.
    parts: Sequence[str]
    template: str | None
    system: str | None
    reference: str | None
    kept: Sequence[str]


def as_example(row: Record, layout: Layout) -> Example:
    if isinstance(row, str):
        return Example(error=row)
    if is_too_deep(row):
        return Example(error=TOO_DEEP)
    category = cell(row, "category")
    example = Example(category=str(category) if category else None)
    kept = {name: with_numbers(cell(row, name)) for name in layout.kept}
    example.kept = json.loads(json.dumps(kept, default=str))
    try:
        if isinstance(row, DamagedRow):
            raise ValueError(row.cause)
        prompt, reference = _prompt_of(row, layout), _value(row, layout.reference)
        if _is_turns(prompt):
            # A user's turns, as in Spec-Bench. The first is answered, by the first reference.
            prompt = prompt[0]
            reference = reference[0] if isinstance(reference, list) and reference else reference
        example.references = _texts_of(reference)
        prompt, answer = _without_answer(as_prompt(prompt))
        example.prompt = _with_system(prompt, _as_text(_value(row, layout.system)))
        if answer and layout.reference is None:
            example.references = [answer]
    except ValueError as error:
        example.error = str(error)
    return example


def _value(row: Json, column: str | None) -> object:
    value = None if column is None else cell(row, column)
    if isinstance(value, SheetError):
        raise ValueError(f"the cell under {column!r} holds {value}")
    return None if pandas.isna(value) is True else value


def _as_text(value: object) -> str:
    if isinstance(value, list | dict):
        return json.dumps(with_numbers(value), ensure_ascii=False, default=str)
    return "" if value is None else str(value)


def _prompt_of(row: Json, layout: Layout) -> Any:
    if layout.template is not None:
        return _filled_template(layout.template, row)
    value = _value(row, column := layout.prompt)
    if len(layout.parts) > 1 and _as_text(value).strip():
        texts = (_as_text(_value(row, part)) for part in layout.parts)
        return "\n\n".join(text for text in texts if text.strip())
    if not isinstance(value, str) or not value.lstrip().startswith("["):
        return value
    written, is_expected = _parsed(value), normalized(column) in CONVERSATION_COLUMNS
    if is_chat(written) or (is_expected and isinstance(written, list)):
        return written
    if re.match(r"\s*\[\s*[{'\"]" if is_expected else r"\s*\[\s*\{\s*.role.\s*:", value):
        raise ValueError(f"the cell under {column!r} looks like messages, but is not valid JSON")
    return value


def _filled_template(template: str, row: Json) -> str | None:
    """Values are put in as text, and never read as a template themselves."""
    pieces, has_content = [], False
    for literal, name, _, _ in string.Formatter().parse(template):
        pieces += [literal, _as_text(_value(row, name))]
        has_content |= bool(pieces[-1].strip())
    return "".join(pieces) if has_content else None


def _parsed(text: str) -> Any:
    """A list or a dict that was saved in a cell, as JSON or as pandas prints it. Or else None."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        # NumPy parts dicts by a line break, with no comma.
        value = ast.literal_eval(re.sub(r"\}\n \{", "}, {", text.strip()))
        # It leaves the commas out between strings too, which Python would join into one.
        return None if _is_turns(value) and repr(value) != text.strip() else value
    return None


def _is_turns(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(each, str) for each in value)


def _without_answer(prompt: str | Chat) -> tuple[str | Chat, str]:
    """A fine-tuning file's chats end with the answer that the model is to give."""
    answer = ""
    while isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
        prompt, answer = prompt[:-1], prompt[-1]["content"]
        if all(message["role"] == "system" for message in prompt):
            raise ValueError("the messages hold an answer, but no question")
    return prompt, answer


def _with_system(prompt: str | Chat, system: str) -> str | Chat:
    if not system.strip():
        return prompt
    chat: Chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if chat[0]["role"] != "system":
        return [{"role": "system", "content": system}, *chat]
    if chat[0]["content"] != system:
        raise ValueError("the system column and the first message hold different system prompts")
    return chat


def _texts_of(reference: Any) -> list[str]:
    """Every answer that a reference accepts."""
    reference = reference.tolist() if hasattr(reference, "tolist") else reference
    if isinstance(reference, str) and reference.lstrip().startswith(("[", "{")):
        # Any other JSON may well be the very text that is wanted.
        if is_chat(written := _parsed(reference)) or re.search("['\"]answer_start['\"]", reference):
            reference = written or {}
    if is_chat(messages := [reference] if isinstance(reference, dict) else reference):
        if (last := as_message(messages[-1]))["role"] != "assistant":
            raise ValueError("the reference's last message is not the assistant's")
        return _texts_of(last["content"])
    if isinstance(reference, list | tuple):
        return [text for each in reference for text in _texts_of(each)]
    if isinstance(reference, dict) and "text" in reference:  # as in SQuAD
        return _texts_of(reference["text"])
    if isinstance(reference, dict | bytes):
        raise ValueError(
            "the reference is neither text nor messages. To use one of its fields, give "
            "--reference-column as column.field"
        )
    return [] if pandas.isna(reference) or reference == "" else [str(reference)]
