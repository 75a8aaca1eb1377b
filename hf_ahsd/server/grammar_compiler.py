"""Compiles each grammar in a process of its own, which can be ended as a thread cannot."""

import contextlib
import multiprocessing
import signal
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from functools import cached_property
from multiprocessing.connection import Connection
from typing import Any

import psutil
import xgrammar

from hf_ahsd.server.chat.grammars import GrammarOrder, without_source
from hf_ahsd.server.protocol import ApiError

MOST_SECONDS = 30.0
_SECONDS_AT_FULL_PRIORITY = 1.0  # after which it gets only the time that the engine leaves
_POLL_SECONDS = 0.05
_KEPT_BYTES = 2**26  # of recent grammars
_LOWEST_PRIORITY = getattr(psutil, "IDLE_PRIORITY_CLASS", 19)

_CAN_FORK = "forkserver" in multiprocessing.get_all_start_methods()
_processes: Any = multiprocessing.get_context("forkserver" if _CAN_FORK else "spawn")


def start_helper() -> None:
    """Starts the process that imports the libraries once for all compiles. It returns at once."""
    if _CAN_FORK:
        from multiprocessing import forkserver

        _processes.set_forkserver_preload([__name__])
        forkserver.ensure_running()


class GrammarCompiler:
    def __init__(self, tokenizer_info: Callable[[], Any]) -> None:
        self._build_info = tokenizer_info
        self._kept: OrderedDict[str, Any] = OrderedDict()
        self._lock = threading.Lock()

    def compile(self, order: GrammarOrder, is_abandoned: threading.Event) -> Any:
        """xgrammar's compiled grammar. Raises ApiError."""
        with self._lock:
            (info, serialized), key = self._info, repr(order)
            if key in self._kept:
                self._kept.move_to_end(key)
                return self._kept[key]
        compiled = _compile_elsewhere(order, serialized, is_abandoned)
        grammar = xgrammar.CompiledGrammar.deserialize_json(compiled, info)
        with self._lock:
            self._kept[key] = grammar
            while sum(len(k) + v.memory_size_bytes for k, v in self._kept.items()) > _KEPT_BYTES:
                self._kept.popitem(last=False)
        return grammar

    @cached_property
    def _info(self) -> tuple[Any, str]:
        info = self._build_info()
        return info, info.serialize_json()


def _compile_elsewhere(order: GrammarOrder, info: str, is_abandoned: threading.Event) -> str:
    start_helper()
    ours, theirs = _processes.Pipe(duplex=False)
    with ours:
        with theirs:
            process = _processes.Process(target=_compile, args=(order, info, theirs), daemon=True)
            process.start()
        try:
            result = _await(ours, process.pid, is_abandoned)
        except EOFError:
            raise ApiError(400, "The schema is too complex to be compiled.") from None
        finally:
            process.kill()
            process.join()
    if isinstance(result, ApiError):
        raise result
    return result


def _await(answer: Connection, process_id: int, is_abandoned: threading.Event) -> str | ApiError:
    start = time.monotonic()
    while not answer.poll(_POLL_SECONDS):
        if is_abandoned.is_set():
            return ApiError(503, "The request ended before its schema was compiled.")
        if (passed := time.monotonic() - start) > MOST_SECONDS:
            message = f"The schema could not be compiled in {MOST_SECONDS:g} seconds. Simplify it."
            return ApiError(400, message, code="schema_too_complex")
        if passed > _SECONDS_AT_FULL_PRIORITY:
            with contextlib.suppress(psutil.Error):
                psutil.Process(process_id).nice(_LOWEST_PRIORITY)
    return answer.recv()


def _compile(order: GrammarOrder, info: str, answer: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the server ends it
    try:
        tokenizer = xgrammar.TokenizerInfo.deserialize_json(info)
        compiler = xgrammar.GrammarCompiler(tokenizer, max_threads=1, cache_enabled=False)
        answer.send(order.compiled_by(compiler).serialize_json())
    except ApiError as error:
        answer.send(error)
    except (ValueError, RuntimeError) as error:
        answer.send(ApiError(400, without_source(error)))
