"""Puts a PEFT adapter on a target, with the tokens that it adds."""

from typing import Any

import peft


def with_adapter(model: Any, name: str) -> Any:
    if (size := _vocabulary_of(name, model)) is not None:
        # The adapter's own tables replace the new rows at once.
        model.resize_token_embeddings(size, mean_resizing=False)
    try:
        return peft.PeftModel.from_pretrained(model, name).eval()
    except RuntimeError as error:
        raise ValueError(f"The adapter {name} does not fit the model: {error}") from error


def _vocabulary_of(adapter: str, model: Any) -> int | None:
    """The rows of the token table that the adapter holds, if the model's has another number."""
    tables = model.get_input_embeddings(), model.get_output_embeddings()
    names = [name for name, module in model.named_modules() if module in tables]
    inner = ("weight", "base_layer.weight", "token_adapter.base_layer.weight")
    keys = tuple(f".{name}.{each}" for name in names for each in inner)
    weights = peft.load_peft_weights(adapter, device="cpu")
    sizes = {len(tensor) for key, tensor in weights.items() if key.endswith(keys)}
    return max(sizes - {tables[0].num_embeddings}, default=None)
