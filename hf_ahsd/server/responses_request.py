"""A request to OpenAI's Responses API, and the chat request that means the same."""

import functools
from typing import Any, ClassVar, Literal

from pydantic import Field, model_validator

from hf_ahsd.server.protocol import (
    ApiError,
    ChatRequest,
    Count,
    Effort,
    Items,
    Json,
    Shared,
    StreamOptions,
    Strict,
    TopCount,
    Verbosity,
)
from hf_ahsd.server.responses_tools import (
    AnyTool,
    OfferedTool,
    custom_arguments,
    flat_name,
    offered,
)

_STATEFUL = ("previous_response_id", "conversation", "prompt", "background", "store")
_NO_STATE = (
    "This server stores nothing, so it cannot take {}. Send the whole conversation as input."
)
_LOGPROBS = "message.output_text.logprobs"
_Included = Literal[
    "message.output_text.logprobs",
    "reasoning.encrypted_content",
    "web_search_call.action.sources",
    "web_search_call.results",
]


class TranslatedRequest(ChatRequest):
    """Agents such as Codex send an effort whatever the model is."""

    effort_is_hint: ClassVar[bool] = True


class _NamedTool(Strict):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class _Text(Strict):
    format: Json = Field(default_factory=lambda: {"type": "text"})
    verbosity: Verbosity = "medium"


class _Reasoning(Strict):
    effort: Effort | None = None
    #: The reasoning itself is always given.
    summary: Literal["auto", "concise", "detailed", "none"] | None = None


class ResponsesRequest(Shared):
    input: str | Items[Json]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: Items[AnyTool] = Field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | _NamedTool = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    #: Reasoning comes in the clear, and can be sent back as it is.
    include: Items[_Included] = Field(default_factory=list)
    top_logprobs: TopCount | None = None
    stream_options: StreamOptions | None = None
    truncation: Literal["disabled"] = "disabled"
    store: Literal[False] = False
    background: Literal[False] = False
    chat_template_kwargs: Json = Field(default_factory=dict)
    continue_final_message: bool = False

    @model_validator(mode="before")
    @classmethod
    def _refuse_state(cls, fields: Any) -> Any:
        for name in _STATEFUL:
            if fields.get(name) not in (None, False):
                raise ApiError(400, _NO_STATE.format(name), name)
        return fields

    @functools.cached_property
    def offered_tools(self) -> list[OfferedTool]:
        tools = list(offered(self.tools))
        if len({each.function.name for each in tools}) < len(
            {(x.namespace, x.name) for x in tools}
        ):
            raise ApiError(
                400, "Two tools get the same name when namespaces are flattened.", "tools"
            )
        return tools

    def as_chat(self) -> Json:
        """The fields of a `ChatRequest`."""
        common = type(self).model_fields.keys() & ChatRequest.model_fields.keys()
        fields = self.model_dump(include=common - {"tools", "tool_choice"})
        items = (
            [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        )
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        wanted, choice = dict(self.text.format), self.tool_choice
        return fields | {
            "messages": system + _messages(items),
            "max_tokens": self.max_output_tokens,
            "tools": [_nested(each.function.model_dump()) for each in self.offered_tools],
            "tool_choice": choice
            if isinstance(choice, str)
            else _nested({"name": flat_name(choice.name, choice.namespace)}),
            "response_format": None
            if "format" not in self.text.model_fields_set
            else {"type": wanted.pop("type", None), "json_schema": wanted or None},
            "verbosity": self.text.verbosity,
            "reasoning_effort": self.reasoning.effort,
            "logprobs": _LOGPROBS in self.include or bool(self.top_logprobs),
            "top_logprobs": self.top_logprobs or None,
        }


def _nested(function: Json) -> Json:
    return {"type": "function", "function": function}


def _messages(items: list[Json]) -> list[Json]:
    """The reasoning, the text and the calls of one turn are items of their own, and one message."""
    messages: list[Json] = []

    def turn(must_lack: tuple[str, ...]) -> Json:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(name in last for name in must_lack):
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        kind = item.get("type", "message")
        if kind == "message" and item.get("role") == "assistant":
            turn(must_lack=("content",))["content"] = item.get("content")
        elif kind == "message":
            messages.append({"role": item.get("role"), "content": item.get("content")})
        elif kind == "reasoning":
            parts = item.get("content") or item.get("summary") or []
            if not (isinstance(parts, list) and all(isinstance(each, dict) for each in parts)):
                raise ApiError(400, "The content of reasoning is a list of parts.", "input")
            text = "".join(str(part.get("text", "")) for part in parts)
            turn(must_lack=("reasoning", "content", "tool_calls"))["reasoning"] = text
        elif kind in ("function_call", "custom_tool_call"):
            name, is_custom = flat_name(item.get("name"), item.get("namespace")), "input" in item
            arguments = custom_arguments(item["input"]) if is_custom else item.get("arguments")
            function = {"name": name, "arguments": arguments}
            call = {"id": item.get("call_id"), "function": function}
            turn(must_lack=()).setdefault("tool_calls", []).append(call)
        elif kind in ("function_call_output", "custom_tool_call_output"):
            result = {"tool_call_id": item.get("call_id"), "content": item.get("output")}
            messages.append({"role": "tool", **result})
        elif kind == "item_reference":
            raise ApiError(400, _NO_STATE.format("an item_reference"), "input")
        else:
            raise ApiError(400, f"An item of type {str(kind)[:60]!r} is not supported.", "input")
    return messages
