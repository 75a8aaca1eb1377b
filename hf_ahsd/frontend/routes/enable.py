"""Switches a model's `generate` to AHSD, for code that calls it on the user's behalf."""

import functools
import os
import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import CompileConfig, PreTrainedModel, PreTrainedTokenizerBase

from hf_ahsd import STRATEGY
from hf_ahsd.config import DEFAULT_PREFIX_DISK, AHSDConfig, Divergence, bytes_of, check_count
from hf_ahsd.engine.accept.gate import ConfidenceGate
from hf_ahsd.frontend.planning.settings import read_settings
from hf_ahsd.frontend.routes.entry import (
    positional_names,
    run,
    stock_generate,
    stock_is_wanted_of,
    without_loader_arguments,
)
from hf_ahsd.frontend.schema.grammar import schema_text
from hf_ahsd.frontend.shared import Shared
from hf_ahsd.stats import AHSDStats
from hf_ahsd.support.aliases import Keywords
from hf_ahsd.support.compat import uncompiled
from hf_ahsd.support.locks import fork_safe_lock
from hf_ahsd.support.model_kinds import unwrap

#: A number of bytes, or text such as "4GB".
Size = str | int

DEFAULT_SLOTS = 8

_lock = fork_safe_lock()


class Enabled:
    """Undoes `enable`: on leaving a `with` block, or through `disable()`, in any order."""

    def __init__(self, model: PreTrainedModel, defaults: Keywords, switch: "_Switch") -> None:
        #: The statistics of the latest call that ran with this handle's settings.
        self.last_stats: AHSDStats | None = None
        self._model = model
        self.defaults = defaults
        self.shared: Shared = defaults["shared"]
        self._switch = switch
        self._thread = threading.get_ident()
        self._in_block = False

    def disable(self) -> None:
        model, switch = self._model, self._switch
        with _lock:
            if self in switch.handles:
                switch.handles.remove(self)
            # If other code has wrapped ours since, ours stays inside it and passes calls on.
            if not switch.handles and _switch_of(model) is switch:
                del model.generate
                if switch.replaced is not None:
                    model.generate = switch.replaced
        self.shared.close()

    def __enter__(self) -> "Enabled":
        self._thread, self._in_block = threading.get_ident(), True
        return self

    def __exit__(self, *exception: object) -> None:
        self.disable()


@dataclass
class _Switch:
    """What all the handles of one model share."""

    #: A `generate` that other code had put on the model before.
    replaced: Any
    handles: list[Enabled] = field(default_factory=list)

    def __reduce__(self) -> tuple[object, ...]:
        """A copy of the model has no handles, since nobody could ever disable them."""
        return _Switch, (self.replaced,)

    def current(self) -> Enabled | None:
        """The newest handle. A thread inside a `with` block is not subject to another's."""
        with _lock:
            handles, thread = list(self.handles), threading.get_ident()
        own = [each for each in handles if each._thread == thread]
        if any(each._in_block for each in own):
            return own[-1]
        return handles[-1] if handles else None


def enable(
    model: PreTrainedModel,
    assistant_model: object = None,
    *,
    max_divergence: Divergence | None = None,
    max_regret: float | None = None,
    ahsd_config: AHSDConfig | Keywords | None = None,
    profile: str | os.PathLike[str] | None = None,
    num_assistant_tokens: int | None = None,
    candidate_generator: Any = None,
    gate: ConfidenceGate | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    assistant_tokenizer: Any = None,
    json_schema: Any = None,
    continuous_batching: bool | int = False,
    prefix_cache: Size | None = None,
    prefix_cache_dir: str | os.PathLike[str] | None = None,
    max_prefix_disk: Size | None = None,
    max_kv_memory: Size | None = None,
    cache_salt: str | None = None,
    local_files_only: bool | None = None,
    compile: bool | CompileConfig | None = None,
) -> Enabled:
    """Make `model.generate` decode with AHSD. The arguments of each call win over these.

    With `continuous_batching`, calls from all threads share passes: up to 8 rows, or as many as it
    says. `prefix_cache` is the memory, such as "1GB", in which texts are kept for later calls
    with the same `cache_salt`. `prefix_cache_dir` keeps them on disk for later processes, in up to
    `max_prefix_disk` bytes. `max_kv_memory` limits the keys and values of all calls together.
    `compile` has the passes compiled, as they also are if `generate` would compile its step.
    """
    stock_generate(model := uncompiled(model))  # refuses what is not a model
    defaults: Keywords = {
        "assistant_model": assistant_model,
        "max_divergence": max_divergence,
        "max_regret": max_regret,
        "ahsd_config": ahsd_config,
        "profile": profile,
        "num_assistant_tokens": num_assistant_tokens,
        "candidate_generator": candidate_generator,
        "gate": gate,
        "tokenizer": tokenizer,
        "assistant_tokenizer": assistant_tokenizer,
        "json_schema": json_schema,
        "cache_salt": cache_salt,
        "local_files_only": local_files_only,
        "compile": compile,
        "shared": _shared(
            continuous_batching,
            prefix_cache,
            max_kv_memory,
            _disk(prefix_cache_dir, max_prefix_disk),
        ),
    }
    defaults["profile"] = read_settings(model, {}, defaults).profile
    if json_schema is not None:
        defaults["json_schema"] = schema_text(json_schema)
    with _lock:
        if (switch := _switch_of(model)) is None:
            switch = _Switch(vars(model).get("generate"))
            # A partial, unlike a closure, follows the model through `copy.deepcopy`.
            model.generate = functools.partial(_enabled_generate, model, switch)
        switch.handles.append(handle := Enabled(model, defaults, switch))
    return handle


def current_handle(model: PreTrainedModel) -> Enabled | None:
    """The one whose settings apply to a call from this thread: a wrapper's, or else its base's."""
    switch = _switch_of(uncompiled(model)) or _switch_of(unwrap(model))
    return None if switch is None else switch.current()


def _shared(
    batching: bool | int,
    prefix_cache: Size | None,
    max_kv_memory: Size | None,
    disk: tuple[Path, int] | None,
) -> Shared:
    slots = None
    if batching is not False:
        check_count("continuous_batching", slots := DEFAULT_SLOTS if batching is True else batching)
    return Shared(
        slots,
        None if prefix_cache is None else bytes_of("prefix_cache", prefix_cache),
        None if max_kv_memory is None else bytes_of("max_kv_memory", max_kv_memory),
        disk,
    )


def _disk(folder: object, limit: Size | None) -> tuple[Path, int] | None:
    if folder is None:
        if limit is not None:
            raise ValueError("max_prefix_disk needs prefix_cache_dir.")
        return None
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise ValueError(f"prefix_cache_dir must be the path of a folder, not {folder!r}.")
    most_bytes = bytes_of("max_prefix_disk", DEFAULT_PREFIX_DISK if limit is None else limit)
    return Path(folder).expanduser().absolute(), most_bytes


def _switch_of(model: PreTrainedModel) -> _Switch | None:
    generate = getattr(model, "__dict__", {}).get("generate")
    if isinstance(generate, functools.partial) and generate.func is _enabled_generate:
        return generate.args[1]
    return None


def _enabled_generate(
    model: PreTrainedModel, switch: _Switch, /, *positional: Any, **arguments: Any
) -> Any:
    stock, handle = switch.replaced or stock_generate(model), switch.current()
    if stock_is_wanted_of.get() is model:
        stock_is_wanted_of.set(None)  # a callback may make a call of its own
        return stock(*positional, **arguments)
    # With `is_assistant`, the model is drafting in transformers' own loop.
    if handle is None or getattr(arguments.get("generation_config"), "is_assistant", False):
        return stock(*positional, **arguments)

    names = positional_names(model)
    if len(positional) > len(names) or not arguments.keys().isdisjoint(names[: len(positional)]):
        raise TypeError("generate() got too many positional arguments, or one of them twice.")
    arguments.update(zip(names, positional, strict=False))
    folder = arguments.get("custom_generate")
    if isinstance(folder, str) and Path(folder) == Path(STRATEGY):
        del arguments["custom_generate"]
        arguments = without_loader_arguments(arguments)
    reason = "other code had replaced the model's `generate`" if switch.replaced else None
    output, handle.last_stats = run(model, stock, arguments, handle.defaults, reason)
    return output
