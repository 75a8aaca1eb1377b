"""Tool calls: how a model is told of tools, the grammar of a call, and finding calls in text."""

import json
import re
import uuid
from collections.abc import Sequence
from typing import Any

from hf_ahsd.data.records import Chat
from hf_ahsd.server.protocol import Function

#: Where a call may begin, in the formats of Hermes and Qwen, Llama 3, and Mistral.
CALL_START = re.compile(r"[<{\[]|```")
_WRAPPING = re.compile(r"</?tool_call>|\[TOOL_CALLS\]|```(json)?")
_INSTRUCTION = """\
You can call these functions:
{}
To call one, answer with <tool_call>{{"name": ..., "arguments": {{...}}}}</tool_call>."""


def with_tools_as_text(chat: Chat, functions: Sequence[Function]) -> Chat:
    """For a chat template that knows no tools, or else it would leave all this out."""
    messages = []
    for message in chat:
        calls = [each.get("function", each) for each in message.get("tool_calls", ())]
        text = message["content"] + "".join(
            f"<tool_call>{json.dumps(c)}</tool_call>" for c in calls
        )
        if message["role"] == "tool":
            messages.append({"role": "user", "content": f"<tool_response>{text}</tool_response>"})
        else:
            messages.append({"role": message["role"], "content": text})
    if not functions:
        return messages
    instruction = _INSTRUCTION.format(
        "\n".join(f.model_dump_json(exclude_none=True) for f in functions)
    )
    if messages[0]["role"] == "system":
        instruction = f"{messages.pop(0)['content']}\n\n{instruction}"
    return [{"role": "system", "content": instruction}, *messages]


def call_schema(functions: Sequence[Function]) -> dict[str, Any]:
    """The JSON schema of one call to any of the functions."""
    options, definitions = [], {}
    for at, function in enumerate(functions):
        # Its references count from its own root, which is about to move.
        text = json.dumps(function.parameters or {"type": "object", "properties": {}})
        definitions[f"f{at}"] = json.loads(text.replace('"$ref": "#', f'"$ref": "#/$defs/f{at}'))
        fields = {"name": {"const": function.name}, "arguments": {"$ref": f"#/$defs/f{at}"}}
        options.append({"type": "object", "properties": fields, "required": list(fields)})
    return {"anyOf": options, "$defs": definitions}


def find_calls(text: str, functions: Sequence[Function]) -> tuple[str, list[dict[str, Any]]]:
    """The text without its calls, and those in OpenAI's form."""
    names, decoder = {function.name for function in functions}, json.JSONDecoder()
    calls: list[dict[str, Any]] = []
    rest, kept_from = "", 0
    for start in (found.start() for found in re.finditer(r"[{\[]", text)):
        if start < kept_from:
            continue
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            continue
        found = [_as_call(each, names) for each in (value if isinstance(value, list) else [value])]
        if found and all(found):
            calls += filter(None, found)
            rest, kept_from = rest + text[kept_from:start], end
    return (_WRAPPING.sub("", rest + text[kept_from:]).strip() if calls else text), calls


def _as_call(value: Any, names: set[str]) -> dict[str, Any] | None:
    if not isinstance(value, dict) or str(value.get("name")) not in names:
        return None
    if not isinstance(arguments := value.get("arguments", value.get("parameters")), dict):
        return None
    function = {"name": value["name"], "arguments": json.dumps(arguments, ensure_ascii=False)}
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
