"""The Responses API's kinds of tools, each as the plain function that a chat template knows."""

import contextlib
import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag

from hf_ahsd.server.protocol import Function, Items, Json, Strict, note_left_out

_Name = Annotated[str, Field(pattern=r"^[\w.-]{1,128}$")]
#: OpenAI runs these itself, or has trained its own models on them.
_HOSTED = (
    r"^(web_search\w*|file_search|code_interpreter|image_generation|computer\w*|mcp|tool_search"
    r"|local_shell|shell|apply_patch)$"
)
_INPUT = "input"


class FunctionTool(Function):
    type: Literal["function"]
    #: Every tool is shown to the model from the start, and its output is passed on as text.
    defer_loading: bool | None = None
    output_schema: Json | None = None


class CustomTool(Strict):
    """One that takes free text."""

    type: Literal["custom"]
    name: _Name
    description: str = ""
    format: Json | None = None
    defer_loading: bool | None = None


_Callable = Annotated[FunctionTool | CustomTool, Field(discriminator="type")]


class _Namespace(Strict):
    type: Literal["namespace"]
    name: _Name
    description: str = ""
    tools: Items[_Callable]


class _Hosted(BaseModel):
    model_config = ConfigDict(extra="allow")

    type: Annotated[str, Field(pattern=_HOSTED, max_length=64)]


def _kind(tool: Any) -> str:
    kind = tool.get("type") if isinstance(tool, dict) else getattr(tool, "type", None)
    return kind if kind in ("function", "custom", "namespace") else "hosted"


AnyTool = Annotated[
    Annotated[FunctionTool, Tag("function")]
    | Annotated[CustomTool, Tag("custom")]
    | Annotated[_Namespace, Tag("namespace")]
    | Annotated[_Hosted, Tag("hosted")],
    Discriminator(_kind),
]


class OfferedTool(NamedTuple):
    #: As the model sees it.
    function: Function
    name: str
    namespace: str | None = None
    is_custom: bool = False


def flat_name(name: object, namespace: object) -> object:
    return f"{namespace}__{name}" if namespace else name


def offered(tools: list[AnyTool]) -> Iterator[OfferedTool]:
    for tool in tools:
        if isinstance(tool, _Hosted):
            note_left_out(f"the hosted tool {tool.type}, which this server cannot run")
        elif isinstance(tool, _Namespace):
            yield from (_offered(each, tool.name) for each in tool.tools)
        else:
            yield _offered(tool, None)


def _offered(tool: FunctionTool | CustomTool, namespace: str | None) -> OfferedTool:
    fields: Json
    if isinstance(tool, CustomTool):
        text = {"type": "string", "description": "The whole input, as plain text."}
        if definition := (tool.format or {}).get("definition"):
            text["description"] += f" It has to follow this grammar:\n{definition}"
        schema = {"type": "object", "properties": {_INPUT: text}, "required": [_INPUT]}
        fields = {"description": tool.description, "parameters": schema}
    else:
        fields = tool.model_dump(include={"description", "parameters", "strict"})
    function = Function.model_construct(None, name=flat_name(tool.name, namespace), **fields)
    return OfferedTool(function, tool.name, namespace, isinstance(tool, CustomTool))


def custom_arguments(text: object) -> Json:
    return {_INPUT: text}


def custom_input(arguments: str) -> str:
    """The text that the model has given a custom tool, even under another name than ours."""
    with contextlib.suppress(ValueError):  # a call may have been cut off
        given = json.loads(arguments)
        values = [given[_INPUT]] if _INPUT in given else list(given.values())
        if len(values) == 1 and isinstance(values[0], str):
            return values[0]
    return arguments
