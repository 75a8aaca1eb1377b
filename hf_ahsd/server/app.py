"""The HTTP endpoints."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator
from typing import Any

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
from hf_ahsd.server.jobs import Body, Planner
from hf_ahsd.server.protocol import ApiError, ChatRequest, CompletionRequest
from hf_ahsd.server.replies import Reply
from hf_ahsd.server.service import Run, Service

MOST_BODY_BYTES = 2**22

_log = logging.getLogger("hf_ahsd.server")


class Api:
    def __init__(self, name: str, planner: Planner, service: Service, access: Access) -> None:
        self._name, self._planner, self._service, self._access = name, planner, service, access
        self._started = int(time.time())

    def application(self) -> Starlette:
        routes = [
            Route("/v1/chat/completions", self._chat, methods=["POST"]),
            Route("/v1/completions", self._complete, methods=["POST"]),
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

    async def _answer(self, request: Request, kind: type[Body]) -> Response:
        arrival, caller = time.monotonic(), self._access.identify(request)
        self._service.check_room()
        body = _parse(await _read(request), kind)
        self._check_name(body.model)
        jobs = await asyncio.to_thread(self._planner.jobs, body, cache_salt(caller, body))
        run = self._service.start(jobs, arrival)
        reply, watcher = Reply(body, run, self._name), asyncio.create_task(_watch(request, run))
        # Even a stream waits for its first chunk, so that a call that fails at once has a status.
        chunks = reply.chunks()
        try:
            first = await (anext(chunks, None) if body.stream else reply.whole())
        except BaseException as error:
            watcher.cancel()
            run.cancel()
            raise _as_api_error(error) if isinstance(error, Exception) else error from None
        self._service.metrics.responses.labels(200).inc()
        if body.stream:
            events = _as_events(first, chunks, run, watcher)
            return StreamingResponse(
                events, 200, {"Cache-Control": "no-cache"}, "text/event-stream"
            )
        watcher.cancel()
        return JSONResponse(first)

    def _check_name(self, name: str | None) -> None:
        """It is only ever compared, so a request cannot have anything loaded."""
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


def _parse(raw: bytes, kind: type[Body]) -> Body:
    try:
        fields = pydantic.TypeAdapter(dict[str, Any]).validate_json(raw)
        # To OpenAI's clients, null means the default.
        return kind.model_validate(
            {name: value for name, value in fields.items() if value is not None}
        )
    except pydantic.ValidationError as invalid:
        # Of a union's errors, the deepest is about what the client meant.
        first = invalid.errors()[0]["loc"][:1]
        error = max(
            (e for e in invalid.errors() if e["loc"][:1] == first), key=lambda e: len(e["loc"])
        )
        place = ".".join(map(str, error["loc"])) or "The request"
        cause = (
            "this server does not support it"
            if error["type"] == "extra_forbidden"
            else error["msg"]
        )
        raise ApiError(400, f"{place}: {cause}.", str(first[0]) if first else None) from None


async def _watch(request: Request, run: Run) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    run.cancel()


async def _as_events(
    first: Any, rest: AsyncIterator[Any], run: Run, watcher: asyncio.Task[None]
) -> AsyncIterator[str]:
    try:
        yield f"data: {json.dumps(first)}\n\n"
        async for chunk in rest:
            yield f"data: {json.dumps(chunk)}\n\n"
        yield "data: [DONE]\n\n"
    except Exception as error:
        yield f"data: {json.dumps(_as_api_error(error).body)}\n\n"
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
