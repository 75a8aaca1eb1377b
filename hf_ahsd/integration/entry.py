"""The one function that every route to AHSD goes through."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from transformers import GenerationMixin

from hf_ahsd.integration.call import Call
from hf_ahsd.integration.decoding import decode
from hf_ahsd.models.usage import generating
from hf_ahsd.stats import AHSDStats

_WORKING_FORMS = """\
custom_generate=hf_ahsd.generate cannot work, because transformers gives a callable neither \
`assistant_model` nor `streamer`. Use one of:
    model.generate(**inputs, assistant_model=draft, custom_generate=hf_ahsd.STRATEGY, \
trust_remote_code=True)
    hf_ahsd.enable(model); model.generate(**inputs, assistant_model=draft)
    hf_ahsd.generate(model, **inputs, assistant_model=draft)"""


def generate(model: Any, inputs: Any = None, **arguments: Any) -> Any:
    """`model.generate`, decoded with AHSD.

    Takes the arguments of `generate`, and also `max_divergence`, `max_regret`, `ahsd_config`,
    `profile` and `candidate_generator`. With `return_dict_in_generate=True` the output also has
    `.ahsd_stats`.
    """
    if hasattr(arguments.get("generation_config"), "_eos_token_tensor"):  # already prepared
        raise ValueError(_WORKING_FORMS)
    if inputs is not None:
        arguments["inputs"] = inputs
    return run(model, stock_generate(model), arguments)[0]


def generate_from_folder(model: Any, **arguments: Any) -> Any:
    """`generate`, for a call that is already inside `GenerationMixin.generate`.

    A model's own `generate`, such as Whisper's, has had its turn and must not run again.
    """
    given = {name: value for name, value in arguments.items() if value is not None}
    # Unlike the signature's defaults, a setting given as None overrides the generation config.
    cleared = {
        name: None for name in arguments.keys() - given if hasattr(model.generation_config, name)
    }
    return run(model, functools.partial(GenerationMixin.generate, model), given | cleared)[0]


def stock_generate(model: Any) -> Callable[..., Any]:
    """The model's `generate`, whether or not `enable` has replaced it."""
    model = getattr(model, "_orig_mod", model)
    if not hasattr(type(model), "generate"):
        raise ValueError(f"`model` must be a model with `generate`, not a {type(model).__name__}.")
    return functools.partial(type(model).generate, model)


def run(
    model: Any,
    stock: Callable[..., Any],
    arguments: Mapping[str, Any],
    defaults: Mapping[str, Any] | None = None,
    known_obstacle: str | None = None,
) -> tuple[Any, AHSDStats]:
    """What `generate` returns, and the statistics, which a bare tensor cannot carry."""
    streamer = arguments.get("streamer")
    try:
        call = Call(model, stock, arguments, defaults)
        with generating(model):
            outcome = known_obstacle or call.dispatch({})
            if isinstance(outcome, str):
                return call.fall_back({}, outcome), AHSDStats(fallback=outcome)
            result = decode(call, outcome, streamer)
    except BaseException:
        if streamer is not None:
            streamer.end()  # or a reader in another thread would wait for ever
        raise
    if streamer is not None:
        streamer.end()
    return result
