"""Starts the jobs of each request, and turns their tokens into pieces of its reply."""

import asyncio
import contextlib
import functools
import itertools
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from typing import NamedTuple

from hf_ahsd.executor.logprobs import TokenLogprob
from hf_ahsd.frontend.routes.enable import Enabled
from hf_ahsd.io.loading.pair import Pair
from hf_ahsd.server.choice import Piece
from hf_ahsd.server.decoders import Abort, Decoders, Progress
from hf_ahsd.server.jobs import Job
from hf_ahsd.server.logprobs import Entry, entry_for
from hf_ahsd.server.metrics import Metrics
from hf_ahsd.server.protocol import ApiError
from hf_ahsd.stats import AHSDStats
from hf_ahsd.support.text_stream import token_texts

_KEPT_FREE = 4  # one slot in so many is kept from the further choices of requests


class Ending(NamedTuple):
    reason: str
    cached_tokens: int = 0
    #: How many tokens of the request's prediction are in the answer.
    predicted: int = 0


#: More of a job's text, its end, or what went wrong.
Content = Piece | Ending | Exception


class Service:
    """Jobs wait in the engine's queue, and never for their client, who may read slowly."""

    def __init__(self, pair: Pair, handle: Enabled, most_jobs: int) -> None:
        self.metrics = Metrics(handle.shared.driver.engine)
        self._pair, self._most_jobs = pair, most_jobs
        self._decoders = Decoders(pair, handle)
        slots = handle.shared.slots or 1
        #: A request's further choices start only while fewer jobs than this have.
        self._room_for_choices = slots - max(slots // _KEPT_FREE, 1)
        #: Those with jobs that have not ended, oldest first.
        self._runs: list[Run] = []

    def check_room(self, jobs: int = 1) -> None:
        if sum(len(run.waiting) + run.active for run in self._runs) + jobs > self._most_jobs:
            raise ApiError(429, "The queue is full. Try again later.", code="queue_full")

    def start(self, jobs: Sequence[Job], arrival: float) -> "Run":
        self.check_room(len(jobs))
        self._runs.append(run := Run(jobs, arrival))
        self._start_jobs()
        return run

    def fail_all(self, error: ApiError) -> None:
        for run in self._runs:
            run.add(0, error)
            run.cancel()

    def _start_jobs(self) -> None:
        """Each request gets one job at once. Those with the fewest share the room that is left."""
        self._runs = [run for run in self._runs if run.waiting or run.active]
        while run := min(
            filter(lambda x: x.waiting, self._runs), key=lambda x: x.active, default=None
        ):
            if run.active and sum(each.active for each in self._runs) >= self._room_for_choices:
                return
            self._start(run, run.waiting.popleft())

    def _start(self, run: "Run", index: int) -> None:
        job, send = run.jobs[index], functools.partial(run.add, index)
        answer = _Answer(job, self._pair, self.metrics, run.arrival, send)
        take = functools.partial(self._take, run, index, answer)
        report = functools.partial(_in_loop, asyncio.get_running_loop(), take)
        try:
            run.aborts[index] = self._decoders.start(job, report)
        except Exception as error:  # it may be another request's end that has started it
            report(Progress(error=error))
        run.active += 1

    def _take(self, run: "Run", index: int, answer: "_Answer", progress: Progress) -> None:
        try:
            answer.take(progress)
        except Exception as error:
            run.add(index, error)
        if progress.stats is not None or progress.error is not None:
            run.active -= 1
            self._start_jobs()
        elif run.jobs[index].choice.has_stopped:
            run.aborts[index]()


def _in_loop(
    loop: asyncio.AbstractEventLoop, take: Callable[[Progress], None], progress: Progress
) -> None:
    with contextlib.suppress(RuntimeError):  # the server has shut down, and nobody listens
        loop.call_soon_threadsafe(take, progress)


class _Answer:
    """One job's reply, while it is put together in the event loop."""

    def __init__(
        self,
        job: Job,
        pair: Pair,
        metrics: Metrics,
        arrival: float,
        send: Callable[[Content], None],
    ) -> None:
        self._job, self._pair, self._metrics = job, pair, metrics
        self._arrival, self._send = arrival, send
        #: The characters of the prompt that stand before the answer. None until they are sent.
        self._echoed: int | None = None if job.echoes else 0

    def take(self, progress: Progress) -> None:
        if progress.error is not None:
            is_usual = isinstance(progress.error, Exception)
            raise progress.error if is_usual else RuntimeError("The engine was interrupted.")
        if self._echoed is None:
            self._echoed = self._echo(progress.prompt_logprobs or ())
        choice = self._job.choice
        for token, logprob in itertools.zip_longest(progress.tokens, progress.logprobs):
            if choice.has_stopped:  # the engine may have been a few tokens ahead
                break
            if not choice.new_tokens:
                self._metrics.note_first_token(self._arrival)
            entry = logprob and entry_for(self._pair.tokenizer, token, logprob)
            self._send_all(choice.add(token, entry))
        if progress.stats is not None:
            self._send_all(choice.cut_off() if choice.new_tokens else [])
            self._send(self._ending(progress.stats))

    def _echo(self, logprobs: Sequence[TokenLogprob]) -> int:
        """Sends the prompt, and returns its length in characters."""
        prompt, tokenizer = self._job.prompt, self._pair.tokenizer
        texts = list(token_texts(tokenizer, prompt, skips_special=True))
        entries: list[Entry] = []
        if self._job.sampling.prompt_logprobs:
            offsets = itertools.accumulate(map(len, texts), initial=0)
            for token, logprob, offset in zip(prompt, [None, *logprobs], offsets, strict=False):
                entries.append(entry_for(tokenizer, token, logprob)._replace(offset=offset))
        self._send(Piece("content", text := "".join(texts), entries))
        return len(text)

    def _send_all(self, pieces: list[Piece]) -> None:
        shift = self._echoed or 0
        for piece in pieces:
            entries = [each._replace(offset=each.offset + shift) for each in piece.logprobs]
            self._send(piece._replace(logprobs=entries))

    def _ending(self, stats: AHSDStats) -> Ending:
        job = self._job
        reads_all = stats.fallback or self._pair.model.config.is_encoder_decoder or job.echoes
        cached = 0 if reads_all or not stats.new_tokens else len(job.prompt) - stats.prompt_tokens
        self._metrics.record(stats, len(job.prompt), cached)
        return Ending(job.choice.finish_reason, cached, stats.predicted)


class Run:
    """The jobs of one request."""

    def __init__(self, jobs: Sequence[Job], arrival: float) -> None:
        self.jobs, self.arrival = jobs, arrival
        #: The numbers of the jobs that have not been started, and how many are running.
        self.waiting, self.active = deque(range(len(jobs))), 0
        self.aborts: dict[int, Abort] = {}
        self.endings: dict[int, Ending] = {}
        self._events: asyncio.Queue[tuple[int, Content] | None] = asyncio.Queue()

    def add(self, index: int, content: Content) -> None:
        self._events.put_nowait((index, content))

    def cancel(self) -> None:
        self.waiting.clear()
        for abort in self.aborts.values():
            abort()
        self._events.put_nowait(None)

    async def __aiter__(self) -> AsyncIterator[tuple[int, Piece | Ending]]:
        while (
            len(self.endings) < len(self.jobs) and (event := await self._events.get()) is not None
        ):
            index, content = event
            if isinstance(content, Exception):
                raise content
            if isinstance(content, Ending):
                self.endings[index] = content
            yield index, content
