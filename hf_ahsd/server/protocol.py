"""The requests that the server takes, in OpenAI's terms. A field that is not here is refused."""

import functools
import json
import logging
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag, model_validator

MOST_CHOICES = 16

Penalty = Annotated[float, Field(ge=-2, le=2)]
Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1)]
StopString = Annotated[str, Field(max_length=256)]
TopCount = Annotated[int, Field(ge=0, le=20)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]
Json = dict[str, Any]
T = TypeVar("T")
#: Checking stops at the first bad item, since a million errors would take gigabytes.
Items = Annotated[list[T], Field(fail_fast=True)]


#: The settings of a generation config that a request has too, with their names there.
_GENERATION_SETTINGS = {"max_new_tokens": "max_tokens", "stop_strings": "stop"} | {
    name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
}
_ABOUT_THE_MODEL = ("transformers_version", "bos_token_id", "eos_token_id", "pad_token_id")


class ApiError(Exception):
    """An error that reaches the client in OpenAI's form."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        kinds = {
            401: "authentication_error",
            403: "permission_error",
            429: "rate_limit_error",
            500: "server_error",
            503: "server_error",
        }
        kind = kinds.get(status, "invalid_request_error")
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def __reduce__(self) -> tuple[object, ...]:
        error = self.body["error"]
        return ApiError, (self.status, error["message"], error["param"], error["code"])


@functools.lru_cache(64)
def note_left_out(what: str) -> None:
    """Logs once what a request asks for that is only a hint, or only OpenAI can run."""
    logging.getLogger("hf_ahsd.server").warning("Requests go on without %s.", what)


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: object) -> object:
        """Drops null fields, which mean the default. One unknown field is enough to refuse."""
        if not isinstance(fields, dict):
            return fields
        known = {field.alias or name for name, field in cls.model_fields.items()}
        given = [name for name, value in fields.items() if value is not None]
        unknown = [name for name in given if name not in known]
        return {name: fields[name] for name in [*known.intersection(given), *unknown[:1]]}


class StreamOptions(Strict):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class JsonSchema(Strict):
    name: str = ""
    description: str | None = None
    definition: Json = Field(alias="schema")
    strict: bool | None = None  # a schema is always enforced


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Function(Strict):
    name: Annotated[str, Field(pattern=r"^[\w.-]{1,128}$")]
    description: str = ""
    parameters: Json | None = None
    strict: bool | None = None


class Tool(Strict):
    type: Literal["function"]
    function: Function


class Prediction(Strict):
    type: Literal["content"]
    content: str | Items[Json]


class Shared(Strict):
    """What every endpoint takes."""

    model: str | None = None
    stream: bool = False
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Share | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    prediction: Prediction | None = None
    #: These change nothing, since there is one tier and nothing is stored.
    metadata: Json | None = None
    client_metadata: Json | None = None
    prompt_cache_retention: Literal["in_memory", "in-memory", "24h"] | None = None
    service_tier: Literal["auto", "default", "flex", "scale", "priority"] | None = None
    #: Requests share the prefix cache only if these, and `cache_salt`, are the same.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None

    # OpenAI has none of these.
    cache_salt: str | None = None
    max_divergence: Share | Literal["balanced"] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=10)] | None = None
    ignore_eos: bool = False


class _Completion(Shared):
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    stop: StopString | Annotated[Items[StopString], Field(max_length=16)] | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    frequency_penalty: Penalty = 0
    presence_penalty: Penalty = 0
    logit_bias: Json = {}

    @property
    def asks_for_grammar(self) -> bool:
        return self.response_format is not None


class ChatRequest(_Completion):
    #: Whether an effort that the chat template has no setting for is left out, and not refused.
    effort_is_hint: ClassVar[bool] = False

    messages: Annotated[Items[Json], Field(min_length=1)]
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopCount | None = None
    tools: Items[Tool] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    verbosity: Verbosity = "medium"
    modalities: Items[Literal["text"]] = []
    store: Literal[False] = False

    # OpenAI has none of these.
    chat_template_kwargs: Json = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_generation_config(cls, fields: Any) -> Any:
        """`transformers chat` sends its settings as the JSON text of a generation config."""
        if not isinstance(fields, dict) or fields.get("generation_config") is None:
            return fields
        config = (fields := dict(fields)).pop("generation_config")
        config = json.loads(config) if isinstance(config, str) else config
        if not isinstance(config, dict):
            raise ValueError("generation_config must be a JSON object")
        given = {name: value for name, value in config.items() if name not in _ABOUT_THE_MODEL}
        if given.pop("do_sample", True) is False:
            given["temperature"] = 0
        if unknown := sorted(given.keys() - _GENERATION_SETTINGS.keys()):
            raise ApiError(
                400,
                f"generation_config has {unknown[0][:60]!r}, which is not supported.",
                "generation_config",
            )
        own = {name: value for name, value in fields.items() if value is not None}
        return {_GENERATION_SETTINGS[name]: value for name, value in given.items()} | own

    @property
    def asks_for_grammar(self) -> bool:
        is_strict = any(tool.function.strict for tool in self.tools)
        return super().asks_for_grammar or is_strict or self.tool_choice not in ("none", "auto")


def _kind_of_prompt(prompt: object) -> str:
    first = prompt[0] if isinstance(prompt, list) and prompt else None
    kinds: dict[type, str] = {str: "texts", list: "lists"}
    return kinds.get(type(first), "ids") if isinstance(prompt, list) else "text"


class CompletionRequest(_Completion):
    prompt: Annotated[
        Annotated[str, Tag("text")]
        | Annotated[Items[str], Tag("texts")]
        | Annotated[Items[int], Tag("ids")]
        | Annotated[Items[Items[int]], Tag("lists")],
        Discriminator(_kind_of_prompt),
    ]
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    logprobs: TopCount | None = None
    echo: bool = False
    best_of: Literal[1] = 1


Body = ChatRequest | CompletionRequest
