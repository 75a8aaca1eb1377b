"""What transformers loads for `custom_generate=`."""

from typing import Any

from hf_ahsd.frontend.routes.entry import generate_from_folder


def generate(model: Any, **arguments: Any) -> Any:
    return generate_from_folder(model, **arguments)
