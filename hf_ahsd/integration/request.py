"""Lets stock `generate` prepare a call, and takes over where it would start to decode."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import StoppingCriteriaList, StopStringCriteria

from hf_ahsd.integration.settings import generation_setting
from hf_ahsd.models.compat import CACHE_ALIASES, CACHE_ARGUMENT
from hf_ahsd.models.traits import read_traits


@dataclass
class Request:
    """A `generate` call with its defaults resolved and its processors built."""

    model: Any
    input_ids: Tensor
    processors: list[Any]
    criteria: list[Any]
    config: Any
    #: The cache to return, and whether the caller brought it.
    cache: Any
    cache_is_callers: bool
    #: Always a boolean tensor.
    mask: Tensor
    #: All else that `generate` would hand to the model.
    model_inputs: dict[str, Any]

    @property
    def past_length(self) -> int:
        return 0 if self.cache is None else int(self.cache.get_seq_length())

    def prompts(self) -> list[list[int]]:
        """Each row's tokens without padding."""
        return [
            ids[keep].tolist() for ids, keep in zip(self.input_ids.cpu(), self.mask, strict=True)
        ]


def with_cache_renamed(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments, with a cache under the name that this release of transformers takes."""
    caches = [arguments[name] for name in CACHE_ALIASES if arguments.get(name) is not None]
    if len(caches) > 1:
        raise ValueError("Pass either `cache` or `past_key_values`, not both.")
    renamed = {name: value for name, value in arguments.items() if name not in CACHE_ALIASES}
    return renamed | ({CACHE_ARGUMENT: caches[0]} if caches else {})


def with_stop_strings_built(model: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """`generate` withholds the tokenizer when it is given a callable, and then cannot do this."""
    strings = generation_setting(model, arguments, "stop_strings")
    if strings is None or arguments.get("tokenizer") is None:
        return dict(arguments)
    criteria = StoppingCriteriaList(arguments.get("stopping_criteria") or [])
    if not any(type(criterion) is StopStringCriteria for criterion in criteria):
        criteria.append(StopStringCriteria(arguments["tokenizer"], strings))
    return {**arguments, "stopping_criteria": criteria, "stop_strings": None}


def prepare(stock: Callable[..., Any], arguments: Mapping[str, Any]) -> Request:
    """Runs no pass. `arguments` holds only what stock `generate` knows."""
    for name in ("inputs", "input_ids"):
        ids = arguments.get(name)
        if isinstance(ids, Tensor) and ids.numel() == 0:
            raise ValueError(f"The prompt is empty: `{name}` needs at least one token.")

    def capture(
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Request:
        mask = model_kwargs.pop("attention_mask", None)
        cache = model_kwargs.pop(CACHE_ARGUMENT, None)
        return Request(
            model=model,
            input_ids=input_ids,
            processors=list(logits_processor),
            criteria=list(stopping_criteria),
            config=generation_config,
            cache=cache,
            cache_is_callers=arguments.get(CACHE_ARGUMENT) is not None,
            mask=(torch.ones_like(input_ids) if mask is None else mask).bool().cpu(),
            model_inputs={name: value for name, value in model_kwargs.items() if value is not None},
        )

    request: Request = stock(**{**arguments, "streamer": None}, custom_generate=capture)
    return request


def check_prompt(model: Any, length: int, name: str = "The prompt") -> None:
    if length == 0:
        raise ValueError(f"{name} is empty: `input_ids` needs at least one unmasked token.")
    if length > (context := read_traits(model).context):
        raise ValueError(
            f"{name} has {length} tokens in `input_ids`, past the model's context of {context}. "
            "Shorten it."
        )
