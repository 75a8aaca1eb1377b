"""The steps from int8 to int4. The int8 model supplies the activations, so no floats are held."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from hf_ahsd.kernels.products import empty_weights
from hf_ahsd.quantize.configs import Int4Config
from hf_ahsd.quantize.embeddings import quantize_tables
from hf_ahsd.quantize.int4.progress import Progress
from hf_ahsd.quantize.int4.sensitivity import sensitivities
from hf_ahsd.quantize.layers import is_quantized
from hf_ahsd.quantize.quantizing import embedding_tables, head_of
from hf_ahsd.quantize.text_writer import text_writer
from hf_ahsd.quantize.watching import MatrixPath, watched_copy
from hf_ahsd.quantize.weight import QuantizedWeight, stored_shape
from hf_ahsd.support.memory import drop_mapped_pages, return_freed_memory
from hf_ahsd.support.model_kinds import unwrap

_FITTING_ROWS, _HELD_OUT_ROWS = 32, 4
_INT8_SHARE = 1 / 6  # of the layers' weights, which brings them to 4.73 bits on average


def check_convertible(model: PreTrainedModel, config: Int4Config) -> None:
    model = unwrap(model)
    writes = getattr(model, "main_input_name", None) == "input_ids" and model.can_generate()
    if not writes or model.config.is_encoder_decoder:
        raise ValueError(
            "Int4 is fitted to text that the model writes, so it needs a decoder-only language "
            f"model with its head, and not a {type(model).__name__}. Use int8."
        )
    size = model.config.get_text_config(decoder=True).vocab_size
    if not all(0 <= token < size for text in config.calibration for token in text):
        raise ValueError(f"The calibration text has an id outside the vocabulary of {size}.")


@torch.inference_mode(False)
@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def convert_to_int4(model: PreTrainedModel, config: Int4Config) -> Progress:
    """The model stays as it is until every step has been done."""
    model = unwrap(model)
    progress = Progress(model, config)
    with progress.in_use():
        _convert_layers(model, config, progress)
    quantize_tables(model)
    return_freed_memory()
    return progress


def _convert_layers(model: PreTrainedModel, config: Int4Config, progress: Progress) -> None:
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if is_quantized(layer) and layer is not head_of(model)
    }

    def in_int4(place: MatrixPath, weight: QuantizedWeight, tokens: Tensor | None = None) -> Any:
        """An expert that the text never reached has no `tokens`."""
        stored = progress.step(
            str(place), lambda: QuantizedWeight.of(weight.dequantize(), "int4", tokens).panels
        )
        return QuantizedWeight(stored, weight.shape, "int4")

    def fit_and_choose() -> Tensor:
        text = progress.text(lambda: text_writer()(model, config, _FITTING_ROWS + _HELD_OUT_ROWS))
        for table in embedding_tables(model):
            drop_mapped_pages(table.weight)
        reached = _fit(model, layers, in_int4, text[:_FITTING_ROWS])
        harms = sensitivities(model, reached, in_int4, text[_FITTING_ROWS:], config.seed)
        chosen = _least_harmful(
            reached, harms, [layers[n].quantized.shape.numel() for n in reached]
        )
        return torch.tensor([name in chosen for name in layers], device="cpu")

    is_chosen = progress.step("choice", fit_and_choose)
    for (name, layer), chosen in zip(layers.items(), is_chosen.tolist(), strict=True):
        if chosen:
            layer.quantized = _gathered(name, layer.quantized, in_int4)


def _fit(model: PreTrainedModel, layers: dict[str, Any], in_int4: Any, text: Tensor) -> list[str]:
    """Rounds each matrix as one pass over the text reaches it. Returns the layers reached."""
    reached = set()

    def product(
        place: MatrixPath, weight: QuantizedWeight, inputs: Tensor, bias: Tensor | None
    ) -> Tensor:
        in_int4(place, weight, inputs.flatten(0, -2))
        return_freed_memory()
        reached.add(place.layer)
        bar.update(weight.shape.numel())
        return weight.multiply(inputs, bias)

    total = sum(layer.quantized.shape.numel() for layer in layers.values())
    with tqdm(desc="Rounding to int4", total=total, unit=" weights", unit_scale=True) as bar:
        watched_copy(model, layers, product).base_model(input_ids=text, use_cache=False)
    return [name for name in layers if name in reached]


def _least_harmful(layers: Sequence[str], harms: Tensor, sizes: Sequence[int]) -> set[str]:
    """All but those for which staying in int8 saves the most divergence for each byte."""
    chosen, spare = set(layers), _INT8_SHARE * sum(sizes)
    for at in (harms / harms.new_tensor(sizes)).argsort(descending=True, stable=True).tolist():
        if sizes[at] <= spare:
            chosen.remove(layers[at])
            spare -= sizes[at]
    return chosen


def _gathered(name: str, weight: QuantizedWeight, in_int4: Any) -> QuantizedWeight:
    stored = empty_weights(stored_shape(weight.shape, "int4"), torch.uint8)
    if len(weight.shape) == 2:
        stored.copy_(in_int4(MatrixPath(name), weight).panels)
    else:
        for expert, own in enumerate(stored):
            own.copy_(in_int4(MatrixPath(name, expert), weight.expert(expert)).panels)
    return QuantizedWeight(stored, weight.shape, "int4")
