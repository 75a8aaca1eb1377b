"""Runs jobs on the model, a limited number at a time, and hands on what they write."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from hf_ahsd.loading.pair import Pair
from hf_ahsd.server.choice import Piece
from hf_ahsd.server.jobs import Job
from hf_ahsd.server.metrics import Metrics
from hf_ahsd.server.protocol import ApiError


class Ending(NamedTuple):
    reason: str
    cached_tokens: int


#: A job's index, with more of its text, its end, or what went wrong.
Event = tuple[int, Piece | Ending | Exception]


class Service:
    """Jobs never wait for their client, so one that reads slowly holds up nobody."""

    def __init__(self, pair: Pair, slots: int, most_waiting: int) -> None:
        self.metrics = Metrics()
        self._pair = pair
        self._slots = asyncio.Semaphore(slots)
        self._threads = ThreadPoolExecutor(slots, "hf_ahsd call")
        self._most_jobs = slots + most_waiting
        self._tasks: set[asyncio.Task[None]] = set()

    def check_room(self, jobs: int = 1) -> None:
        if len(self._tasks) + jobs > self._most_jobs:
            raise ApiError(429, "The queue is full. Try again later.", code="queue_full")

    def start(self, jobs: Sequence[Job], arrival: float) -> "Run":
        self.check_room(len(jobs))
        run = Run(jobs)
        for index in range(len(jobs)):
            self._tasks.add(task := asyncio.create_task(self._work(run, index, arrival)))
            task.add_done_callback(self._tasks.discard)
            run.waiting[index] = task
        return run

    async def _work(self, run: "Run", index: int, arrival: float) -> None:
        job, loop = run.jobs[index], asyncio.get_running_loop()

        def send(piece: Piece) -> None:
            loop.call_soon_threadsafe(run.events.put_nowait, (index, piece))
            if job.choice.new_tokens == 1 and not timed:
                timed.append(True)
                self.metrics.first_token.observe(time.monotonic() - arrival)

        timed: list[bool] = []
        with self.metrics.waiting.track_inprogress():
            await self._slots.acquire()
        del run.waiting[index]
        try:
            job.choice.send = send
            with self.metrics.running.track_inprogress():
                ending = await loop.run_in_executor(self._threads, self._generate, job)
            run.events.put_nowait((index, ending))
        except Exception as error:
            run.events.put_nowait((index, error))
        finally:
            del job.choice.send  # which refers back to the job
            self._slots.release()

    def _generate(self, job: Job) -> Ending:
        pair = self._pair
        stats = pair.model.generate(**pair.inputs([job.prompt]), **job.arguments).ahsd_stats
        job.choice.flush()
        reads_all = stats.fallback or pair.model.config.is_encoder_decoder
        cached = 0 if reads_all else len(job.prompt) - stats.prompt_tokens
        self.metrics.record(stats, len(job.prompt), cached)
        return Ending("stop" if job.choice.has_stopped else "length", cached)


class Run:
    """The jobs of one request."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self.jobs = jobs
        self.events: asyncio.Queue[Event | None] = asyncio.Queue()
        self.waiting: dict[int, asyncio.Task[None]] = {}

    def cancel(self) -> None:
        for job in self.jobs:
            job.choice.is_cancelled = True
        while self.waiting:
            self.waiting.popitem()[1].cancel()
        self.events.put_nowait(None)

    async def __aiter__(self) -> AsyncIterator[tuple[int, Piece | Ending]]:
        left = len(self.jobs)
        while left and (event := await self.events.get()) is not None:
            index, content = event
            if isinstance(content, Exception):
                raise content
            left -= isinstance(content, Ending)
            yield index, content
