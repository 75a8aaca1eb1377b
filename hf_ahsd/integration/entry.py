"""The one function that every route to AHSD goes through."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from transformers import GenerationMixin

from hf_ahsd.integration.decoding import decode
from hf_ahsd.integration.fallback import fall_back
from hf_ahsd.integration.request import (
    check_prompt,
    prepare,
    with_cache_renamed,
    with_stop_strings_built,
)
from hf_ahsd.integration.settings import OWN_ARGUMENTS, read_settings
from hf_ahsd.integration.support import call_obstacle, request_obstacle

_WORKING_FORMS = """\
custom_generate=hf_ahsd.generate cannot work, because transformers gives a callable neither \
`assistant_model` nor `streamer`. Use one of:
    model.generate(**inputs, assistant_model=draft, custom_generate=hf_ahsd.STRATEGY, \
trust_remote_code=True)
    hf_ahsd.enable(model); model.generate(**inputs, assistant_model=draft)
    hf_ahsd.generate(model, **inputs, assistant_model=draft)"""


def generate(model: Any, inputs: Any = None, **arguments: Any) -> Any:
    """`model.generate`, decoded with AHSD.

    Takes the arguments of `generate`, and also `max_divergence`, `ahsd_config` and `profile`.
    With `return_dict_in_generate=True` the output also has `.ahsd_stats`.
    """
    if hasattr(arguments.get("generation_config"), "_eos_token_tensor"):  # already prepared
        raise ValueError(_WORKING_FORMS)
    if inputs is not None:
        arguments["inputs"] = inputs
    return dispatch(model, stock_generate(model), arguments)


def generate_from_folder(model: Any, **arguments: Any) -> Any:
    """`generate`, for a call that is already inside `GenerationMixin.generate`.

    A model's own `generate`, such as Whisper's, has had its turn and must not run again.
    """
    given = {name: value for name, value in arguments.items() if value is not None}
    # Unlike the signature's defaults, a setting given as None overrides the generation config.
    cleared = {
        name: None for name in arguments.keys() - given if hasattr(model.generation_config, name)
    }
    return dispatch(model, functools.partial(GenerationMixin.generate, model), given | cleared)


def stock_generate(model: Any) -> Callable[..., Any]:
    """The model's `generate`, whether or not `enable` has replaced it."""
    model = getattr(model, "_orig_mod", model)
    if not hasattr(type(model), "generate"):
        raise ValueError(f"`model` must be a model with `generate`, not a {type(model).__name__}.")
    return functools.partial(type(model).generate, model)


def stock_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments as plain `generate` takes them."""
    ours = (*OWN_ARGUMENTS, "assistant_model")
    return with_cache_renamed(
        {name: value for name, value in arguments.items() if name not in ours}
    )


def dispatch(
    model: Any,
    stock: Callable[..., Any],
    arguments: Mapping[str, Any],
    defaults: Mapping[str, Any] | None = None,
    known_obstacle: str | None = None,
) -> Any:
    """Decode with the engine if it can run the call, and with `stock` if not."""
    streamer = arguments.get("streamer")
    try:
        settings = read_settings(model, arguments, defaults)
        plain = stock_arguments(arguments)
        cause = known_obstacle or call_obstacle(model, settings.draft, plain)
        if cause is None:
            request = prepare(stock, with_stop_strings_built(model, plain))
            for length in set(request.mask.sum(1).tolist()):
                check_prompt(request.model, length)
            cause = request_obstacle(request, settings.draft)
        if cause is not None:
            return fall_back(stock, model, settings.draft, plain, cause)
        output = decode(request, settings, streamer)
    except BaseException:
        if streamer is not None:
            streamer.end()  # or a reader in another thread would wait for ever
        raise
    if streamer is not None:
        streamer.end()
    return output
