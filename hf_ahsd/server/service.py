"""Starts the jobs of each request, and turns their tokens into pieces of its reply."""

import asyncio
import contextlib
import functools
import itertools
from collections.abc import AsyncIterator, Callable, Sequence
from typing import NamedTuple

from hf_ahsd.executor.logprobs import TokenLogprob
from hf_ahsd.frontend.routes.enable import Enabled
from hf_ahsd.io.loading.pair import Pair
from hf_ahsd.server.choice import Piece
from hf_ahsd.server.decoders import Abort, EngineDecoder, GenerateDecoder, Progress
from hf_ahsd.server.jobs import Job
from hf_ahsd.server.logprobs import Entry, entry_for
from hf_ahsd.server.metrics import Metrics
from hf_ahsd.server.protocol import ApiError
from hf_ahsd.stats import AHSDStats
from hf_ahsd.support.text_stream import token_texts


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
        self._pair, self._most_jobs, self._jobs = pair, most_jobs, 0
        self._engine = EngineDecoder.for_model(pair, handle)
        self._generate = GenerateDecoder(pair, handle)

    def check_room(self, jobs: int = 1) -> None:
        if self._jobs + jobs > self._most_jobs:
            raise ApiError(429, "The queue is full. Try again later.", code="queue_full")

    def start(self, jobs: Sequence[Job], arrival: float) -> "Run":
        self.check_room(len(jobs))
        run, loop = Run(jobs), asyncio.get_running_loop()
        for index, job in enumerate(jobs):
            answer = _Answer(
                job, self._pair, self.metrics, arrival, functools.partial(run.add, index)
            )
            report = functools.partial(
                _in_loop, loop, functools.partial(self._take, run, index, answer)
            )
            is_scored = job.sampling.prompt_logprobs and len(job.prompt) > 1
            if not job.sampling.max_new_tokens and not is_scored:
                report(Progress(stats=AHSDStats()))
                run.aborts.append(lambda: None)
            elif self._engine is not None and self._engine.takes(job):
                run.aborts.append(self._engine.start(job, report))
            else:
                run.aborts.append(self._generate.start(job, report))
            self._jobs += 1
        return run

    def _take(self, run: "Run", index: int, answer: "_Answer", progress: Progress) -> None:
        is_last = progress.stats is not None or progress.error is not None
        self._jobs -= is_last
        try:
            answer.take(progress)
        except Exception as error:
            run.add(index, error)
        if run.jobs[index].choice.has_stopped and not is_last:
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

    def __init__(self, jobs: Sequence[Job]) -> None:
        self.jobs = jobs
        #: For each job that has been started.
        self.aborts: list[Abort] = []
        self.endings: dict[int, Ending] = {}
        self._events: asyncio.Queue[tuple[int, Content] | None] = asyncio.Queue()

    def add(self, index: int, content: Content) -> None:
        self._events.put_nowait((index, content))

    def cancel(self) -> None:
        for abort in self.aborts:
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
