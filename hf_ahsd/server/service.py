"""Hands jobs to the engine, and passes on what they write."""

import asyncio
import contextlib
import functools
import weakref
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from torch import Tensor

from hf_ahsd.generation.call import Call
from hf_ahsd.hf.enable import Enabled
from hf_ahsd.hf.entry import stock_generate
from hf_ahsd.loading.pair import Pair
from hf_ahsd.server.choice import Choice, Piece
from hf_ahsd.server.jobs import Job
from hf_ahsd.server.metrics import Metrics
from hf_ahsd.server.protocol import ApiError


class Ending(NamedTuple):
    reason: str
    cached_tokens: int


#: A job's index, with more of its text, its end, or what went wrong.
Event = tuple[int, Piece | Ending | Exception]
Send = Callable[[Piece | Ending | Exception], object]


class Service:
    """Jobs wait in the engine's queue, and never for their client, who may read slowly."""

    def __init__(self, pair: Pair, handle: Enabled, most_jobs: int) -> None:
        self.metrics = Metrics(handle.shared.driver.engine)
        self._pair, self._handle = pair, handle
        self._most_jobs, self._jobs = most_jobs, 0
        # Each job's thread prepares its call, and then sleeps between its tokens.
        self._threads = ThreadPoolExecutor(most_jobs, "hf_ahsd call")

    def check_room(self, jobs: int = 1) -> None:
        if self._jobs + jobs > self._most_jobs:
            raise ApiError(429, "The queue is full. Try again later.", code="queue_full")

    def start(self, jobs: Sequence[Job], arrival: float) -> "Run":
        self.check_room(len(jobs))
        run, loop = Run(jobs), asyncio.get_running_loop()
        self._jobs += len(jobs)

        def report(index: int, content: Piece | Ending | Exception) -> None:
            self._jobs -= not isinstance(content, Piece)
            run.events.put_nowait((index, content))

        def send(index: int, content: Piece | Ending | Exception) -> None:
            loop.call_soon_threadsafe(report, index, content)

        for index, job in enumerate(jobs):
            self._threads.submit(self._work, job, run, functools.partial(send, index), arrival)
        return run

    def _work(self, job: Job, run: "Run", send: Send, arrival: float) -> None:
        try:
            ending = self._generate(job, run, send, arrival)
        except Exception as error:
            send(error)
        else:
            send(ending)

    def _generate(self, job: Job, run: "Run", send: Send, arrival: float) -> Ending:
        model, choice = self._pair.model, job.choice
        streamer = _Streamer(choice, send, lambda: self.metrics.note_first_token(arrival))
        arguments = {**self._pair.inputs([job.prompt]), **job.arguments, "streamer": streamer}
        call = Call(model, stock_generate(model), arguments, self._handle.defaults)
        call.is_served, streamer.call = True, weakref.proxy(call)
        try:
            with run.running(call):
                stats = call.execute({})[1]
        except ValueError as error:  # as `generate` names an argument that it cannot take
            if call.has_begun or choice.new_tokens:
                raise
            raise ApiError(400, str(error)) from error
        send(choice.flush())
        reads_all = stats.fallback or model.config.is_encoder_decoder
        cached = 0 if reads_all or not stats.new_tokens else len(job.prompt) - stats.prompt_tokens
        self.metrics.record(stats, len(job.prompt), cached)
        return Ending("stop" if choice.has_stopped else "length", cached)


class _Streamer:
    """Sends a choice's text, and ends its call at a stop string."""

    call: Call

    def __init__(self, choice: Choice, send: Send, on_first_token: Callable[[], None]) -> None:
        self._choice, self._send, self._on_first_token = choice, send, on_first_token
        self._has_prompt = False

    def put(self, tokens: Tensor) -> None:
        for token in tokens.view(-1).tolist() if self._has_prompt else ():
            if not self._choice.new_tokens:
                self._on_first_token()
            if not self._choice.has_stopped:
                self._send(self._choice.add(token))
        self._has_prompt = True
        if self._choice.has_stopped:
            self.call.abort()

    def end(self) -> None:
        pass


class Run:
    """The jobs of one request."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self.jobs = jobs
        self.events: asyncio.Queue[Event | None] = asyncio.Queue()
        self._calls: set[Call] = set()
        self._is_cancelled = False

    @contextlib.contextmanager
    def running(self, call: Call) -> Iterator[None]:
        self._calls.add(call)
        if self._is_cancelled:
            call.abort()
        try:
            yield
        finally:
            self._calls.remove(call)

    def cancel(self) -> None:
        self._is_cancelled = True
        for call in list(self._calls):
            call.abort()
        self.events.put_nowait(None)

    async def __aiter__(self) -> AsyncIterator[tuple[int, Piece | Ending]]:
        left = len(self.jobs)
        while left and (event := await self.events.get()) is not None:
            index, content = event
            if isinstance(content, Exception):
                raise content
            left -= isinstance(content, Ending)
            yield index, content
