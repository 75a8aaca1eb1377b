"""`hf_ahsd.generate`, the route that needs no change to the model."""

from typing import Any

from transformers import PreTrainedModel

from hf_ahsd.frontend.routes.enable import current_handle
from hf_ahsd.frontend.routes.entry import generate_as_given, positional_names, run, stock_generate
from hf_ahsd.support.compat import is_prepared

_WORKING_FORMS = """\
custom_generate=hf_ahsd.generate cannot work, because transformers gives a callable neither \
`assistant_model` nor `streamer`. Use one of:
    model.generate(**inputs, assistant_model=draft, custom_generate=hf_ahsd.STRATEGY, \
trust_remote_code=True)
    hf_ahsd.enable(model); model.generate(**inputs, assistant_model=draft)
    hf_ahsd.generate(model, **inputs, assistant_model=draft)"""


def generate(model: PreTrainedModel, inputs: Any = None, **arguments: Any) -> Any:
    """`model.generate`, decoded with AHSD.

    Takes the arguments of `generate`, and also `max_divergence`, `max_regret`, `ahsd_config`,
    `profile`, `candidate_generator`, `gate`, `json_schema`, `prediction`, `seed`, `cache_salt` and
    `local_files_only`. With `return_dict_in_generate=True` the output also has `.ahsd_stats`.
    """
    if is_prepared(arguments.get("generation_config")):
        raise ValueError(_WORKING_FORMS)
    if inputs is not None:
        arguments[positional_names(model)[0]] = inputs
    if (handle := current_handle(model)) is None:
        return generate_as_given(model, **arguments)
    output, handle.last_stats = run(model, stock_generate(model), arguments, handle.defaults)
    return output
