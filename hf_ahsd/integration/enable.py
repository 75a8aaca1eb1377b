"""Switches a model's `generate` to AHSD, for code that calls it on the user's behalf."""

import functools
import inspect
import os
from pathlib import Path
from typing import Any

from transformers import GenerationMixin

from hf_ahsd import STRATEGY
from hf_ahsd.config import AHSDConfig
from hf_ahsd.integration.entry import dispatch, stock_generate
from hf_ahsd.integration.settings import read_settings

_POSITIONAL_NAMES = list(inspect.signature(GenerationMixin.generate).parameters)[1:-1]


class Enabled:
    """Undoes `enable`: on leaving a `with` block, or through `disable()`."""

    def __init__(self, model: Any, replaced: Any) -> None:
        self._model = model
        self._replaced = replaced
        self._active = True

    def disable(self) -> None:
        if self._active and self._replaced is None:
            vars(self._model).pop("generate", None)
        elif self._active:
            self._model.generate = self._replaced
        self._active = False

    def __enter__(self) -> "Enabled":
        return self

    def __exit__(self, *exception: object) -> None:
        self.disable()


def enable(
    model: Any,
    assistant_model: Any = None,
    *,
    max_divergence: float | None = None,
    ahsd_config: AHSDConfig | dict[str, Any] | None = None,
    profile: str | os.PathLike[str] | None = None,
    num_assistant_tokens: int | None = None,
) -> Enabled:
    """Make `model.generate` decode with AHSD. The arguments of each call win over these."""
    model = getattr(model, "_orig_mod", model)
    stock_generate(model)  # refuses what is not a model
    defaults = {
        "assistant_model": assistant_model,
        "max_divergence": max_divergence,
        "ahsd_config": ahsd_config,
        "profile": profile,
        "num_assistant_tokens": num_assistant_tokens,
    }
    defaults["profile"] = read_settings(model, {}, defaults).profile
    replaced = vars(model).get("generate")
    inner = replaced
    if isinstance(replaced, functools.partial) and replaced.func is _enabled_generate:
        inner = replaced.args[1]
    # A partial, unlike a closure, follows the model through `copy.deepcopy`.
    model.generate = functools.partial(_enabled_generate, model, inner, defaults)
    return Enabled(model, replaced)


def _enabled_generate(
    model: Any, inner: Any, defaults: dict[str, Any], /, *positional: Any, **arguments: Any
) -> Any:
    stock = inner or stock_generate(model)
    if getattr(arguments.get("generation_config"), "is_assistant", False):
        return stock(*positional, **arguments)  # the model is drafting in transformers' own loop

    names = _positional_names(model)
    if len(positional) > len(names) or not arguments.keys().isdisjoint(names[: len(positional)]):
        raise TypeError("generate() got too many positional arguments, or one of them twice.")
    arguments.update(zip(names, positional, strict=False))
    folder = arguments.get("custom_generate")
    if isinstance(folder, str) and Path(folder) == Path(STRATEGY):
        del arguments["custom_generate"]
    obstacle = "other code had replaced the model's `generate`" if inner else None
    return dispatch(model, stock, arguments, defaults, obstacle)


def _positional_names(model: Any) -> list[str]:
    parameters = list(inspect.signature(type(model).generate).parameters.values())[1:]
    named = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    return named or _POSITIONAL_NAMES  # wrappers take *args and pass them on
