"""Gives each prompt of a bulk run its own copy of the logits processors that keep state."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

from transformers import LogitsProcessor

from hf_ahsd.engine.accept.gate import is_gate
from hf_ahsd.engine.sampling.processors import is_stateless
from hf_ahsd.engine.sequence.grammar import kind_of
from hf_ahsd.support.model_copies import copy_beside_models, parts_of

_NEVER_CHANGE = (
    "xgrammar.CompiledGrammar",
    "xgrammar.GrammarCompiler",
    "xgrammar.TokenizerInfo",
    "llguidance.LLTokenizer",
)
_COPY_THEMSELVES = {"xgrammar.GrammarMatcher": "fork", "llguidance.LLMatcher": "deep_copy"}
_ADVICE = "Pass `logits_processor=` a function with no arguments that returns a new list."


def processor_factory(given: Any) -> Callable[[], list[LogitsProcessor]]:
    """A function that makes fresh processors, from a list or from a function that makes one."""
    if isinstance(given, list | tuple):
        return lambda: [p if is_stateless(p) or is_gate(p) else _fresh(p) for p in given]
    try:
        inspect.signature(given).bind()
    except TypeError as error:
        raise ValueError(f"logits_processor must be a list, not {given!r}. {_ADVICE}") from error
    return lambda: list(made) if isinstance(made := given(), list | tuple) else [made]


def _fresh(processor: object) -> Any:
    refusal = "Each prompt needs its own copy of the logits processor {}, and it cannot be copied"
    if inspect.isfunction(processor):
        if processor.__closure__:  # a copy would share whatever it keeps there
            name = processor.__qualname__
            raise ValueError(
                f"{refusal.format(name)}: it is a closure. {_ADVICE} If it keeps no state, give it "
                "the attribute `stateless = True`."
            )
        return processor
    ready = {id(part): part for part in parts_of(processor) if kind_of(part) in _NEVER_CHANGE}
    for part in parts_of(processor):
        if kind_of(part) in _COPY_THEMSELVES:
            ready[id(part)] = getattr(part, _COPY_THEMSELVES[kind_of(part)])()
    try:
        return copy_beside_models(processor, ready)
    except (TypeError, RuntimeError, copy.Error) as error:
        raise ValueError(
            f"{refusal.format(type(processor).__name__)} ({error}). {_ADVICE}"
        ) from error
