"""Chooses how a draft runs: in the core, as a lean copy, as an int8 copy, or on its own forward."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_ahsd.kernels.library import load_core
from hf_ahsd.models.cache import LaneCache
from hf_ahsd.models.copies import kept_copy
from hf_ahsd.models.estimate import estimate_cost
from hf_ahsd.models.forwards import core_forward, stock_forward, suits_core
from hf_ahsd.models.graphs import GraphedForward
from hf_ahsd.models.int8_layers import int8_layers
from hf_ahsd.models.lanes import Forward
from hf_ahsd.models.layout import Line
from hf_ahsd.models.lean import LeanForward, suits_lean
from hf_ahsd.models.lean_whisper import LeanWhisperForward, suits_lean_whisper
from hf_ahsd.models.packed_layers import packed_layers
from hf_ahsd.models.probe import passes_on_replica
from hf_ahsd.models.prompt import input_device
from hf_ahsd.models.quantizing import check_quantizable, int8_copy, quantizable_layers
from hf_ahsd.models.stock_code import is_unmodified
from hf_ahsd.models.workload import is_toy

# A draft's passes in a usual call, by width: lone tokens, branches, and a prompt.
_USUAL_DRAFTING = {1: 50, 4: 50, 128: 2}
_WORTH_A_COPY = 1.25  # it costs memory and some acceptance, and costs are only estimates


def check_self_draft(model: PreTrainedModel, wanted: str) -> None:
    try:
        if int8_layers(model):
            raise ValueError("The model is int8 already, so its copy would be no faster.")
        if wanted not in ("auto", "int8"):
            raise ValueError(f"It cannot run with draft_precision={wanted!r}.")
        check_quantizable(model)
    except ValueError as error:
        raise ValueError(
            f'assistant_model="self" drafts with an int8 copy of the model. {error} '
            "Pass a small draft model, or none."
        ) from error


def kept_int8_copy(model: PreTrainedModel) -> Any:
    return kept_copy(model, "copy", lambda: int8_copy(model))


def check_graphs(draft: PreTrainedModel, precision: str) -> None:
    if draft.device.type != "cuda" or precision != "native" or not suits_lean(draft):
        raise ValueError(
            "cuda_graphs=True needs an unmodified Llama, Mistral, Qwen2 or Qwen3 draft on one "
            "CUDA device, with draft_precision 'auto' or 'native'."
        )


def draft_precision(draft: PreTrainedModel, wanted: str, worth_quantizing: bool) -> str:
    """Resolve the `draft_precision` setting to "int8", "native", "copy" or "stock".

    A "copy" is the whole model in int8. Only Whisper has a lean forward in "int8".
    """
    in_core = suits_core(draft)
    if wanted == "stock" or not (in_core or has_lean_form(draft)):
        if wanted not in ("auto", "stock"):
            raise ValueError(
                f"draft_precision={wanted!r} needs an unmodified Llama, Mistral, Qwen2, Qwen3 or "
                "Whisper draft on one device, or one that the compiled core runs, with no "
                "adapters or hooks. Use 'auto'."
            )
        return "copy" if wanted == "auto" and worth_quantizing and _copy_pays(draft) else "stock"
    is_on_cpu = draft.device.type == "cpu"
    if wanted == "int8" and not is_on_cpu:
        raise ValueError("draft_precision='int8' needs a draft on a CPU. Use 'auto'.")
    is_int8_fast = in_core or (suits_lean_whisper(draft) and is_on_cpu and load_core() is not None)
    gains = wanted == "auto" and worth_quantizing and is_int8_fast
    if (wanted == "int8" or gains) and quantizable_layers(draft) and not int8_layers(draft):
        return "int8" if suits_lean_whisper(draft) else "copy"
    return "native"


def has_lean_form(draft: Any) -> bool:
    """Whether a hand-written torch forward runs it, and has matched its architecture's own."""
    if suits_lean(draft):
        return _is_plain(draft) and passes_on_replica(draft, "lanes", LeanForward)
    is_whisper = suits_lean_whisper(draft) and _is_plain(draft)
    return is_whisper and passes_on_replica(draft, "prefilled lanes", LeanWhisperForward)


class DraftForward:
    """A draft that speaks the target's vocabulary. Its set-up waits for the first pass."""

    def __init__(
        self, draft: PreTrainedModel, precision: str, vocabulary: int, graphed: bool = False
    ) -> None:
        self._graphed = graphed
        self._draft = draft
        self._precision = precision
        self._vocabulary = vocabulary
        self._own_vocabulary = draft.config.get_text_config(decoder=True).vocab_size
        self.device = input_device(draft)

    def __call__(self, lines: Sequence[Line], cache: LaneCache) -> Sequence[Tensor]:
        if self._precision in ("int8", "copy") and torch.is_autocast_enabled("cpu"):
            with torch.autocast("cpu", enabled=False):  # it would only slow them down
                return self(lines, cache)
        missing = self._vocabulary - self._own_vocabulary
        if missing <= 0:
            return [each[:, : self._vocabulary] for each in self._forward(lines, cache)]
        known = [line.with_tokens_below(self._own_vocabulary) for line in lines]
        logits = self._forward(known, cache)
        return [nn.functional.pad(each, (0, missing), value=-math.inf) for each in logits]

    @functools.cached_property
    def _forward(self) -> Forward:
        draft, precision = self._draft, self._precision
        if precision == "copy":
            twin = kept_int8_copy(draft)
            return core_forward(twin, cache_dtype=draft.dtype) or stock_forward(twin)
        if precision == "native" and not self._graphed and (in_core := core_forward(draft)):
            return in_core
        if precision == "stock" or not has_lean_form(draft):
            return stock_forward(draft)
        if suits_lean_whisper(draft):
            return kept_copy(
                draft, precision, lambda: LeanWhisperForward(draft, precision == "int8")
            )
        lean = kept_copy(draft, precision, lambda: LeanForward(draft))
        return GraphedForward(lean) if self._graphed else lean


def _copy_pays(draft: Any) -> bool:
    if is_toy(draft) or draft.device.type != "cpu" or not _is_plain(draft):
        return False
    if not quantizable_layers(draft):
        return False
    own, copied = (estimate_cost(draft, each).total(_USUAL_DRAFTING) for each in ("stock", "copy"))
    return _WORTH_A_COPY * copied < own


def _is_plain(draft: Any) -> bool:
    """Whether all its weights are there to be copied."""
    return (
        is_unmodified(draft)
        and not (int8_layers(draft) or packed_layers(draft))
        and len({(weight.device, weight.dtype) for weight in draft.parameters()}) == 1
        and all(type(weight) is nn.Parameter for weight in draft.parameters())
    )
