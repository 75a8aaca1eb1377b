"""Checks the messages and tools that clients send, and shapes them as chat templates expect."""

import contextlib
import hashlib
import json
import re
from typing import Any

from hf_ahsd.io.data.records import as_message
from hf_ahsd.server.protocol import Function, Json

_ROLES = ("system", "user", "assistant", "tool")
#: Templates know a message's reasoning by one of these names.
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
#: The last five are what clients add to a reply before they send it back.
_FIELDS = {"role", "content", "name", "tool_calls", "tool_call_id", *REASONING_FIELDS}
_FIELDS |= {"parsed", "refusal", "annotations", "id", "provider_specific_fields"}
_THINKING_ALOUD = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)


def template_tool(function: Function) -> Json:
    parameters = function.parameters or {"type": "object", "properties": {}}
    described = {"name": function.name, "description": function.description}
    return {"type": "function", "function": described | {"parameters": parameters}}


def template_message(given: Json) -> Json:
    given = {name: value for name, value in given.items() if value not in (None, [])}
    if unknown := sorted(given.keys() - _FIELDS):
        raise ValueError(f"A message has the field {unknown[0]!r}, which is not supported.")
    role = "system" if given.get("role") == "developer" else given.get("role")
    if role not in _ROLES:
        raise ValueError(f"A message's role must be one of {', '.join(_ROLES)}.")
    if isinstance(content := given.get("content", given.get("refusal", "")), list):
        content = "\n".join(as_message({"role": role, "content": [x]})["content"] for x in content)
    message = as_message({"role": role, "content": content})
    message |= {"name": str(given["name"])} if "name" in given else {}
    if role == "tool":
        message["tool_call_id"] = _short_id(given.get("tool_call_id"))
    if role == "assistant":
        reasoning = next((given[name] for name in REASONING_FIELDS if name in given), "")
        if aloud := _THINKING_ALOUD.match(message["content"]):
            reasoning, message["content"] = aloud[1].strip(), message["content"][aloud.end() :]
        message |= dict.fromkeys(REASONING_FIELDS, str(reasoning)) if reasoning else {}
    if calls := given.get("tool_calls"):
        if role != "assistant" or not isinstance(calls, list):
            raise ValueError("tool_calls is a list in an assistant's message.")
        message["tool_calls"] = list(map(_as_call, calls))
    return message


def _as_call(given: Any) -> Json:
    """OpenAI sends the arguments as text, and chat templates take an object."""
    function = given.get("function") if isinstance(given, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ValueError("Each of tool_calls needs a function, with its name.")
    arguments: Any = function.get("arguments") or {}
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        arguments = json.loads(arguments) or {}
    if not isinstance(arguments, dict):  # as of a call that was cut off
        arguments = {"invalid_arguments": arguments}
    function = {"name": function["name"], "arguments": arguments}
    return {"id": _short_id(given.get("id")), "type": "function", "function": function}


def _short_id(given: object) -> str:
    """Mistral's templates want nine letters or digits."""
    is_short = re.fullmatch("[A-Za-z0-9]{9}", text := str(given))
    return text if is_short else hashlib.sha256(text.encode(errors="replace")).hexdigest()[:9]
