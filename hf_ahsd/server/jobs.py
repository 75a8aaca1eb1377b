"""Turns a request into calls of `generate`. Whatever is wrong with it is found here, beforehand."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

from hf_ahsd.data.records import Chat, as_prompt
from hf_ahsd.generation.callbacks.schema import schema_text
from hf_ahsd.introspect.traits import read_traits
from hf_ahsd.loading.pair import ONE_ANSWER, Pair
from hf_ahsd.server.choice import Choice, Penalties
from hf_ahsd.server.protocol import (
    MOST_CHOICES,
    ApiError,
    ChatRequest,
    CompletionRequest,
    Function,
    Tool,
)
from hf_ahsd.server.tools import call_schema, with_tools_as_text
from hf_ahsd.support.tokens import as_token_set

MOST_SCHEMA_BYTES = 2**16
_MOST_REPEATS = 10_000  # a grammar spells each one out
_REPEAT_KEYWORDS = ("minItems", "maxItems", "minLength", "maxLength", "minProperties")
_ROLES = ("system", "user", "assistant", "tool")
_MESSAGE_FIELDS = {"role", "content", "name", "tool_calls", "tool_call_id"}
_COLDEST = 1e-4  # below this, logits overflow when they are divided, so decoding is greedy

Body = ChatRequest | CompletionRequest


@dataclass
class Job:
    """One call of `generate`, for one choice."""

    prompt: list[int]
    choice: Choice
    arguments: dict[str, Any]
    #: The functions whose calls to look for in the text.
    functions: list[Function]


class Planner:
    """The command's options are the defaults of each request."""

    def __init__(self, pair: Pair, json_schema: str | None = None) -> None:
        self._pair, self._setup, self._json_schema = pair, pair.setup, json_schema
        self._traits, self._own = read_traits(pair.model), pair.model.generation_config
        self._end_tokens = as_token_set(self._own.eos_token_id) or as_token_set(
            pair.tokenizer.eos_token_id
        )
        self._tools = [Tool.model_validate(each) for each in self._setup.tools or ()]

    def jobs(self, body: Body, cache_salt: str) -> list[Job]:
        if body.stream_options is not None and not body.stream:
            raise ApiError(400, "stream_options needs stream=true.", "stream_options")
        functions: list[Function] = []
        schema = self._format(body)
        if isinstance(body, ChatRequest):
            offered = [tool.function for tool in body.tools or self._tools]
            functions, is_required = _callable(body, offered)
            if functions and body.response_format and schema and is_required:
                raise ApiError(
                    400, "A required tool leaves no answer to format.", "response_format"
                )
            schema = _checked(call_schema(functions), "tools") if is_required else schema
            prompts, top = [self._chat_prompt(body, offered)], _top_logprobs(body)
        else:
            prompts, top = self._text_prompts(body), body.logprobs
        if len(prompts) * body.n > MOST_CHOICES:
            raise ApiError(400, f"A request may ask for {MOST_CHOICES} choices at most.", "prompt")
        return [
            self._job(body, prompt, sample, top, schema, functions, cache_salt)
            for prompt in prompts
            for sample in range(body.n)
        ]

    def _job(
        self,
        body: Body,
        prompt: list[int],
        sample: int,
        top: int | None,
        schema: str | None,
        functions: list[Function],
        cache_salt: str,
    ) -> Job:
        is_seq2seq = self._pair.model.config.is_encoder_decoder
        stops = [body.stop] if isinstance(body.stop, str) else body.stop or self._setup.stop or []
        stops = [*stops, *self._pair.prompting.own_stops]
        context = () if isinstance(body, ChatRequest) or is_seq2seq else prompt
        choice = Choice(self._pair.tokenizer, context, stops, self._end_tokens, top)
        processors: list[Any] = [] if top is None else [choice.note_scores]
        if body.frequency_penalty or body.presence_penalty:
            start = 1 if is_seq2seq else len(prompt)
            processors.append(Penalties(start, body.frequency_penalty, body.presence_penalty))
        seed = self._setup.seed if body.seed is None else body.seed
        given = {
            "seed": None if seed is None else seed + sample * 2**64,
            "max_divergence": body.max_divergence,
            "repetition_penalty": body.repetition_penalty or self._setup.repetition_penalty,
            "sequence_bias": self._biases(body) or None,
            "eos_token_id": sorted(self._end_tokens) or None,
            "json_schema": schema,
            "cache_salt": cache_salt,
        }
        arguments = {name: value for name, value in given.items() if value is not None}
        arguments |= self._sampling(body) | {"max_new_tokens": self._limit(body, len(prompt))}
        arguments |= {"return_dict_in_generate": False, "use_cache": True, **ONE_ANSWER}
        arguments["logits_processor"] = processors
        return Job(prompt, choice, arguments, functions)

    def _chat_prompt(self, body: ChatRequest, functions: list[Function]) -> list[int]:
        prompting = self._pair.prompting
        try:
            chat = [_as_message(each) for each in body.messages]
            tools = [
                {"type": "function", "function": f.model_dump(exclude_none=True)} for f in functions
            ]
            if not prompting.knows_tools:
                chat, tools = with_tools_as_text(chat, functions), []
            return self._fitting(prompting.encode(chat, tools or None, is_request=True), "messages")
        except ValueError as error:
            raise ApiError(400, str(error), "messages") from error

    def _text_prompts(self, body: CompletionRequest) -> list[list[int]]:
        given: Any = body.prompt
        is_one = isinstance(given, str) or not given or isinstance(given[0], int)
        try:
            return [
                self._fitting(
                    self._pair.prompting.tokenize(each) if isinstance(each, str) else each, "prompt"
                )
                for each in ([given] if is_one else given[: MOST_CHOICES + 1])
            ]
        except ValueError as error:
            raise ApiError(400, str(error), "prompt") from error

    def _fitting(self, tokens: list[int], field: str) -> list[int]:
        if not tokens or not 0 <= min(tokens) <= max(tokens) < self._traits.vocabulary:
            raise ValueError("The prompt is empty, or has a token outside the vocabulary.")
        if len(tokens) >= (context := self._traits.context):
            message = f"The prompt has {len(tokens)} tokens, and the model's context is {context}."
            raise ApiError(400, message, field, "context_length_exceeded")
        return tokens

    def _limit(self, body: Body, prompt_tokens: int) -> int:
        asked = getattr(body, "max_completion_tokens", None)
        if asked and body.max_tokens not in (None, asked):
            raise ApiError(400, "Give max_tokens or max_completion_tokens, not both.", "max_tokens")
        used = 1 if self._pair.model.config.is_encoder_decoder else prompt_tokens
        return int(
            min(asked or body.max_tokens or self._setup.max_new_tokens, self._traits.context - used)
        )

    def _sampling(self, body: Body) -> dict[str, Any]:
        def setting(name: str, neutral: float) -> Any:
            values = (getattr(source, name) for source in (body, self._setup, self._own))
            return next((value for value in values if value is not None), neutral)

        if (temperature := setting("temperature", 1.0)) < _COLDEST:
            return {"do_sample": False}
        truncation = {"top_p": float(setting("top_p", 1)), "top_k": setting("top_k", 0)}
        if self._setup.min_p is not None:
            truncation["min_p"] = self._setup.min_p
        return {"do_sample": True, "temperature": float(temperature), **truncation}

    def _biases(self, body: Body) -> dict[tuple[int], float]:
        for token in body.logit_bias:
            if not (token.isdecimal() and len(token) < 10 and int(token) < self._traits.vocabulary):
                raise ApiError(
                    400, f"logit_bias has {token[:20]!r}, which is no token id.", "logit_bias"
                )
        return {(int(token),): float(bias) for token, bias in body.logit_bias.items()}

    def _format(self, body: Body) -> str | None:
        if (wanted := body.response_format) is None:
            return self._json_schema
        if (wanted.type == "json_schema") != (wanted.json_schema is not None):
            raise ApiError(400, "The type json_schema goes with json_schema.", "response_format")
        schema = wanted.json_schema.definition if wanted.json_schema else {"type": "object"}
        return None if wanted.type == "text" else _checked(schema, "response_format")


def _callable(body: ChatRequest, offered: list[Function]) -> tuple[list[Function], bool]:
    """The functions that may be called, and whether one has to be."""
    if body.tool_choice in ("none", "auto"):
        return offered if body.tool_choice == "auto" else [], False
    named = getattr(getattr(body.tool_choice, "function", None), "name", None)
    if not (functions := [each for each in offered if named in (None, each.name)]):
        raise ApiError(400, "tool_choice asks for a tool that is not in tools.", "tool_choice")
    return functions, True


def _top_logprobs(body: ChatRequest) -> int | None:
    if body.top_logprobs is not None and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs=true.", "top_logprobs")
    return body.top_logprobs or 0 if body.logprobs else None


def _as_message(given: dict[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in given.items() if value not in (None, [])}
    if unknown := sorted(given.keys() - _MESSAGE_FIELDS):
        raise ValueError(f"A message has the field {unknown[0]!r}, which is not supported.")
    role = "system" if given.get("role") == "developer" else given.get("role")
    if role not in _ROLES:
        raise ValueError(f"A message's role must be one of {', '.join(_ROLES)}.")
    [message] = cast(Chat, as_prompt([given | {"role": role}]))
    try:  # OpenAI sends a call's arguments as text, and chat templates take an object
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    except (KeyError, TypeError, RecursionError) as error:
        raise ValueError(
            "Each of tool_calls needs a function, with its arguments as JSON."
        ) from error
    return message | ({"name": str(given["name"])} if "name" in given else {})


def _checked(schema: dict[str, Any], field: str) -> str:
    if len(json.dumps(schema)) > MOST_SCHEMA_BYTES:
        raise ApiError(400, f"The schema is larger than {MOST_SCHEMA_BYTES} bytes.", field)
    for name, value in _keywords(schema):
        if name == "$ref" and isinstance(value, str) and not value.startswith("#"):
            raise ApiError(400, "A $ref may point only into the schema itself.", field)
        if name in _REPEAT_KEYWORDS and isinstance(value, int | float) and value > _MOST_REPEATS:
            raise ApiError(400, f"{name} may be {_MOST_REPEATS} at most.", field)
    try:
        return schema_text(schema)
    except ValueError as error:
        # xgrammar begins its messages with a time, and the path of its own source file.
        raise ApiError(400, re.sub(r"\[[\d:]+\] \S+: ", "", str(error)), field) from error


def _keywords(value: Any) -> Iterator[tuple[object, Any]]:
    if isinstance(value, dict | list):
        for name, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield name, each
            yield from _keywords(each)
