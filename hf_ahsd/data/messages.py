"""A prompt is text or a list of messages, which data sets write in several ways."""

from typing import Any

from hf_ahsd.data.records import with_numbers

Chat = list[dict[str, Any]]

_NO_PROMPT = "the prompt is neither text nor a list of messages with role and content"


def as_prompt(value: Any) -> str | Chat:
    """Raises ValueError with the reason why a row cannot be run."""
    if value is None or value == [] or (isinstance(value, str) and not value.strip()):
        raise ValueError("the prompt is empty")
    if isinstance(value, list):
        return [_as_message(each) for each in value]
    if isinstance(value, dict | bytes):
        raise ValueError(_NO_PROMPT)
    return str(value)


def _as_message(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict) or not isinstance(value.get("role"), str):
        raise ValueError(_NO_PROMPT)
    about_tools = ("tool_call_id", "name") if value["role"] == "tool" else ("tool_calls",)
    extras = {name: with_numbers(value[name]) for name in about_tools if value.get(name)}
    content = value.get("content")
    if content is None and "tool_calls" in extras:
        content = ""
    if isinstance(content, list):
        content = "".join(map(_text_of, content))
    if not isinstance(content, str):
        raise ValueError(_NO_PROMPT)
    return {"role": value["role"], "content": str(content), **extras}


def _text_of(part: Any) -> str:
    if not isinstance(part, dict):
        raise ValueError(_NO_PROMPT)
    if not isinstance(part.get("text"), str):
        raise ValueError(
            f"a message has a part of type {part.get('type')!r}, and only text is read"
        )
    return str(part["text"])
