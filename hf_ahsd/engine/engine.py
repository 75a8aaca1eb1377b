"""The one queue of requests, and the loop that admits them, runs them and lets them go."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch

from hf_ahsd.engine.memory import Demand
from hf_ahsd.engine.request import Request, RequestOutput, Spec
from hf_ahsd.engine.sequence.row import Row
from hf_ahsd.engine.speculator import Speculator
from hf_ahsd.executor.kv.prefixes import PrefixCache

_HEADROOM = 32  # tokens for each row, so that a newcomer is not set aside again at once


class DoesNotFit(ValueError):
    """A request needs more memory than `max_kv_memory`, even alone."""


class Engine:
    """Any thread may add or abort a request. One thread at a time calls `step`.

    Requests are admitted in order. One that needs another speculator waits until none is running.
    When the running ones outgrow `max_kv_memory`, the newest is set aside, and later reads its
    text again.
    """

    def __init__(
        self, max_kv_memory: int | None = None, prefix_cache: PrefixCache | None = None
    ) -> None:
        self.max_kv_memory, self.prefix_cache = max_kv_memory, prefix_cache
        self._lock = threading.Lock()
        self._waiting: deque[Request] = deque()
        #: With their rows that are not done, oldest first.
        self._running: dict[Request, list[Row]] = {}
        self._spec: Spec | None = None
        self._speculator: Speculator | None = None

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def has_work(self) -> bool:
        with self._lock:
            requests = [*self._running, *self._waiting]
            is_lent = any(not request.rows for request in self._running)
        return any(each.is_aborted for each in requests) or (bool(requests) and not is_lent)

    def check_fits(self, request: Request) -> None:
        """Raises ValueError if it could not fit even alone."""
        if not self._fits({request: request.rows}, ahead=request.sure_growth):
            raise self._too_large(request, request.sure_growth)

    def add_request(self, request: Request) -> None:
        self.check_fits(request)
        with self._lock:
            self._waiting.append(request)

    def abort(self, request: Request) -> None:
        """Has a request leave at the start of the next step, with the tokens that it has."""
        request.is_aborted = True

    def step(self) -> Iterator[RequestOutput]:
        """One chunk of the prompts and one round. Tokens come out as soon as they are final."""
        try:
            yield from self._drop_aborted()
            yield from self._make_room()
            yield from self._admit()
            groups = list(filter(None, self._running.values()))
            if self._speculator is not None and groups:
                # As decorators they hold only while the step runs, and not while it pauses.
                mode = torch.inference_mode(self._speculator.in_inference_mode)
                yield from mode(torch.no_grad()(self._decode))(self._speculator, groups)
                yield from self._retire()
        except BaseException as error:  # such as a lack of memory, which no single request caused
            with self._lock:
                failed, self._running = list(self._running), {}
            self._spec = self._speculator = None
            for request in failed:
                request.observer.on_abandon()
            if isinstance(error, GeneratorExit) or not failed:
                raise
            for request in failed:
                yield RequestOutput(request, is_last=True, error=error)

    def rest(self) -> None:
        """Let go of a speculator that is bound to a call, once that call is over."""
        if not self._running and self._spec is not None and not self._spec.outlasts_call:
            self._spec = self._speculator = None

    def _drop_aborted(self) -> Iterator[RequestOutput]:
        with self._lock:
            dropped = [request for request in self._waiting if request.is_aborted]
            for request in dropped:
                self._waiting.remove(request)
        yield from (RequestOutput(request, is_last=True) for request in dropped)
        for request in [request for request in self._running if request.is_aborted]:
            self._release(request)
            yield RequestOutput(request, is_last=True)

    def _make_room(self) -> Iterator[RequestOutput]:
        while not self._fits(self._running):
            self._release(newest := next(reversed(self._running)))
            if self._running:
                with self._lock:
                    self._waiting.appendleft(newest)
            else:
                newest.rows[0].error = error = self._too_large(newest)
                yield RequestOutput(newest, is_last=True, error=error)

    @torch.no_grad()
    def _admit(self) -> Iterator[RequestOutput]:
        admitted: list[Row] = []
        while self._waiting and self._has_room_for(request := self._waiting[0]):
            with self._lock:
                self._running[self._waiting.popleft()] = rows = _unfinished(request)
            if request.spec is None:
                yield RequestOutput(request)  # its turn has come
            else:
                request.start(self._speculator_for(request.spec))
                admitted += rows
        if admitted and self._speculator is not None:
            self._speculator.admit(admitted)
        if self.max_kv_memory is not None and self.prefix_cache is not None:
            self.prefix_cache.shrink_to(self.max_kv_memory - _bytes(self._running))

    def _has_room_for(self, request: Request) -> bool:
        if not self._running:
            return True
        spec, rows = request.spec, _unfinished(request)
        if spec is None or not all(self._running.values()):
            return False
        taken = sum(map(len, self._running.values()))
        if taken + len(rows) > spec.slots or spec != self._spec:
            return False
        return self._fits(self._running | {request: rows}, ahead=_HEADROOM)

    def _speculator_for(self, spec: Spec) -> Speculator:
        if self._speculator is None or spec != self._spec:
            self._speculator = None  # so that the two never take memory at once
            self._spec, self._speculator = spec, spec.build()
        return self._speculator

    def _decode(self, speculator: Speculator, groups: list[list[Row]]) -> Iterator[RequestOutput]:
        for _ in speculator.step(groups):
            yield from self._advance()

    def _advance(self) -> Iterator[RequestOutput]:
        for request in list(self._running):
            columns = []
            if not any(row.error for row in request.rows):
                with request.rows[0].guarded():
                    columns = request.advance()
            if columns:
                yield RequestOutput(request, columns)

    def _retire(self) -> Iterator[RequestOutput]:
        for request, rows in list(self._running.items()):
            error = next((row.error for row in request.rows if row.error), None)
            for row in [row for row in rows if row.done and error is None]:
                request.retire(row)
                rows.remove(row)
                self._release_rows([row])
            if error is not None or not rows:
                self._release(request)
                yield RequestOutput(request, is_last=True, error=error)

    def _release(self, request: Request) -> None:
        self._release_rows(self._running[request])
        with self._lock:
            del self._running[request]
        if not self._running and self._speculator is not None:
            self._speculator.reset()

    def _release_rows(self, rows: Iterable[Row]) -> None:
        if self._speculator is not None:
            for row in rows:
                self._speculator.release(row)

    def _fits(self, rows: Mapping[Request, Sequence[Row]], ahead: int = 0) -> bool:
        return self.max_kv_memory is None or _bytes(rows, ahead) <= self.max_kv_memory

    def _too_large(self, request: Request, ahead: int = 0) -> DoesNotFit:
        tokens = sum(len(row.tokens) + ahead for row in request.rows)
        needed = _bytes({request: request.rows}, ahead)
        return DoesNotFit(
            f"The keys and values of this call's {tokens:,} tokens need {needed:,} bytes, and "
            f"max_kv_memory is {self.max_kv_memory:,}. Raise it, or send less text at a time."
        )


def _unfinished(request: Request) -> list[Row]:
    return [row for row in request.rows if not row.done]


def _bytes(rows: Mapping[Request, Sequence[Row]], ahead: int = 0) -> int:
    """Requests that run together have one footprint."""
    spec = next((request.spec for request in rows), None)
    if spec is None or spec.footprint is None:
        return 0
    return spec.footprint.bytes(
        Demand(len(row.tokens) + min(ahead, row.remaining), row.keeps_all_states)
        for own in rows.values()
        for row in own
    )
