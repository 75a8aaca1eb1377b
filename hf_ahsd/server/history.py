"""Turns a request's messages into a prompt, in a form that the model's chat template takes."""

import contextlib
import functools
import hashlib
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from hf_ahsd.data.records import Chat, as_message
from hf_ahsd.loading.prompting import Prompting
from hf_ahsd.server.formats import HERMES, Format, spelled
from hf_ahsd.server.protocol import ChatRequest, Function, Json

_ROLES = ("system", "user", "assistant", "tool")
#: Templates know a message's reasoning by one of these names.
_REASONING = ("reasoning_content", "reasoning", "thinking")
#: The last five are what clients add to a reply before they send it back.
_FIELDS = {"role", "content", "name", "tool_calls", "tool_call_id", *_REASONING}
_FIELDS |= {"parsed", "refusal", "annotations", "id", "provider_specific_fields"}
_THINKING_ALOUD = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)
_INSTRUCTION = """\
You can call these functions:
{}
To call one, answer with <tool_call>{{"name": ..., "arguments": {{...}}}}</tool_call>."""
_TRIAL = "a_trial_text"


class History:
    def __init__(self, prompting: Prompting, format: Format, system: str | None) -> None:
        """`system` serves for requests that have no system message."""
        self._prompting, self._format, self._system = prompting, format, system

    def prompt(self, body: ChatRequest, functions: Sequence[Function]) -> list[int]:
        """Raises ValueError. Whatever the request's texts spell out, they stay text."""
        prompting = self._prompting
        if not prompting.has_template:
            raise ValueError("The prompt is a list of messages, and no chat template is in use.")
        chat, tools = self._messages(body), list(map(_as_tool, functions))
        variables = self._variables(body)
        prompting.check_text([chat, tools, variables])
        chat, tools, variables = prompting.control_tokens.as_text([chat, tools, variables])
        begun = chat.pop() if body.continue_final_message else None
        if not chat or (begun and (begun["role"] != "assistant" or "tool_calls" in begun)):
            raise ValueError(
                "continue_final_message needs a question, and then an assistant's text."
            )
        refusals = []
        for messages, offered in self._forms(chat, tools):
            try:
                text = prompting.render(messages, variables | {"tools": offered or None})
            except ValueError as error:
                refusals.append(error)
            else:
                return prompting.control_tokens.encode(self._continued(text, begun))
        raise refusals[0]

    def _messages(self, body: ChatRequest) -> Chat:
        chat = list(map(_as_message, body.messages))
        if self._system is not None and chat[0]["role"] != "system":
            chat.insert(0, {"role": "system", "content": self._system})
        names = {c["id"]: c["function"]["name"] for m in chat for c in m.get("tool_calls", ())}
        for message in chat:
            if message["role"] == "tool" and message["tool_call_id"] in names:
                message.setdefault("name", names[message["tool_call_id"]])
        return chat

    def _variables(self, body: ChatRequest) -> Json:
        prompting, variables = self._prompting, dict(self._prompting.options)
        prompting.check_variables(body.chat_template_kwargs)
        if body.add_generation_prompt not in (None, not body.continue_final_message):
            raise ValueError(
                "add_generation_prompt is false with continue_final_message, and only then."
            )
        if (effort := body.reasoning_effort) is not None:
            settings = {
                "reasoning_effort": effort,
                "enable_thinking": effort not in ("none", "minimal"),
            }
            settings = {
                name: value for name, value in settings.items() if name in prompting.template
            }
            if not settings and effort != "none":
                raise ValueError("This model's chat template has no setting for reasoning_effort.")
            variables |= settings
        return variables | body.chat_template_kwargs

    def _forms(self, chat: Chat, tools: list[Json]) -> Iterator[tuple[Chat, list[Json]]]:
        """Ever plainer forms of the same chat. The first leaves out nothing that it says."""
        leading = list(itertools.takewhile(lambda message: message["role"] == "system", chat))
        later = chat[len(leading) :]
        chat = _merged(leading) + (later if self._shows["system"] else _systems_as_user(later))
        if not self._prompting.knows_tools:
            chat, tools = _with_instruction(chat, tools), []
        if not (self._shows["calls"] and self._shows["results"]):
            chat = _tools_as_text(chat, self._format, self._shows["results"])
        elif not self._shows["second calls"]:
            chat = _one_call_a_turn(chat)
        yield chat, tools
        yield (chat := [_without_reasoning(message) for message in chat]), tools
        yield (chat := _alternating(chat)), tools
        yield (chat := _alternating(_tools_as_text(chat, self._format))), tools
        yield (chat := _with_instruction(chat, tools)), []
        yield _alternating(_systems_as_user(chat)), []

    @functools.cached_property
    def _shows(self) -> dict[str, bool]:
        """Some templates leave these out without a word."""
        question = {"role": "user", "content": "Hi"}

        def turn(names: list[str], result: str = "") -> Chat:
            calls = [{"function": {"name": name}} for name in names]
            asking = _as_message({"role": "assistant", "tool_calls": calls})
            return [question, asking, _as_message({"role": "tool", "content": result, "name": "f"})]

        late = [
            question,
            {"role": "assistant", "content": "Hi"},
            {"role": "system", "content": _TRIAL},
        ]
        chats = {
            "calls": turn([_TRIAL]),
            "second calls": turn(["f", _TRIAL]),
            "results": turn(["f"], _TRIAL),
            "system": [*late, question],
        }
        texts = {name: self._rendered(chat) for name, chat in chats.items()}
        if texts["results"] == self._rendered([*turn(["f"])[:2], question | {"content": _TRIAL}]):
            texts["results"] = ""  # the model could not tell one from the user's words
        return {name: _TRIAL in text for name, text in texts.items()}

    def _rendered(self, chat: Chat) -> str:
        try:
            return self._prompting.render(chat, {})
        except ValueError:
            return ""

    def _continued(self, text: str, begun: Json | None) -> str:
        """The prompt, and the start of the answer as the model would have written it."""
        if begun is None:
            return text
        opening, closing = map(spelled, self._format.reasoning)
        is_open, reasoning = text.rstrip().endswith(opening.rstrip()), begun.get("reasoning", "")
        if is_open or reasoning:
            text += (
                opening * (not is_open)
                + reasoning
                + closing
                + spelled(self._format.after_reasoning)
            )
        return text + spelled(self._format.answer_opening) + str(begun["content"])


def _as_tool(function: Function) -> Json:
    parameters = function.parameters or {"type": "object", "properties": {}}
    described = {"name": function.name, "description": function.description}
    return {"type": "function", "function": described | {"parameters": parameters}}


def _as_message(given: Json) -> Json:
    given = {name: value for name, value in given.items() if value not in (None, [])}
    if unknown := sorted(given.keys() - _FIELDS):
        raise ValueError(f"A message has the field {unknown[0]!r}, which is not supported.")
    role = "system" if given.get("role") == "developer" else given.get("role")
    if role not in _ROLES:
        raise ValueError(f"A message's role must be one of {', '.join(_ROLES)}.")
    message = as_message({"role": role, "content": given.get("content", given.get("refusal", ""))})
    message |= {"name": str(given["name"])} if "name" in given else {}
    if role == "tool":
        message["tool_call_id"] = _short_id(given.get("tool_call_id"))
    if role == "assistant":
        reasoning = next((given[name] for name in _REASONING if name in given), "")
        if aloud := _THINKING_ALOUD.match(message["content"]):
            reasoning, message["content"] = aloud[1].strip(), message["content"][aloud.end() :]
        message |= dict.fromkeys(_REASONING, str(reasoning)) if reasoning else {}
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


def _short_id(given: Any) -> str:
    """Mistral's templates want nine letters or digits."""
    is_short = re.fullmatch("[A-Za-z0-9]{9}", text := str(given))
    return text if is_short else hashlib.sha256(text.encode(errors="replace")).hexdigest()[:9]


def _without_reasoning(message: Json) -> Json:
    return {name: value for name, value in message.items() if name not in _REASONING}


def _systems_as_user(chat: Chat) -> Chat:
    return [each | {"role": "user"} if each["role"] == "system" else each for each in chat]


def _with_instruction(chat: Chat, tools: list[Json]) -> Chat:
    if not tools:
        return chat
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    instruction = {"role": "system", "content": _INSTRUCTION.format(listed)}
    at = int(chat[0]["role"] == "system")
    return _merged([*chat[:at], instruction]) + chat[at:]


def _tools_as_text(chat: Chat, format: Format, keeps_results: bool = False) -> Chat:
    """Each call as the model wrote it, so that the prefix cache still holds it."""
    before, after = map(spelled, (format if format.style == "json" else HERMES).call)

    def written(name: str, arguments: Json) -> str:
        return before.replace("NAME", name) + json.dumps(arguments, ensure_ascii=False) + after

    messages = []
    for message in map(dict, chat):
        calls = [written(**call["function"]) for call in message.pop("tool_calls", ())]
        message["content"] = "\n".join(filter(None, [message["content"], *calls]))
        if message["role"] == "tool" and not keeps_results:
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            message = {"role": "user", "content": result}
        messages.append(message)
    return messages


def _one_call_a_turn(chat: Chat) -> Chat:
    """With each result straight after its call."""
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


def _alternating(chat: Chat) -> Chat:
    """The user speaks first, and nobody twice in a row."""
    chat, at = _merged(chat), int(chat[0]["role"] == "system")
    has_question = chat[at:] and chat[at]["role"] == "user"
    return chat if has_question else [*chat[:at], {"role": "user", "content": ""}, *chat[at:]]


def _merged(chat: Chat) -> Chat:
    messages: Chat = []
    for role, group in itertools.groupby(chat, lambda message: message["role"]):
        neighbours = list(group)
        if role == "tool" or any("tool_calls" in each for each in neighbours[:-1]):
            messages += neighbours
        else:
            texts = filter(None, (each["content"] for each in neighbours))
            messages.append(neighbours[-1] | {"content": "\n\n".join(texts)})
    return messages
