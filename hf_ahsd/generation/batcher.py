"""Continuous batching: calls from any threads join one engine, which has a thread of its own."""

import collections
import contextlib
import itertools
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor

from hf_ahsd.engine.speculator import Engine
from hf_ahsd.generation.assembly import build_engine
from hf_ahsd.generation.planning.plan import ExecutionPlan, longest_text
from hf_ahsd.generation.request import Request
from hf_ahsd.introspect.stock_code import behaviour_of
from hf_ahsd.introspect.traits import read_traits
from hf_ahsd.quantize.memory import return_freed_memory
from hf_ahsd.sequence.row import Row

DEFAULT_SLOTS = 8
# Of a prompt, between two rounds. Products are at full speed by then, and others wait little.
_CPU_PIECE, _ACCELERATOR_PIECE = 256, 2048
_CALLS_BETWEEN_TRIMS = 32  # each thread has a heap of its own, and all of them keep their holes


@dataclass(eq=False)
class _Ticket:
    """A call's place in the line. To the engine it is the call's streamer."""

    #: None for a call that needs the model to itself.
    plan: Any = None
    seeds: Sequence[int] = ()
    #: Calls can share an engine if this is equal.
    kind: Any = None
    #: For the calling thread: columns of tokens, and then the request or its exception.
    mail: queue.SimpleQueue[Any] = field(default_factory=queue.SimpleQueue)
    is_cancelled: bool = False

    def put(self, column: Tensor) -> None:
        self.mail.put(column)


class Batcher:
    """First come, first served. A call that cannot join waits until the engine is empty."""

    def __init__(self, slots: int = DEFAULT_SLOTS) -> None:
        self._slots, self._calls = slots, itertools.count(1)
        self._line: collections.deque[_Ticket] = collections.deque()
        self._changed = threading.Condition()
        #: The thread that is using the model: the engine's, or that of a call which runs alone.
        self._user: threading.Thread | None = None

    def can_share(self, plan: Any) -> bool:
        prompt, rows = plan.prompt, len(plan.prompt.input_ids)
        traits = read_traits(plan.model)
        ids = prompt.input_ids
        return bool(
            plan.admits_any_time
            and self._user is not threading.current_thread()
            and plan.settings.generator is None
            and rows <= (1 if plan.keeps_state else self._slots)
            and not torch.is_autocast_enabled(plan.device.type)
            # These would break a pass, and with it every row in that pass.
            and longest_text(prompt) <= traits.context + 1
            and ((ids >= 0) & (ids < traits.vocabulary)).all()
        )

    def run(self, plan: ExecutionPlan, seeds: Sequence[int], streamer: Any) -> Request:
        """The streamer is served in the calling thread, so a slow one holds up no other call."""
        ticket = _Ticket(plan, seeds, _kind(plan))
        try:
            with self._changed:
                self._line.append(ticket)
                self._pass_on()
            while isinstance(message := ticket.mail.get(), Tensor):
                if streamer is not None:
                    streamer.put(message)
        finally:
            ticket.is_cancelled = True
        if next(self._calls) % _CALLS_BETWEEN_TRIMS == 0:
            return_freed_memory()
        if isinstance(message, BaseException):
            raise message
        return cast(Request, message)

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        if self._user is (me := threading.current_thread()):  # a callback that generates, say
            yield
            return
        ticket = _Ticket()
        try:
            with self._changed:
                self._line.append(ticket)
                self._changed.wait_for(lambda: self._user is None and self._line[0] is ticket)
                self._user = me
            yield
        finally:
            with self._changed:
                self._line.remove(ticket)
                self._user = None if self._user is me else self._user
                self._pass_on()

    def _pass_on(self) -> None:
        if self._user is None and self._line and self._line[0].plan is not None:
            self._user = threading.Thread(target=self._serve, name="hf_ahsd engine")
            self._user.start()
        self._changed.notify_all()

    def _serve(self) -> None:
        first = self._line[0]
        shift = _Shift(first.kind)
        try:
            with torch.inference_mode(first.kind[0]), torch.no_grad():
                shift.work(first.plan, self._slots, self._take)
        except BaseException as error:  # such as a lack of memory, which no single call caused
            for ticket in shift.tickets or self._take(shift.kind, self._slots):
                ticket.mail.put(error)
        finally:
            with self._changed:
                self._user = None
                self._pass_on()

    def _take(
        self, kind: object, room: int, if_any: Callable[[], bool] = lambda: True
    ) -> list[_Ticket]:
        """The tickets at the head of the line that fit, provided that `if_any` then agrees."""

        def fits() -> bool:
            return (
                bool(self._line) and self._line[0].kind == kind and len(self._line[0].seeds) <= room
            )

        with self._changed:
            if not fits():
                return []
        taken: list[_Ticket] = []
        if if_any():
            with self._changed:
                while fits():
                    taken.append(self._line.popleft())
                    room -= len(taken[-1].seeds)
        return taken


class _Shift:
    """One engine, from its first call until it is empty."""

    def __init__(self, kind: object) -> None:
        self.kind = kind
        self.tickets: list[_Ticket] = []
        self._requests: dict[_Ticket, Request] = {}

    def work(self, plan: Any, slots: int, take: Callable[..., list[_Ticket]]) -> None:
        behaviour = behaviour_of(plan.model)
        engine = build_engine(plan, slots, rows=slots)
        usual = _CPU_PIECE if plan.device.type == "cpu" else _ACCELERATOR_PIECE
        engine.piece = plan.generation_config.prefill_chunk_size or usual
        new = take(self.kind, slots)
        while self._admit(engine, new):
            engine.step(self._advance)
            self._retire(engine)
            # The engine has read the model once, so a changed one needs a new engine.
            new = take(
                self.kind, slots - len(engine.rows), lambda: behaviour == behaviour_of(plan.model)
            )

    def _admit(self, engine: Engine, tickets: list[_Ticket]) -> bool:
        rows: list[Row] = []
        self.tickets += tickets
        for ticket in tickets:
            try:
                request = self._requests[ticket] = Request(
                    ticket.plan, engine, ticket.seeds, ticket
                )
            except Exception as error:
                self._answer(ticket, error)
            else:
                rows += request.rows
        for row in rows:
            row.fails_alone = True
        engine.admit(rows)
        self._retire(engine)  # those that were cancelled while they waited
        return bool(engine.rows)

    def _advance(self) -> None:
        for request in self._requests.values():
            if not any(row.error for row in request.rows):
                with request.rows[0].guarded():
                    request.advance()

    def _retire(self, engine: Engine) -> None:
        for ticket, request in list(self._requests.items()):
            error = next((row.error for row in request.rows if row.error), None)
            is_dropped, is_over = error is not None or ticket.is_cancelled, False
            for row in [row for row in request.rows if row in engine.rows]:
                if is_dropped or row.done:
                    is_over = is_dropped or request.retire(row)
                    engine.release(row)
            if is_over:
                self._answer(ticket, error or request)

    def _answer(self, ticket: _Ticket, result: Request | BaseException) -> None:
        self._requests.pop(ticket, None)
        self.tickets.remove(ticket)
        ticket.mail.put(result)


def _kind(plan: ExecutionPlan) -> tuple[object, ...]:
    """All that belongs to an engine, and not to a row."""
    settings, config = plan.settings, plan.settings.config
    return (
        torch.is_inference_mode_enabled(),
        *(plan.model, plan.device, plan.generation_config.prefill_chunk_size),
        *(settings.draft, settings.self_draft, settings.costs, settings.max_block),
        *map(id, settings.tokenizers or ()),
        *(config.adaptive_blocks, config.block_buckets, config.lookup),
        *(config.draft_precision, config.cuda_graphs),
    )
