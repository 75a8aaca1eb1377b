"""Steps an engine for those who wait on it: in their own thread, or in one that serves them all."""

import contextlib
import itertools
import queue
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator

import torch

from hf_ahsd.engine.engine import Engine
from hf_ahsd.engine.request import Request, RequestOutput
from hf_ahsd.support.cpus import threads_that_fit
from hf_ahsd.support.devices import stepping_aside, working_on
from hf_ahsd.support.memory import return_freed_memory

Outputs = Generator[RequestOutput, None, None]

_REQUESTS_BETWEEN_TRIMS = 32  # each thread has a heap of its own, and all of them keep their holes


class Driver:
    def __init__(self, engine: Engine | None = None, in_background: bool = False) -> None:
        """`in_background`, the engine has a thread of its own, so that calls can share it."""
        self.engine, self.in_background = engine or Engine(), in_background
        self._turn = threading.Lock()
        #: The threads that are using the model, and so must not wait for it in a callback.
        self._users: set[threading.Thread] = set()
        self._device = torch.device("cpu")
        self._finished = itertools.count(1)
        self._wakeups: queue.SimpleQueue[Driver | None] = queue.SimpleQueue()
        if in_background:
            thread = threading.Thread(
                target=_serve, args=[self._wakeups], name="hf_ahsd engine", daemon=True
            )
            self._users.add(thread)
            thread.start()
            weakref.finalize(self, _stop, self._wakeups, thread)

    @property
    def takes_requests(self) -> bool:
        """Whether this thread can join the running batch, and needs no turn of its own."""
        return self.in_background and threading.current_thread() not in self._users

    def submit(self, request: Request, deliver: Callable[[RequestOutput], object]) -> None:
        """Queues a request. An engine in the background calls `deliver` with each output.

        Raises ValueError if the request could never fit into memory.
        """
        request.deliver = deliver
        if self.in_background:
            request.isolate_errors()
        if request.spec is not None:
            self._device = request.spec.device
        self.engine.add_request(request)
        self._wake()

    def stream(self, requests: Iterable[Request], at_once: int = 1) -> Outputs:
        """The outputs of all the requests. Those that are left when it is closed are aborted."""
        outputs: queue.SimpleQueue[RequestOutput] = queue.SimpleQueue()
        waiting, live = iter(requests), set[Request]()
        try:
            while True:
                for request in itertools.islice(waiting, at_once - len(live)):
                    self.submit(request, outputs.put)
                    live.add(request)
                if not live:
                    return
                with contextlib.closing(self._next_outputs(outputs)) as step:
                    for output in step:
                        if output.is_last:
                            live.remove(output.request)
                        yield output
        finally:
            for request in live:
                self.abort(request)
            while not self.in_background and self.engine.has_work:
                list(self.engine.step())
            if not self.in_background:
                self.engine.rest()

    def abort(self, request: Request) -> None:
        self.engine.abort(request)
        self._wake()

    @contextlib.contextmanager
    def turn(self) -> Iterator["Driver"]:
        """A driver that runs in this thread, for a call that cannot share passes.

        It waits until the model is free, if calls are batched or their memory is limited.
        """
        me = threading.current_thread()
        own = Driver(Engine(self.engine.max_kv_memory, self.engine.prefix_cache))
        with contextlib.ExitStack() as held:
            if me in self._users:  # a callback that generates, say
                yield own
                return
            if self.in_background:
                next(held.enter_context(contextlib.closing(self.stream([Request()]))))
            elif self._take_turn():
                held.callback(self._turn.release)
                own = self
            self._users.add(me)
            held.callback(self._users.remove, me)
            yield own

    def _take_turn(self) -> bool:
        if self.engine.max_kv_memory is None:
            return self._turn.acquire(blocking=False)
        with stepping_aside():
            return self._turn.acquire()

    def _next_outputs(self, outputs: "queue.SimpleQueue[RequestOutput]") -> Outputs:
        if not self.in_background:
            yield from self.engine.step()
            return
        with stepping_aside():  # new tokens are plain numbers, and need no device
            while (output := outputs.get()).columns:
                yield output
        yield output

    def _wake(self) -> None:
        if self.in_background and self._wakeups.empty():
            self._wakeups.put(self)

    def _work(self) -> None:
        while self.engine.has_work:
            with working_on(self._device):
                for output in self.engine.step():
                    output.request.deliver(output)
                    if output.is_last and next(self._finished) % _REQUESTS_BETWEEN_TRIMS == 0:
                        return_freed_memory()


def _serve(wakeups: "queue.SimpleQueue[Driver | None]") -> None:
    """While it sleeps it holds no driver, so that a model whose handle is lost can be freed."""
    while (driver := wakeups.get()) is not None:
        with threads_that_fit():  # once, and not for each step
            driver._work()
        del driver


def _stop(wakeups: "queue.SimpleQueue[Driver | None]", thread: threading.Thread) -> None:
    wakeups.put(None)
    if thread is not threading.current_thread():
        thread.join()
