"""Hands jobs to the engine, and passes on what they write."""

import asyncio
import contextlib
import functools
import itertools
import weakref
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from torch import Tensor

from hf_ahsd.frontend.call import Call
from hf_ahsd.frontend.routes.enable import Enabled
from hf_ahsd.frontend.routes.entry import stock_generate
from hf_ahsd.io.loading.pair import ONE_ANSWER, Pair
from hf_ahsd.server.choice import Piece
from hf_ahsd.server.jobs import Job
from hf_ahsd.server.logprobs import Dictation, Entry
from hf_ahsd.server.metrics import Metrics
from hf_ahsd.server.protocol import ApiError
from hf_ahsd.stats import AHSDStats
from hf_ahsd.support.devices import execution_device, working_on
from hf_ahsd.support.text_stream import token_texts


class Ending(NamedTuple):
    reason: str
    cached_tokens: int = 0
    #: How many tokens of the request's prediction are in the answer.
    predicted: int = 0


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
            with working_on(execution_device(self._pair.model)):
                ending = self._generate(job, run, send, arrival)
        except Exception as error:
            send(error)
        else:
            send(ending)

    def _generate(self, job: Job, run: "Run", send: Send, arrival: float) -> Ending:
        choice, echoed = job.choice, self._echo(job, run, send) if job.echoes else 0
        if not job.arguments["max_new_tokens"]:
            self.metrics.record(AHSDStats(), len(job.prompt), 0)
            return Ending("length")

        def send_all(pieces: list[Piece]) -> None:
            for piece in pieces:
                entries = [each._replace(offset=each.offset + echoed) for each in piece.logprobs]
                send(piece._replace(logprobs=entries))

        def take(token: int) -> bool:
            if not choice.new_tokens:
                self.metrics.note_first_token(arrival)
            send_all(choice.add(token))
            return not choice.has_stopped

        stats = self._call(job.prompt, job.arguments, run, take)
        send_all(choice.cut_off())
        reads_all = stats.fallback or self._pair.model.config.is_encoder_decoder or job.echoes
        cached = 0 if reads_all or not stats.new_tokens else len(job.prompt) - stats.prompt_tokens
        self.metrics.record(stats, len(job.prompt), cached)
        return Ending(choice.finish_reason, cached, stats.predicted)

    def _echo(self, job: Job, run: "Run", send: Send) -> int:
        """Send the prompt, and return its length in characters.

        To score it, the model is made to write it, and so it shares passes as any answer does.
        """
        prompt, entries = job.prompt, []
        if (recorder := job.choice.recorder) is not None:
            entries.append(Entry(recorder.logprob(prompt[0], None)))
            arguments = {
                name: job.arguments[name] for name in (*ONE_ANSWER, "use_cache", "cache_salt")
            }
            arguments |= {"do_sample": False, "repetition_penalty": 1.0, "eos_token_id": None}
            arguments |= {
                "logits_processor": [recorder, Dictation(prompt)],
                "prediction": prompt[1:],
            }
            arguments |= {"max_new_tokens": len(prompt) - 1, "return_dict_in_generate": False}

            def take(token: int) -> bool:
                entries.append(recorder.entry(token))
                return True

            if prompt[1:]:
                self._call(prompt[:1], arguments, run, take)
            if len(entries) < len(prompt):
                raise ApiError(400, "The prompt does not fit into --max-kv-memory.", "prompt")
        texts = list(token_texts(self._pair.tokenizer, prompt, skips_special=True))
        offsets = itertools.accumulate(map(len, texts), initial=0)
        entries = [entry._replace(offset=at) for entry, at in zip(entries, offsets, strict=False)]
        send(Piece("content", text := "".join(texts), entries))
        return len(text)

    def _call(
        self, prompt: list[int], arguments: dict[str, Any], run: "Run", take: Callable[[int], bool]
    ) -> AHSDStats:
        """`take` gets each new token, and says whether to go on."""
        model, streamer = self._pair.model, _Streamer(take)
        arguments = {**self._pair.inputs([prompt]), **arguments, "streamer": streamer}
        call = None
        try:
            call = Call(model, stock_generate(model), arguments, self._handle.defaults)
            call.is_served, streamer.call = True, weakref.proxy(call)
            with run.running(call):
                return call.execute({})[1]
        except ValueError as error:  # as `generate` names an argument that it cannot take
            if streamer.tokens or (call and call.has_begun):
                raise
            raise ApiError(400, str(error)) from error


class _Streamer:
    call: Call

    def __init__(self, take: Callable[[int], bool]) -> None:
        self.tokens = 0
        self._take, self._has_prompt, self._goes_on = take, False, True

    def put(self, tokens: Tensor) -> None:
        for token in tokens.view(-1).tolist() if self._has_prompt else ():
            self.tokens += 1
            self._goes_on = self._goes_on and self._take(token)
        self._has_prompt = True
        if not self._goes_on:
            self.call.abort()

    def end(self) -> None:
        pass


class Run:
    """The jobs of one request."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self.jobs = jobs
        self.events: asyncio.Queue[Event | None] = asyncio.Queue()
        self.endings: dict[int, Ending] = {}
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
        while len(self.endings) < len(self.jobs) and (event := await self.events.get()) is not None:
            index, content = event
            if isinstance(content, Exception):
                raise content
            if isinstance(content, Ending):
                self.endings[index] = content
            yield index, content
