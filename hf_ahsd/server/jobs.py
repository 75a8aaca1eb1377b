"""Turns an HTTP request into a job for each choice. Whatever is wrong with it is found here."""

import dataclasses
import functools
import json
import threading
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from hf_ahsd.config import Divergence
from hf_ahsd.engine.params import SamplingParams
from hf_ahsd.engine.sampling.background_grammar import BackgroundGrammar
from hf_ahsd.executor.model.info import model_info
from hf_ahsd.frontend.schema.grammar import tokenizer_info
from hf_ahsd.io.data.records import as_message
from hf_ahsd.io.loading.pair import Pair
from hf_ahsd.server.chat.formats import format_of, spelled
from hf_ahsd.server.chat.grammars import Demands, GrammarOrder, Markers
from hf_ahsd.server.chat.history import History
from hf_ahsd.server.chat.parsing import AnswerParser, Dialect
from hf_ahsd.server.choice import Choice, PlainText
from hf_ahsd.server.protocol import (
    MOST_CHOICES,
    ApiError,
    Body,
    ChatRequest,
    CompletionRequest,
    Function,
    Tool,
)
from hf_ahsd.server.sampling import Sampling
from hf_ahsd.support.model_kinds import unwrap
from hf_ahsd.support.text_stream import TextStream
from hf_ahsd.support.tokens import added_tokens

if TYPE_CHECKING:
    from hf_ahsd.server.grammar_compiler import GrammarCompiler


@dataclass(frozen=True)
class Job:
    """One choice of a request."""

    prompt: list[int]
    choice: Choice
    sampling: SamplingParams
    #: With None, it is drawn at random.
    seed: int | None
    #: With None, the server's own applies.
    max_divergence: Divergence | None
    prediction: list[int]
    cache_salt: str
    #: PEFT's name for it, if the server has several.
    adapter: str | None = None
    #: Whether the answer starts with the prompt.
    echoes: bool = False


class Planner:
    """The command's options are the defaults of each request."""

    def __init__(
        self, pair: Pair, json_schema: str | None = None, temperature: float | None = None
    ) -> None:
        self._pair, self._setup, self._json_schema = pair, pair.setup, json_schema
        self._info, own = model_info(pair.model), pair.model.generation_config
        self._is_seq2seq = bool(pair.model.config.is_encoder_decoder)
        self._end_tokens = pair.end_tokens
        self._added_tokens = added_tokens(pair.tokenizer)
        self._tools = [Tool.model_validate(each) for each in self._setup.tools or ()]
        self.sampling = Sampling(self._setup, temperature, own, self._info.vocabulary)
        format = format_of(template := pair.prompting.template)
        self._dialect = Dialect(format, pair.tokenizer)
        self._history = History(pair.prompting, format, self._setup.system)
        opening, closing = map(spelled, format.reasoning)
        self._may_reason = closing in self._dialect.tokens or opening.strip() in template

    def jobs(
        self,
        body: Body,
        cache_salt: str,
        adapter: str | None = None,
        is_abandoned: threading.Event | None = None,
    ) -> list[Job]:
        """Raises ApiError. It gives up on a grammar once the request `is_abandoned`."""
        if body.stream_options is not None and not body.stream:
            raise ApiError(400, "stream_options needs stream=true.", "stream_options")
        demands, field = Demands(self._format(body)), "prompt"
        try:
            if isinstance(body, ChatRequest):
                offered, field = [tool.function for tool in body.tools or self._tools], "messages"
                demands = _with_calls(demands, body, offered)
                prompts = [self._chat_prompt(body, offered, demands)]
            else:
                prompts = self._text_prompts(body)
            for prompt in prompts:
                self._check_fits(prompt, field, needs_room=body.max_tokens != 0)
        except ValueError as error:
            raise ApiError(400, str(error), field) from error
        if len(prompts) * body.n > MOST_CHOICES:
            raise ApiError(400, f"A request may ask for {MOST_CHOICES} choices at most.", "prompt")
        grammar = None
        if demands.need_grammar:
            grammar = self._grammar(body, prompts[0], demands, is_abandoned or threading.Event())
        prediction = self._prediction(body)
        seed = self._setup.seed if body.seed is None else body.seed
        return [
            Job(
                prompt,
                self._choice(body, prompt, demands),
                self._sampling(body, prompt, grammar),
                None if seed is None else seed + sample * 2**64,
                0 if _top_logprobs(body) is not None else body.max_divergence,
                prediction,
                cache_salt if adapter is None else f"{cache_salt} {adapter}",
                adapter,
                echoes=isinstance(body, CompletionRequest) and body.echo,
            )
            for prompt in prompts
            for sample in range(body.n)
        ]

    def _sampling(self, body: Body, prompt: list[int], grammar: Any) -> SamplingParams:
        start, top = 1 if self._is_seq2seq else len(prompt), _top_logprobs(body)
        processors = self.sampling.processors(body, start)
        processors += [BackgroundGrammar(grammar)] if grammar else []
        return dataclasses.replace(
            self.sampling.params(body),
            max_new_tokens=min(self._limit(body), self._info.context - start),
            end_tokens=self._ends(body),
            processors=processors,
            logprobs=top is not None,
            prompt_logprobs=top is not None and isinstance(body, CompletionRequest) and body.echo,
            top_logprobs=top or 0,
        )

    def _prediction(self, body: Body) -> list[int]:
        if body.prediction is None:
            return []
        try:
            text = as_message({"role": "user", "content": body.prediction.content})["content"]
            return self._pair.prompting.tokenize(text, special_tokens=False)
        except ValueError as error:
            raise ApiError(400, str(error), "prediction") from error

    def _choice(self, body: Body, prompt: list[int], demands: Demands) -> Choice:
        tokenizer = self._pair.tokenizer
        asked = [body.stop] if isinstance(body.stop, str) else body.stop or []
        stops = [
            *(list(filter(None, asked)) or self._setup.stop or ()),
            *self._pair.prompting.own_stops,
        ]
        # Such a token may have no text, or be taken for a marker.
        whole = {self._added_tokens[stop] for stop in stops if stop in self._added_tokens}
        parser: AnswerParser | PlainText
        if isinstance(body, ChatRequest):
            is_reasoning = self._dialect.reasoning_state(prompt) == "open"
            parser = AnswerParser(self._dialect, demands.functions, is_reasoning)
        else:
            parser = PlainText(TextStream(tokenizer, () if self._is_seq2seq else prompt))
        ends = self._ends(body) | whole
        return Choice(parser, stops, ends, has_one_call=not demands.calls_in_parallel)

    def _ends(self, body: Body) -> frozenset[int]:
        return frozenset() if body.ignore_eos else self._end_tokens

    def _grammar(
        self, body: Body, prompt: list[int], demands: Demands, is_abandoned: threading.Event
    ) -> Any:
        if body.ignore_eos:
            raise ApiError(
                400, "An answer with a format or an enforced tool has to end.", "ignore_eos"
            )
        order = GrammarOrder(demands, is_servers_schema=body.response_format is None)
        if isinstance(body, ChatRequest):
            state = self._dialect.reasoning_state(prompt)
            order = dataclasses.replace(
                order,
                markers=Markers(self._dialect.format, self._dialect.tokens),
                may_reason=self._may_reason and state != "closed",
                is_reasoning=state == "open",
            )
        try:
            return self._compiler.compile(order, is_abandoned)
        except ValueError as error:
            raise ApiError(400, str(error)) from error

    @functools.cached_property
    def _compiler(self) -> "GrammarCompiler":
        from hf_ahsd.server.grammar_compiler import GrammarCompiler  # a chat needs no xgrammar

        model, ends = unwrap(self._pair.model), sorted(self._end_tokens)
        return GrammarCompiler(functools.partial(tokenizer_info, model, self._pair.tokenizer, ends))

    def _chat_prompt(
        self, body: ChatRequest, offered: list[Function], demands: Demands
    ) -> list[int]:
        if body.continue_final_message and demands.need_grammar:
            raise ValueError(
                "A message that has been begun cannot get a format or an enforced tool."
            )
        if len(body.messages) > self._info.context:
            raise ValueError(
                f"There are more messages than the context of {self._info.context} tokens."
            )
        return self._history.prompt(body, offered)

    def _text_prompts(self, body: CompletionRequest) -> list[list[int]]:
        if body.max_tokens == 0 and not body.echo:
            raise ApiError(400, "max_tokens=0 needs echo=true.", "max_tokens")
        if body.echo and self._is_seq2seq:
            raise ApiError(400, "An encoder-decoder does not continue its prompt.", "echo")
        given: Any = body.prompt
        is_one = isinstance(given, str) or not given or isinstance(given[0], int)
        prompts = [given] if is_one else given[: MOST_CHOICES + 1]
        return [self._pair.prompting.tokenize(p) if isinstance(p, str) else p for p in prompts]

    def _check_fits(self, tokens: list[int], field: str, needs_room: bool) -> None:
        if not tokens or not 0 <= min(tokens) <= max(tokens) < self._info.vocabulary:
            raise ValueError("The prompt is empty, or has a token outside the vocabulary.")
        if len(tokens) + needs_room > (context := self._info.context):
            message = f"The prompt has {len(tokens)} tokens, and the model's context is {context}."
            raise ApiError(400, message, field, "context_length_exceeded")

    def _limit(self, body: Body) -> int:
        asked = {body.max_tokens, getattr(body, "max_completion_tokens", None)}
        if len(limits := [limit for limit in asked if limit is not None]) > 1:
            raise ApiError(400, "Give max_tokens or max_completion_tokens, not both.", "max_tokens")
        return limits[0] if limits else self._setup.max_new_tokens

    def _format(self, body: Body) -> str | None:
        if (wanted := body.response_format) is None:
            return self._json_schema
        if (wanted.type == "json_schema") != (wanted.json_schema is not None):
            raise ApiError(400, "The type json_schema goes with json_schema.", "response_format")
        schema = wanted.json_schema.definition if wanted.json_schema else {"type": "object"}
        return None if wanted.type == "text" else json.dumps(schema)


def _with_calls(demands: Demands, body: ChatRequest, offered: list[Function]) -> Demands:
    if body.tool_choice == "none":
        return demands
    named = getattr(getattr(body.tool_choice, "function", None), "name", None)
    functions = [each for each in offered if named in (None, each.name)]
    if must_call := body.tool_choice != "auto":
        if not functions:
            raise ApiError(400, "tool_choice asks for a tool that is not in tools.", "tool_choice")
        if body.response_format and demands.schema:
            raise ApiError(400, "A required tool leaves no answer to format.", "response_format")
    return Demands(
        None if must_call else demands.schema, functions, must_call, body.parallel_tool_calls
    )


def _top_logprobs(body: Body) -> int | None:
    if isinstance(body, CompletionRequest):
        return body.logprobs
    if body.top_logprobs is not None and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs=true.", "top_logprobs")
    return body.top_logprobs or 0 if body.logprobs else None
