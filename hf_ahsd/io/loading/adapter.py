"""Puts a PEFT adapter on a target: with the tokens that it adds, and every one of its weights."""

import re
from collections.abc import Sequence
from typing import Any

import peft
import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from hf_ahsd.support.aliases import Keywords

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

    def applied_to(self, model: PreTrainedModel, name: str = "default") -> PreTrainedModel:
        """The model may have other adapters already, under other names."""
        is_wrapped = isinstance(model, peft.PeftModel)
        base = model.get_base_model() if is_wrapped else model
        if (size := self._vocabulary_for(base)) is not None:
            # The adapter's own tables replace the new rows at once.
            base.resize_token_embeddings(size, mean_resizing=False)
        config, renaming = peft.PeftConfig.from_pretrained(self._name), None
        has_tower = any(path.startswith(_TEXT_TOWER) for path, _ in base.named_modules())
        if has_tower and not self._is_multimodal and not config.is_prompt_learning:
            renaming = {f"^{re.escape(_TEXT_MODEL)}": _TEXT_TOWER}
            config.exclude_modules = rf"(?!{re.escape(_TEXT_TOWER)}|lm_head).*"
        elif self._is_multimodal and not any(_TOWERS.search(n) for n, _ in base.named_modules()):
            renaming = {f"^{re.escape(_TEXT_TOWER)}": _TEXT_MODEL}
        options: Keywords = {"key_mapping": renaming, "strict_adapter_check": "error"}
        try:
            if not is_wrapped:
                return peft.PeftModel.from_pretrained(
                    model, self._name, name, config=config, **options
                ).eval()
            model.add_adapter(name, config)
            model.load_adapter(self._name, name, **options)
        except (RuntimeError, ValueError) as error:
            cause = str(error)[:_LONGEST_CAUSE]
            raise ValueError(f"The adapter {self._name} does not fit the model: {cause}") from error
        return model.eval()

    def check_can_share(self, model: PreTrainedModel) -> None:
        """Raises ValueError if it would change what the base model or another adapter gets."""
        config = peft.PeftConfig.from_pretrained(self._name)
        is_lora = config.peft_type == peft.PeftType.LORA and not config.alora_invocation_tokens
        if not is_lora or config.use_dora or config.bias != "none" or config.target_parameters:
            cause = "it is no plain LoRA"
        elif config.layer_replication or config.init_lora_weights not in (
            True,
            False,
            "gaussian",
            "eva",
            "orthogonal",
        ):
            cause = "loading it changes the base model"
        elif self._vocabulary_for(model) or self._replaces_weights_of(model):
            cause = "it brings its own token table"
        else:
            return
        raise ValueError(
            f"The adapter {self._name} cannot share a base, because {cause}. Serve it alone, with "
            "no name."
        )

    def _replaces_weights_of(self, model: PreTrainedModel) -> bool:
        """PEFT saves the tables that an adapter targets, and loads them over the model's own."""
        if not (keys := [key for key in self._shapes if key.endswith(".base_layer.weight")]):
            return False
        saved, own = peft.load_peft_weights(self._name, device="cpu"), model.state_dict()
        paths = (
            re.sub(r"^base_model\.model\.|\.(token_adapter|base_layer)", "", key) for key in keys
        )
        return not all(
            path in own and saved[key].to(own[path]).equal(own[path])
            for key, path in zip(keys, paths, strict=True)
        )

    def _vocabulary_for(self, model: PreTrainedModel) -> int | None:
        """The rows of the token table that it holds, if the model's has another number."""
        tables = model.get_input_embeddings(), model.get_output_embeddings()
        names = [name.rpartition(".")[2] for name, each in model.named_modules() if each in tables]
        inner = ("weight", "base_layer.weight", "token_adapter.base_layer.weight")
        endings = tuple(f".{name}.{each}" for name in names for each in inner)
        sizes = {shape[0] for key, shape in self._shapes.items() if key.endswith(endings)}
        return max(sizes - {tables[0].num_embeddings}, default=None)


def side_by_side(model: PreTrainedModel, adapters: Sequence[Adapter]) -> PreTrainedModel:
    """One model with all the adapters, in their order. A call picks one with `adapter_names`."""
    for adapter in adapters:
        adapter.check_can_share(model)
    for number, adapter in enumerate(adapters):
        model = adapter.applied_to(model, f"adapter_{number}")
    return model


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
