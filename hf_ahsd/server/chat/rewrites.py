"""Says the same chat in plainer forms, for templates that would refuse it or leave parts out."""

import itertools
import json
from collections.abc import Callable

from hf_ahsd.io.data.records import Chat
from hf_ahsd.server.chat.formats import HERMES, Format, spelled
from hf_ahsd.server.chat.messages import REASONING_FIELDS
from hf_ahsd.server.protocol import Json

_INSTRUCTION = """\
You can call these functions:
{}
To call one, answer with {}."""


def without_reasoning(message: Json) -> Json:
    return {name: value for name, value in message.items() if name not in REASONING_FIELDS}


def systems_as_user(chat: Chat) -> Chat:
    return [each | {"role": "user"} if each["role"] == "system" else each for each in chat]


def with_instruction(chat: Chat, tools: list[Json], format: Format) -> Chat:
    if not tools:
        return chat
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = format.written_call("NAME", {"KEY": "VALUE"})
    if format is HERMES:  # small models that know no tools would copy those words
        example = '<tool_call>{"name": ..., "arguments": {...}}</tool_call>'
    instruction = {"role": "system", "content": _INSTRUCTION.format(listed, example)}
    at = int(chat[0]["role"] == "system")
    return merged([*chat[:at], instruction]) + chat[at:]


def tools_as_text(chat: Chat, format: Format, keeps_results: bool = False) -> Chat:
    """Each call as the model wrote it, so that the prefix cache still holds it."""
    messages = []
    for message in map(dict, chat):
        calls = [format.written_call(**call["function"]) for call in message.pop("tool_calls", ())]
        message["content"] = "\n".join(filter(None, [message["content"], *calls]))
        if message["role"] == "tool" and not keeps_results:
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            message = {"role": "user", "content": result}
        messages.append(message)
    return messages


def texts_in_call_names(chat: Chat, fence: str) -> Chat:
    """Hides a message's text in the name of its first call, for `texts_before_calls` to move."""
    messages = []
    for message in chat:
        if message.get("tool_calls") and message["content"]:
            first, *others = message["tool_calls"]
            name = fence + message["content"].encode().hex() + fence + first["function"]["name"]
            first = first | {"function": first["function"] | {"name": name}}
            message = message | {"content": "", "tool_calls": [first, *others]}
        messages.append(message)
    return messages


def texts_before_calls(prompt: str, fence: str, format: Format) -> str:
    """Puts each hidden text where the model wrote it, which is before its call."""
    start = spelled(format.call[0]).partition("NAME")[0]
    done, *parts = prompt.split(fence)
    for hidden, following in zip(parts[::2], parts[1::2], strict=True):
        if done.endswith(start):  # a result may repeat the name
            done = done.removesuffix(start) + bytes.fromhex(hidden).decode() + start
        done += following
    return done


def with_plain_parameters(tool: Json, is_taken: Callable[[Json], bool]) -> Json:
    """A parameter whose schema the template refuses gets that schema as its description."""
    function = tool["function"]

    def with_properties(properties: Json) -> Json:
        parameters = function["parameters"] | {"properties": properties}
        return tool | {"function": function | {"parameters": parameters}}

    properties = function["parameters"].get("properties")
    if not isinstance(properties, dict) or is_taken(tool):
        return tool
    plain = dict(properties)
    for name, schema in properties.items():
        if not is_taken(with_properties({name: schema})):
            kind = schema.get("type") if isinstance(schema, dict) else None
            plain[name] = {
                "type": kind if isinstance(kind, str) else "any",
                "description": json.dumps(schema, ensure_ascii=False),
            }
    return with_properties(plain)


def one_call_a_turn(chat: Chat) -> Chat:
    """The chat with a turn for each call, and each result straight after its call."""
    messages, left = [], chat[::-1]
    while left:
        message, results = left.pop(), {}
        if len(calls := message.get("tool_calls", ())) < 2:
            messages.append(message)
            continue
        while left and left[-1]["role"] == "tool" and left[-1]["tool_call_id"] not in results:
            result = left.pop()
            results[result["tool_call_id"]] = result
        for at, call in enumerate(calls):
            messages.append(message | {"tool_calls": [call]} | ({"content": ""} if at else {}))
            messages += [results.pop(call["id"])] if call["id"] in results else []
        messages += results.values()
    return messages


def alternating(chat: Chat) -> Chat:
    """The user speaks first, and nobody twice in a row."""
    chat, at = merged(chat), int(chat[0]["role"] == "system")
    has_question = chat[at:] and chat[at]["role"] == "user"
    return chat if has_question else [*chat[:at], {"role": "user", "content": ""}, *chat[at:]]


def merged(chat: Chat) -> Chat:
    messages: Chat = []
    for role, group in itertools.groupby(chat, lambda message: message["role"]):
        neighbours = list(group)
        if role == "tool" or any("tool_calls" in each for each in neighbours[:-1]):
            messages += neighbours
        else:
            texts = filter(None, (each["content"] for each in neighbours))
            messages.append(neighbours[-1] | {"content": "\n\n".join(texts)})
    return messages
