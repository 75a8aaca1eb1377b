"""What `enable` keeps from call to call."""

import os
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from hf_ahsd.engine.driver import Driver
from hf_ahsd.engine.engine import Engine
from hf_ahsd.engine.sequence.ngrams import LONGEST_NGRAM, Archive
from hf_ahsd.executor.kv.disk import DiskCache
from hf_ahsd.executor.kv.prefixes import PrefixCache
from hf_ahsd.executor.model.stock_code import behaviour_of
from hf_ahsd.support.devices import stepping_aside


class Shared:
    """One engine, and with a prefix cache the states and the answers of earlier calls."""

    driver: Driver
    prefix_cache: PrefixCache | None
    archive: Archive | None

    def __init__(
        self,
        slots: int | None,
        prefix_memory: int | None,
        max_kv_memory: int | None,
        disk: tuple[Path, int] | None = None,
    ) -> None:
        """`slots` is the size of the running batch, which calls from all threads then share.

        `disk` is the folder of the prefix cache on disk, with its limit in bytes.
        """
        self.slots, self.max_kv_memory = slots, max_kv_memory
        #: Whether a compiled pass brings the graphs of its other widths with it.
        self.compiles_ahead = False
        self._prefix_memory, self._disk = prefix_memory, disk
        self._behaviours: dict[Any, object] | None = None
        self._start()

    def for_this_process(self) -> "Shared":
        """A forked child has neither the engine's thread nor the threads of its calls."""
        if self._process != os.getpid():
            self._start()
        return self

    def freeze(self) -> None:
        """Promise that the models will not change, so that no call has to check their weights."""
        self._behaviours = {}

    def behaviour_of(self, model: PreTrainedModel, reads_matrices: bool) -> object:
        if self._behaviours is None:
            return behaviour_of(model, reads_matrices)
        return self._behaviours.setdefault(model, object())

    def forget_texts(self) -> None:
        for kept in (self.prefix_cache, self.archive):
            if kept is not None:
                kept.clear()

    def close(self) -> None:
        """Calls that are under way keep the engine until they end."""
        if self.prefix_cache and self.prefix_cache.disk and self._process == os.getpid():
            with stepping_aside():
                self.prefix_cache.disk.flush()
        self.forget_texts()
        self.prefix_cache = self.archive = None
        self.driver = Driver(Engine(self.max_kv_memory))

    def _start(self) -> None:
        self._process, memory = os.getpid(), self._prefix_memory
        disk = DiskCache(*self._disk) if self._disk else None
        if memory is not None:
            self.prefix_cache = PrefixCache(memory, disk=disk)
        else:  # a text stays in memory too, for a call that comes before it is written
            self.prefix_cache = PrefixCache.for_one_job(self.slots or 1, disk) if disk else None
        self.archive = None if memory is None else Archive(LONGEST_NGRAM)
        engine = Engine(self.max_kv_memory, self.prefix_cache)
        self.driver = Driver(engine, in_background=self.slots is not None)
