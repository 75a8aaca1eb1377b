"""The HTTP endpoints."""

import asyncio
import functools
import json
import logging
import time
from collections.abc import AsyncIterator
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

from hf_ahsd.server.access import Access, cache_salt
from hf_ahsd.server.jobs import Planner
from hf_ahsd.server.protocol import ApiError, Body, ChatRequest, CompletionRequest, Json, Shared
from hf_ahsd.server.replies import Reply
from hf_ahsd.server.responses import ResponseReply
from hf_ahsd.server.responses_request import ResponsesRequest
from hf_ahsd.server.service import Run, Service

MOST_BODY_BYTES = 2**22
#: A tool call is sent only when it is whole, and a proxy would hang up on a long silence.
_KEEP_ALIVE_SECONDS = 10.0

Parsed = TypeVar("Parsed", bound=Shared)

_log = logging.getLogger("hf_ahsd.server")


class Api:
    def __init__(self, name: str, planner: Planner, service: Service, access: Access) -> None:
        self._name, self._planner, self._service, self._access = name, planner, service, access
        self._started = int(time.time())
        #: A grammar can take seconds to compile, and other requests must not wait behind it.
        self._grammar_threads = ThreadPoolExecutor(2, "hf_ahsd grammar")

    def application(self) -> Starlette:
        routes = [
            Route("/v1/chat/completions", self._chat, methods=["POST"]),
            Route("/v1/completions", self._complete, methods=["POST"]),
            Route("/v1/responses", self._respond, methods=["POST"]),
            Route("/v1/responses/{rest:path}", _refuse_stored, methods=["GET", "POST", "DELETE"]),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._models),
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
        self._check_name(name := request.path_params.get("name"))
        model = {
            "id": self._name,
            "object": "model",
            "created": self._started,
            "owned_by": "hf_ahsd",
        }
        return JSONResponse(model if name else {"object": "list", "data": [model]})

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
            self._check_name(body.model)
            threads = self._grammar_threads if body.asks_for_grammar else None
            plan = functools.partial(self._planner.jobs, body, cache_salt(caller, body))
            jobs = await asyncio.get_running_loop().run_in_executor(threads, plan)
        except Exception as error:
            raise _as_api_error(error) from None
        run = self._service.start(jobs, arrival)
        reply: Reply | ResponseReply = Reply(body, run, self._name)
        if isinstance(given, ResponsesRequest):
            reply = ResponseReply(given, body, run, self._name)
        watcher = asyncio.create_task(_watch(request, run))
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

    def _check_name(self, name: str | None) -> None:
        """Refuses another model's name.

        It is only compared, so no request can have anything loaded.
        """
        if name not in (None, self._name):
            raise ApiError(404, f"This server has only {self._name!r}.", "model", "model_not_found")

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
    return given, _parse(given.as_chat(), ChatRequest) if isinstance(
        given, ResponsesRequest
    ) else given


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


async def _watch(request: Request, run: Run) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    run.cancel()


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
    _log.error("A request failed.", exc_info=error)
    return ApiError(
        500, f"Generation failed with {type(error).__name__}. The server's log has more."
    )
