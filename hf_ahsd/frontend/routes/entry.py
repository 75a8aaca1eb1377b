"""The one function that every route to AHSD goes through."""

import contextvars
import functools
import inspect
from collections.abc import Callable
from typing import Any

from transformers import GenerationMixin, PreTrainedModel

from hf_ahsd.executor.abilities import has_own_generate
from hf_ahsd.frontend.call import Call
from hf_ahsd.frontend.routes.whisper_folder import keep_statistics, undo_assisted_set_up
from hf_ahsd.quantize.usage import generating
from hf_ahsd.stats import AHSDStats
from hf_ahsd.support.aliases import Arguments, Keywords
from hf_ahsd.support.compat import uncompiled
from hf_ahsd.support.devices import execution_device, working_on
from hf_ahsd.support.model_kinds import unwrap

# With `custom_generate=` these say where to find the folder, and transformers passes them on.
_LOADER_ARGUMENTS = frozenset(
    "cache_dir code_revision force_download proxies repo_type revision subfolder token".split()
)

#: The model whose next `generate` in this context has to be transformers' own.
stock_is_wanted_of = contextvars.ContextVar[Any]("stock_is_wanted_of", default=None)


def generate_as_given(model: PreTrainedModel, **arguments: Any) -> Any:
    """`generate` for measurements, which must not take on what `enable` has set."""
    return run(model, stock_generate(model), arguments)[0]


def generate_from_folder(model: PreTrainedModel, **arguments: Any) -> Any:
    """`generate`, for a call that is already inside `GenerationMixin.generate`.

    A model's own `generate`, such as Whisper's, has had its turn and must not run again.
    """
    arguments = without_loader_arguments(arguments)
    given = {name: value for name, value in arguments.items() if value is not None}
    # Unlike the signature's defaults, a setting given as None overrides the generation config.
    cleared = {k: None for k in arguments.keys() - given if hasattr(model.generation_config, k)}
    stock = functools.partial(GenerationMixin.generate, model)
    if model.config.model_type == "whisper" and has_own_generate(model):
        return keep_statistics(*run(model, stock, undo_assisted_set_up(model, cleared | given)))
    return run(model, stock, given | cleared)[0]


def without_loader_arguments(arguments: Arguments) -> Keywords:
    return {name: value for name, value in arguments.items() if name not in _LOADER_ARGUMENTS}


def stock_generate(model: PreTrainedModel) -> functools.partial[Any]:
    """The model's `generate`, whether or not `enable` has replaced it."""
    model = uncompiled(model)
    if not hasattr(type(model), "generate"):
        raise ValueError(f"`model` must be a model with `generate`, not a {type(model).__name__}.")
    if unwrap(model) is not model:
        return functools.partial(_generate_through_wrapper, model)
    return functools.partial(type(model).generate, model)


def _generate_through_wrapper(wrapper: Any, /, *positional: Any, **arguments: Any) -> Any:
    """PEFT calls its base model's `generate`, which `enable` may have replaced."""
    before = stock_is_wanted_of.set(unwrap(wrapper))
    try:
        return type(wrapper).generate(wrapper, *positional, **arguments)
    finally:
        stock_is_wanted_of.reset(before)


def positional_names(model: PreTrainedModel) -> list[str]:
    """The parameters of the model's `generate`. Wrappers take *args and pass them on."""
    for generate in (type(uncompiled(model)).generate, type(unwrap(model)).generate):
        parameters = list(inspect.signature(generate).parameters.values())[1:]
        if named := [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]:
            return named
    return list(inspect.signature(GenerationMixin.generate).parameters)[1:-1]


def run(
    model: PreTrainedModel,
    stock: Callable[..., Any],
    arguments: Arguments,
    defaults: Arguments | None = None,
    unsupported_reason: str | None = None,
) -> tuple[Any, AHSDStats]:
    """What `generate` returns, and the statistics, which a bare tensor cannot carry."""
    streamer = arguments.get("streamer")
    try:
        with working_on(execution_device(model)):
            call = Call(model, stock, arguments, defaults)
            with generating(model):
                output, stats = call.execute({}, reason=unsupported_reason)
    except BaseException:
        if streamer is not None:
            streamer.end()  # or a reader in another thread would wait for ever
        raise
    if streamer is not None and stats.fallback is None:
        streamer.end()
    return output, stats
