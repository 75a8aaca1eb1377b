"""The HTTP endpoints."""

import asyncio
import functools
import json
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import pydantic
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from hf_ahsd.engine.sampling.background_grammar import GrammarTooSlow
from hf_ahsd.server.access import Access, cache_salt
from hf_ahsd.server.jobs import Job, Planner
from hf_ahsd.server.protocol import ApiError, Body, ChatRequest, CompletionRequest, Json, Shared
from hf_ahsd.server.replies import Reply
from hf_ahsd.server.responses import ResponseReply
from hf_ahsd.server.responses_request import ResponsesRequest, TranslatedRequest
from hf_ahsd.server.service import Run, Service

MOST_BODY_BYTES = 2**22
#: A tool call is sent only when it is whole, and a proxy would hang up on a long silence.
_KEEP_ALIVE_SECONDS = 10.0
_MOST_COMPILES = 16

Parsed = TypeVar("Parsed", bound=Shared)

_log = logging.getLogger("hf_ahsd.server")


class Api:
    def __init__(
        self, models: Mapping[str, str | None], planner: Planner, service: Service, access: Access
    ) -> None:
        """`models` has each name that a request may give, the default first, with its adapter."""
        self._adapters, self._planner, self._service, self._access = (
            models,
            planner,
            service,
            access,
        )
        self._started = int(time.time())
        #: They wait for the processes that compile, and other requests must not wait behind them.
        self._grammar_threads = ThreadPoolExecutor(_MOST_COMPILES, "hf_ahsd grammar")
        #: For each request that is being planned: whether nobody waits for it any more.
        self._planning: set[threading.Event] = set()
        self._has_ended = False

    def end_answers(self) -> None:
        """Tells every client that is still waiting that the server is going away."""
        self._has_ended = True
        for is_abandoned in self._planning:
            is_abandoned.set()
        self._service.fail_all(_shutting_down())

    def application(self) -> Starlette:
        routes = [
            Route("/v1/chat/completions", self._chat, methods=["POST"]),
            Route("/v1/completions", self._complete, methods=["POST"]),
            Route("/v1/responses", self._respond, methods=["POST"]),
            Route("/v1/responses/{rest:path}", _refuse_stored, methods=["GET", "POST", "DELETE"]),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._models),
            Route("/load_model", self._load_model, methods=["POST"]),
            Route("/metrics", self._metrics),
            Route("/health", lambda _: JSONResponse({"status": "ok"})),
        ]
        handlers: Any = dict.fromkeys((ApiError, HTTPException), self._refuse)
        cors = Middleware(
            CORSMiddleware, self._access.origins, allow_methods=["GET", "POST"], allow_headers=["*"]
        )
        return Starlette(routes=routes, middleware=[cors], exception_handlers=handlers)

    async def _chat(self, request: Request) -> Response:
        return await self._answer(request, ChatRequest)

    async def _complete(self, request: Request) -> Response:
        return await self._answer(request, CompletionRequest)

    async def _respond(self, request: Request) -> Response:
        return await self._answer(request, ResponsesRequest)

    async def _models(self, request: Request) -> Response:
        self._access.identify(request)
        self._checked_name(wanted := request.path_params.get("name"))
        about = {"object": "model", "created": self._started, "owned_by": "hf_ahsd"}
        models = [{"id": name, **about} for name in self._adapters if wanted in (None, name)]
        return JSONResponse(models[0] if wanted else {"object": "list", "data": models})

    async def _load_model(self, request: Request) -> Response:
        """`transformers chat` asks for this first. Nothing is ever loaded."""
        self._access.identify(request)
        self._checked_name(_parse(await _read(request), Shared).model)
        event = json.dumps({"status": "ready", "cached": True})
        return Response(f"data: {event}\n\n", media_type="text/event-stream")

    async def _metrics(self, request: Request) -> Response:
        self._access.identify(request)
        return Response(
            generate_latest(self._service.metrics.registry), media_type=CONTENT_TYPE_LATEST
        )

    async def _answer(self, request: Request, kind: type[Body | ResponsesRequest]) -> Response:
        arrival, caller = time.monotonic(), self._access.identify(request)
        self._service.check_room()
        raw = await _read(request)
        try:  # in threads, so that a large request holds nobody up
            given, body = await asyncio.to_thread(_understood, raw, kind)
            name = self._checked_name(body.model)
            jobs = await self._plan(request, body, cache_salt(caller, body), self._adapters[name])
        except Exception as error:
            raise _as_api_error(error) from None
        run = self._service.start(jobs, arrival)
        reply: Reply | ResponseReply = Reply(body, run, name)
        if isinstance(given, ResponsesRequest):
            reply = ResponseReply(given, body, run, name)
        watcher = asyncio.create_task(_watch(request, run.cancel))
        # Even a stream waits for its first chunk, so that a call that fails at once has a status.
        chunks = _with_signs_of_life(reply.chunks())
        try:
            first = await (anext(chunks, None) if body.stream else reply.whole())
        except BaseException as error:
            watcher.cancel()
            run.cancel()
            raise _as_api_error(error) if isinstance(error, Exception) else error from None
        self._service.metrics.responses.labels(200).inc()
        if body.stream:
            events = _as_events(reply, first, chunks, run, watcher)
            return StreamingResponse(
                events, 200, {"Cache-Control": "no-cache"}, "text/event-stream"
            )
        watcher.cancel()
        return Response(json.dumps(first), media_type="application/json")

    async def _plan(
        self, request: Request, body: Body, salt: str, adapter: str | None
    ) -> list[Job]:
        self._planning.add(is_abandoned := threading.Event())
        watcher = asyncio.create_task(_watch(request, is_abandoned.set))
        threads = self._grammar_threads if body.asks_for_grammar else None
        plan = functools.partial(self._planner.jobs, body, salt, adapter, is_abandoned)
        try:
            jobs = await asyncio.get_running_loop().run_in_executor(threads, plan)
        finally:
            is_abandoned.set()
            self._planning.remove(is_abandoned)
            watcher.cancel()
        if self._has_ended:
            raise _shutting_down()
        return jobs

    def _checked_name(self, name: str | None) -> str:
        """A name is only compared, so no request can have anything loaded."""
        if name is not None and name not in self._adapters:
            known = ", ".join(map(repr, self._adapters))
            raise ApiError(404, f"This server has only {known}.", "model", "model_not_found")
        return name or next(iter(self._adapters))

    async def _refuse(self, request: Request, error: ApiError | HTTPException) -> Response:
        error = error if isinstance(error, ApiError) else ApiError(error.status_code, error.detail)
        self._service.metrics.responses.labels(error.status).inc()
        return Response(json.dumps(error.body), error.status, media_type="application/json")


async def _read(request: Request) -> bytes:
    too_large = ApiError(413, f"The request is larger than {MOST_BODY_BYTES} bytes.")
    if int(request.headers.get("content-length", 0)) > MOST_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async for piece in request.stream():
            body += piece
            if len(body) > MOST_BODY_BYTES:
                raise too_large
    except ClientDisconnect as error:
        raise ApiError(400, "The request was cut off.") from error
    return bytes(body)


def _understood(raw: bytes, kind: type[Body | ResponsesRequest]) -> tuple[Shared, Body]:
    """The request as it came, and in the planner's terms."""
    given = _parse(raw, kind)
    if isinstance(given, ResponsesRequest):
        return given, _parse(given.as_chat(), TranslatedRequest)
    return given, given


def _parse(given: bytes | Json, kind: type[Parsed]) -> Parsed:
    try:
        if isinstance(given, bytes):
            given = pydantic.TypeAdapter(Json).validate_json(given)
        return kind.model_validate(given)
    except pydantic.ValidationError as invalid:
        errors = invalid.errors(include_url=False, include_input=False)
        # Of a union's errors, the deepest is about what the client meant.
        first = errors[0]["loc"][:1]
        error = max((e for e in errors if e["loc"][:1] == first), key=lambda e: len(e["loc"]))
        place = ".".join(map(str, error["loc"])) or "The request"
        cause = (
            "this server does not support it"
            if error["type"] == "extra_forbidden"
            else error["msg"]
        )
        raise ApiError(400, f"{place}: {cause}.", str(first[0]) if first else None) from None


async def _refuse_stored(request: Request) -> Response:
    raise ApiError(400, "This server stores nothing, so it has no earlier response.")


def _shutting_down() -> ApiError:
    return ApiError(503, "The server is shutting down. Try again later.", code="shutting_down")


async def _watch(request: Request, on_hang_up: Callable[[], None]) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    on_hang_up()


async def _with_signs_of_life(chunks: AsyncIterator[Json]) -> AsyncIterator[Json | None]:
    """Gives None whenever no chunk has come for a while."""
    while True:
        waiting = asyncio.ensure_future(anext(chunks, None))
        try:
            while not (await asyncio.wait([waiting], timeout=_KEEP_ALIVE_SECONDS))[0]:
                yield None
        finally:
            waiting.cancel()
        if (chunk := waiting.result()) is None:
            return
        yield chunk


async def _as_events(
    reply: Reply | ResponseReply,
    first: Json | None,
    rest: AsyncIterator[Json | None],
    run: Run,
    watcher: asyncio.Task[None],
) -> AsyncIterator[str]:
    def event(chunk: Json | None) -> str:
        if chunk is None:
            return ": writing\n\n"
        name = f"event: {chunk['type']}\n" if "type" in chunk else ""
        return f"{name}data: {json.dumps(chunk)}\n\n"

    try:
        yield event(first)
        async for chunk in rest:
            yield event(chunk)
        yield reply.end_of_stream
    except Exception as error:
        yield event(reply.failure(_as_api_error(error).body["error"]))
    finally:
        watcher.cancel()
        run.cancel()


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, GrammarTooSlow):
        return ApiError(400, str(error), code="schema_too_complex")
    _log.error("A request failed.", exc_info=error)
    return ApiError(
        500, f"Generation failed with {type(error).__name__}. The server's log has more."
    )
