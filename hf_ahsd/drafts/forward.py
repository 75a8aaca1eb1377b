"""Chooses how a draft runs: in the core, as a lean or int8 copy, compiled, or as it is."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_ahsd.config import AHSDConfig
from hf_ahsd.executor.compiled.compiler import Compiler
from hf_ahsd.executor.compiled.forward import CompiledForward
from hf_ahsd.executor.costs import PassMethod, estimate_cost
from hf_ahsd.executor.forward.lean import LeanForward, suits_lean
from hf_ahsd.executor.forward.selection import core_forward, suits_core
from hf_ahsd.executor.forward.stock import stock_forward
from hf_ahsd.executor.kv.cache import KVCache
from hf_ahsd.executor.kv.layout import Line
from hf_ahsd.executor.model.stock_code import is_unmodified
from hf_ahsd.executor.prompt import input_device
from hf_ahsd.executor.runners.slots import Forward
from hf_ahsd.executor.trial import passes_on_replica
from hf_ahsd.kernels.cache_specs import Features
from hf_ahsd.quantize.layers import quantized_layers
from hf_ahsd.quantize.quantizing import check_quantizable, int8_copy, quantizable_weights
from hf_ahsd.support.model_copies import kept_copy

# A draft's passes in a usual call, by width: lone tokens, branches, and a prompt.
_USUAL_DRAFTING = {1: 50, 4: 50, 128: 2}
_WORTH_A_COPY = 1.25  # it costs memory and some acceptance, and costs are only estimates


def check_self_draft(model: PreTrainedModel, wanted: str) -> None:
    try:
        if quantized_layers(model):
            raise ValueError("The model is quantized already, so its copy would be no faster.")
        if wanted not in ("auto", "int8"):
            raise ValueError(f"It cannot run with draft_precision={wanted!r}.")
        check_quantizable(model)
    except ValueError as error:
        raise ValueError(
            f'assistant_model="self" drafts with an int8 copy of the model. {error} '
            "Pass a small draft model, or none."
        ) from error


def kept_int8_copy(model: PreTrainedModel) -> PreTrainedModel:
    return kept_copy(model, "copy", lambda: int8_copy(model))


def draft_method(draft: PreTrainedModel, config: AHSDConfig, is_self: bool = False) -> PassMethod:
    """What the setting `draft_precision` comes to for a draft that is not compiled."""
    wanted, in_core = config.draft_precision, suits_core(draft)
    if wanted == "stock":
        return PassMethod("stock")
    if wanted == "int8" and draft.device.type != "cpu":
        raise ValueError("draft_precision='int8' needs a draft on a CPU. Use 'auto'.")
    if wanted != "auto" and not (is_self or in_core or _is_plain(draft)):
        raise ValueError(
            f"draft_precision={wanted!r} needs an unmodified draft on one device, with no adapters "
            "or hooks. Use 'auto'."
        )
    if is_self or (wanted == "int8" and quantizable_weights(draft)):
        return PassMethod("core" if in_core else "stock", int8_copy=True)
    if in_core:
        return PassMethod("core", int8_copy=wanted == "auto" and bool(quantizable_weights(draft)))
    if has_lean_form(draft):
        return PassMethod("lean")
    return PassMethod("stock", int8_copy=wanted == "auto" and _copy_pays(draft))


def has_lean_form(draft: PreTrainedModel) -> bool:
    """Whether the lean forward runs it, and has matched its architecture's own."""
    return suits_lean(draft) and _is_plain(draft) and passes_on_replica(draft, "slots", LeanForward)


class DraftForward:
    """A draft's forward, set up at its first pass, since a draft that is too costly never runs."""

    def __init__(
        self, draft: PreTrainedModel, method: PassMethod, compiler: Compiler | None = None
    ) -> None:
        self._draft, self._method, self._compiler = draft, method, compiler
        self.device = input_device(draft)

    def new_cache(self, slots: int, features: Features | None) -> KVCache[Any]:
        with self._without_autocast():
            return self._forward.new_cache(slots, features)

    def __call__(self, lines: Sequence[Line], cache: KVCache[Any]) -> Sequence[Tensor]:
        with self._without_autocast():
            return self._forward(lines, cache)

    def _without_autocast(self) -> contextlib.AbstractContextManager[Any]:
        """Turns autocast off for an int8 copy, which it would only slow down."""
        if self._method.int8_copy and torch.is_autocast_enabled("cpu"):
            return torch.autocast("cpu", enabled=False)
        return contextlib.nullcontext()

    @functools.cached_property
    def _forward(self) -> Forward:
        draft, (forward, is_copy) = self._draft, self._method
        if forward == "compiled":
            return CompiledForward(stock_forward(draft), draft, self._compiler or Compiler())
        model = kept_int8_copy(draft) if is_copy else draft
        if forward == "core" and (in_core := core_forward(model, cache_dtype=draft.dtype)):
            return in_core
        if forward == "stock" or not has_lean_form(model):
            return stock_forward(model)
        return kept_copy(draft, "lean", lambda: LeanForward(draft))


def _copy_pays(draft: PreTrainedModel) -> bool:
    if draft.device.type != "cpu" or not (_is_plain(draft) and quantizable_weights(draft)):
        return False
    own, copied = estimate_cost(draft), estimate_cost(draft, PassMethod(int8_copy=True))
    return _WORTH_A_COPY * copied.total(_USUAL_DRAFTING) < own.total(_USUAL_DRAFTING)


def _is_plain(draft: PreTrainedModel) -> bool:
    """Whether all its weights are there to be copied."""
    return (
        is_unmodified(draft)
        and not quantized_layers(draft)
        and len({(weight.device, weight.dtype) for weight in draft.parameters()}) == 1
        and all(type(weight) is nn.Parameter for weight in draft.parameters())
    )
