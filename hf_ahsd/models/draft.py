"""Chooses how a draft runs: on its own forward, as a lean copy, or as an int8 copy."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_ahsd.models.cache import LaneCache
from hf_ahsd.models.copies import kept_copy
from hf_ahsd.models.draft_kernels import USUAL_DRAFTING, choose_draft_kernel
from hf_ahsd.models.estimate import estimate_cost
from hf_ahsd.models.forwards import best_forward
from hf_ahsd.models.graphs import GraphedForward
from hf_ahsd.models.int8 import choose_int8_plan
from hf_ahsd.models.int8_kernels import retry_kernels
from hf_ahsd.models.int8_layers import int8_layers
from hf_ahsd.models.lanes import Forward
from hf_ahsd.models.layout import Block
from hf_ahsd.models.lean import LeanForward
from hf_ahsd.models.lean_whisper import LeanWhisperForward
from hf_ahsd.models.llama_family import foreign_hooks, has_stock_code, is_llama_family
from hf_ahsd.models.prompt import input_device
from hf_ahsd.models.quantizing import int8_copy, plan_for, quantizable_layers
from hf_ahsd.models.widening import stock_cost
from hf_ahsd.models.workload import Workload, is_toy

_WORTH_A_COPY = 1.25  # it costs memory and some acceptance, and costs are only estimates


def check_self_draft(model: PreTrainedModel, wanted: str) -> None:
    try:
        if int8_layers(model):
            raise ValueError("The model is int8 already, so its copy would be no faster.")
        if wanted not in ("auto", "int8"):
            raise ValueError(f"It cannot run with draft_precision={wanted!r}.")
        plan_for(model)
    except ValueError as error:
        raise ValueError(
            f'assistant_model="self" drafts with an int8 copy of the model. {error} '
            "Pass a small draft model, or none."
        ) from error


def kept_int8_copy(model: PreTrainedModel) -> Any:
    return kept_copy(model, "copy", lambda: int8_copy(model, plan_for(model)))


def check_graphs(draft: PreTrainedModel, precision: str) -> None:
    if draft.device.type != "cuda" or precision != "native" or not is_llama_family(draft):
        raise ValueError(
            "cuda_graphs=True needs an unmodified Llama, Mistral, Qwen2 or Qwen3 draft on one "
            "CUDA device, with draft_precision 'auto' or 'native'."
        )


def draft_precision(draft: PreTrainedModel, wanted: str, worth_quantizing: bool) -> str:
    """Resolve the `draft_precision` setting to "int8", "native", "copy" or "stock"."""
    if wanted == "stock" or not has_lean_form(draft):
        if wanted not in ("auto", "stock"):
            raise ValueError(
                f"draft_precision={wanted!r} needs an unmodified Llama, Mistral, Qwen2, Qwen3 or "
                "Whisper draft on one device, with no adapters or hooks. Use 'auto'."
            )
        return "copy" if wanted == "auto" and worth_quantizing and _copy_pays(draft) else "stock"
    if wanted == "native" or (wanted == "auto" and not worth_quantizing):
        return "native"
    size = Workload.of(draft).size
    kernel = choose_draft_kernel(size) if draft.device.type == "cpu" else None
    if kernel is None:
        if wanted == "int8":
            raise ValueError(
                "draft_precision='int8' needs a CPU on which torch's int8 kernels work. Use 'auto'."
            )
        return "native"
    own = stock_cost(size, draft.dtype)
    is_faster = kernel.cost.total(USUAL_DRAFTING) < own.total(USUAL_DRAFTING)
    return "int8" if wanted == "int8" or is_faster else "native"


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
        self._forward: Forward | None = None
        self.device = input_device(draft)

    def __call__(self, block: Block, cache: LaneCache, outputs: int) -> Tensor:
        if self._precision not in ("int8", "copy"):
            return self._run(block, cache, outputs)
        with torch.autocast("cpu", enabled=False):  # the int8 kernels take fp32 only
            return self._run(block, cache, outputs)

    def _run(self, block: Block, cache: LaneCache, outputs: int) -> Tensor:
        if self._forward is None:
            self._forward = self._set_up()
        missing = self._vocabulary - self._own_vocabulary
        if missing <= 0:
            return self._forward(block, cache, outputs)[..., : self._vocabulary]
        known = block.tokens.clamp(max=self._own_vocabulary - 1)
        logits = self._forward(dataclasses.replace(block, tokens=known), cache, outputs)
        return nn.functional.pad(logits, (0, missing), value=-math.inf)

    def _set_up(self) -> Forward:
        if self._precision == "stock":
            return best_forward(self._draft)
        if self._precision == "copy":
            return best_forward(kept_int8_copy(self._draft))
        lean = kept_copy(self._draft, self._precision, self._lean_copy)
        return GraphedForward(lean) if self._graphed else lean

    def _lean_copy(self) -> Any:
        draft = self._draft
        lean = LeanForward if is_llama_family(draft) else LeanWhisperForward
        retry_kernels()
        # Some int8 kernels raise on NaN, where a broken draft should only cost speed.
        if self._precision == "int8" and all(each.sum().isfinite() for each in draft.parameters()):
            return lean(draft, choose_draft_kernel(Workload.of(draft).size))
        return lean(draft, None)


def _copy_pays(draft: Any) -> bool:
    if is_toy(draft) or draft.device.type != "cpu" or not _is_unmodified(draft):
        return False
    if not quantizable_layers(draft) or not choose_int8_plan(Workload.of(draft).size):
        return False
    own, copied = (estimate_cost(draft, each).total(USUAL_DRAFTING) for each in ("stock", "copy"))
    return _WORTH_A_COPY * copied < own


def has_lean_form(draft: Any) -> bool:
    is_whisper = draft.config.model_type == "whisper" and draft.config.activation_function == "gelu"
    return (is_llama_family(draft) or is_whisper) and _is_unmodified(draft)


def _is_unmodified(draft: Any) -> bool:
    return (
        all(has_stock_code(each) and not foreign_hooks(each) for each in draft.modules())
        and len({(weight.device, weight.dtype) for weight in draft.parameters()}) == 1
        and all(type(weight) is nn.Parameter for weight in draft.parameters())
    )
