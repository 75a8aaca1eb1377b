"""A model's compiled functions, one for each shape, which last as long as the model does.

`torch.compile` captures the CUDA graphs. Its rules for them are kept here and in the cache:

- A graph may write only to inputs whose addresses are marked as fixed.
- The next replay of any graph may overwrite an output, so each is copied at once.
- Graphs share their memory, so one thread at a time may run one.
"""

import logging
import types
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_ahsd.executor.compiled.cache import Memory
from hf_ahsd.executor.compiled.compiler import Compiler
from hf_ahsd.support.compat import compiled_graphs, ready_thread_for_cuda_graphs
from hf_ahsd.support.locks import fork_safe_lock
from hf_ahsd.support.memo import Memo

_CHECKED_RUNS = 3  # a CUDA graph is warmed up, then recorded, and only then replayed

_logger = logging.getLogger("hf_ahsd")
_running = fork_safe_lock()


class CompileError(Exception):
    """Says why a compiled function cannot be used."""


@dataclass
class _Graph:
    function: Callable[..., Tensor | None]
    #: How many of its next results have to be checked.
    unchecked: int = _CHECKED_RUNS


class Graphs:
    def __init__(self, compiler: Compiler, name: str) -> None:
        #: Once it is set, the model runs uncompiled.
        self.failure: str | None = None
        self._compiler, self._name = compiler, name
        self._graphs: dict[tuple[object, ...], _Graph] = {}
        self._said: set[str] = set()

    def has(self, function: Callable[..., Any], shape: str) -> bool:
        return (function, shape) in self._graphs

    def needs_check(self, function: Callable[..., Any], shape: str) -> bool:
        return self._graphs[function, shape].unchecked > 0

    def count_check(self, function: Callable[..., Any], shape: str) -> None:
        self._graphs[function, shape].unchecked -= 1

    def run(self, function: Callable[..., Any], shape: str, *arguments: Any) -> Any:
        """The function's result. `shape` says in words all that sets this graph apart."""
        with _running:
            try:
                if not self.has(function, shape):
                    count = len(self._graphs) + 1
                    _logger.warning("AHSD compiles graph %d of %s: %s.", count, self._name, shape)
                    self._graphs[function, shape] = _Graph(
                        self._compiler(_own_copy(function, shape))
                    )
                graph, compiled_before = self._graphs[function, shape], compiled_graphs()
                ready_thread_for_cuda_graphs()
                torch.compiler.cudagraph_mark_step_begin()
                result = graph.function(*arguments)
            except (torch.OutOfMemoryError, MemoryError):
                raise
            except Exception as error:  # each back end has exceptions of its own
                cause = str(error).strip().partition("\n")[0]
                raise CompileError(
                    f"it did not compile ({type(error).__name__}: {cause})"
                ) from error
            if compiled_graphs() != compiled_before:  # perhaps again, as for another adapter
                graph.unchecked = _CHECKED_RUNS
            return None if result is None else result.clone()

    def give_up(self, reason: str) -> None:
        self.failure = self.failure or reason
        self.say(self.failure)

    def say(self, reason: str) -> None:
        """Warns, unless it has given this reason before."""
        if reason not in self._said:
            self._said.add(reason)
            warnings.warn(f"AHSD runs {self._name} uncompiled, because {reason}.", stacklevel=2)


def _own_copy(function: Any, shape: str) -> Callable[..., Any]:
    """torch compiles a function only a few times, and then tries to make its shapes dynamic."""
    code = function.__code__.replace(co_name=f"{function.__name__}({shape})")
    return types.FunctionType(code, function.__globals__, function.__name__)


_GRAPHS = Memo[list[tuple[Compiler, Graphs]]]()
_IDLE_MEMORY = Memo[list[Memory]]()


def graphs_of(model: PreTrainedModel, compiler: Compiler) -> Graphs:
    state = model.dtype, model.device
    known = _GRAPHS.get(model, list, state)
    with _running:
        found = next((graphs for each, graphs in known if each == compiler), None)
        if found is None:
            name = model.config.name_or_path or type(model).__name__
            known.append((compiler, found := Graphs(compiler, name)))
    return found


def idle_memory_of(model: PreTrainedModel) -> list[Memory]:
    """The memory of its pinned caches, while no call uses it."""
    return _IDLE_MEMORY.get(model, list, (model.dtype, model.device))
