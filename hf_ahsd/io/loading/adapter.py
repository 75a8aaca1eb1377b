"""Puts a PEFT adapter on a target: with the tokens that it adds, and every one of its weights."""

import re
from typing import Any

import peft
import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

#: Where a multimodal class and a text-only one keep the same layers.
_TEXT_TOWER, _TEXT_MODEL = "model.language_model.", "model."
_TOWERS = re.compile(r"\.(language_model|visual|vision_tower|vision_model|audio_tower)\.")
_LONGEST_CAUSE = 400  # PEFT lists every key


class Adapter:
    """A PEFT adapter, by its folder or its Hub id."""

    def __init__(self, name: str) -> None:
        self._name = name
        weights = peft.load_peft_weights(name, device="cpu")
        self._shapes = {key: each.shape for key, each in weights.items()}
        self._is_multimodal = any(map(_TOWERS.search, weights))

    def model_class(self, config: PreTrainedConfig) -> Any:
        """The multimodal class if the adapter was trained on that, and otherwise None."""
        can_see = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        return transformers.AutoModelForImageTextToText if self._is_multimodal and can_see else None

    def applied_to(self, model: PreTrainedModel) -> PreTrainedModel:
        if (size := self._vocabulary_for(model)) is not None:
            # The adapter's own tables replace the new rows at once.
            model.resize_token_embeddings(size, mean_resizing=False)
        config, renaming = peft.PeftConfig.from_pretrained(self._name), None
        has_tower = any(name.startswith(_TEXT_TOWER) for name, _ in model.named_modules())
        if has_tower and not self._is_multimodal and not config.is_prompt_learning:
            renaming = {f"^{re.escape(_TEXT_MODEL)}": _TEXT_TOWER}
            config.exclude_modules = rf"(?!{re.escape(_TEXT_TOWER)}|lm_head).*"
        elif self._is_multimodal and not any(_TOWERS.search(n) for n, _ in model.named_modules()):
            renaming = {f"^{re.escape(_TEXT_TOWER)}": _TEXT_MODEL}
        try:
            return peft.PeftModel.from_pretrained(
                model, self._name, config=config, key_mapping=renaming, strict_adapter_check="error"
            ).eval()
        except (RuntimeError, ValueError) as error:
            cause = str(error)[:_LONGEST_CAUSE]
            raise ValueError(f"The adapter {self._name} does not fit the model: {cause}") from error

    def _vocabulary_for(self, model: PreTrainedModel) -> int | None:
        """The rows of the token table that it holds, if the model's has another number."""
        tables = model.get_input_embeddings(), model.get_output_embeddings()
        names = [name.rpartition(".")[2] for name, each in model.named_modules() if each in tables]
        inner = ("weight", "base_layer.weight", "token_adapter.base_layer.weight")
        endings = tuple(f".{name}.{each}" for name in names for each in inner)
        sizes = {shape[0] for key, shape in self._shapes.items() if key.endswith(endings)}
        return max(sizes - {tables[0].num_embeddings}, default=None)


@torch.no_grad()
def merged(tuned: Any, name: str) -> PreTrainedModel:
    """The base model, with all that the adapter of this name does in its own weights."""
    config = tuned.active_peft_config
    if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
        raise ValueError(f"The adapter {name} acts on the prompt, and so cannot be merged.")
    _untie_head(tuned.get_base_model())
    model = tuned.merge_and_unload()
    table, head = model.get_input_embeddings().weight, model.get_output_embeddings()
    if head is not None and model.config.tie_word_embeddings:
        if head.weight.equal(table):
            head.weight = table
        else:  # or loading the folder would tie the two again
            for each in (model.config, model.config.get_text_config(decoder=True)):
                each.tie_word_embeddings = False
            model.all_tied_weights_keys = {}
    return model


def _untie_head(model: PreTrainedModel) -> None:
    """What is merged into the head must not reach the token table, nor the reverse."""
    head = model.get_output_embeddings()
    if (layer := getattr(head, "base_layer", head)) is not None and type(layer) is torch.nn.Linear:
        layer.weight = torch.nn.Parameter(layer.weight.clone(), requires_grad=False)
