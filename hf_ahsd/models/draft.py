"""Chooses how a draft runs, and keeps its lean copy for as long as the weights stay the same."""

import dataclasses
import math
import threading
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_ahsd.models.cache import LaneCache
from hf_ahsd.models.graphs import GraphedForward
from hf_ahsd.models.int8 import has_int8_kernels
from hf_ahsd.models.lanes import Forward
from hf_ahsd.models.layout import Block
from hf_ahsd.models.lean import LeanForward
from hf_ahsd.models.stock import StockForward
from hf_ahsd.models.traits import is_tested

_LEAN_FAMILIES = frozenset({"llama", "mistral", "qwen2", "qwen3"})
_PLAIN_MODULES = (nn.Linear, nn.Embedding, nn.ModuleList, nn.SiLU)

_copies: weakref.WeakKeyDictionary[nn.Module, tuple[object, LeanForward]] = (
    weakref.WeakKeyDictionary()
)
_copies_lock = threading.Lock()


def check_graphs(draft: PreTrainedModel, precision: str) -> None:
    if draft.device.type != "cuda" or precision != "native":
        raise ValueError(
            "cuda_graphs=True needs an unmodified Llama, Mistral, Qwen2 or Qwen3 draft on one "
            "CUDA device, with draft_precision 'auto' or 'native'."
        )


def draft_precision(draft: PreTrainedModel, wanted: str, worth_quantizing: bool) -> str:
    """Resolve the `draft_precision` setting to "int8", "native" or "stock"."""
    if wanted == "stock" or not _has_lean_form(draft):
        if wanted not in ("auto", "stock"):
            raise ValueError(
                f"draft_precision={wanted!r} needs an unmodified Llama, Mistral, Qwen2 or Qwen3 "
                "draft on one device, with no adapters or hooks. Use 'auto'."
            )
        return "stock"
    can_quantize = draft.device.type == "cpu" and has_int8_kernels()
    if wanted == "int8" and not can_quantize:
        raise ValueError("draft_precision='int8' needs a draft on an x86 CPU. Use 'auto'.")
    if wanted == "auto":
        return "int8" if can_quantize and worth_quantizing else "native"
    return wanted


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
        self.device = StockForward.input_device(draft)

    def __call__(self, block: Block, cache: LaneCache, outputs: int) -> Tensor:
        if self._precision != "int8":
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
            return StockForward(self._draft)
        return GraphedForward(self._lean_copy()) if self._graphed else self._lean_copy()

    def _lean_copy(self) -> LeanForward:
        draft, quantize = self._draft, self._precision == "int8"
        state = (quantize, _fingerprint(draft), draft.config.to_dict())
        with _copies_lock:
            if draft not in _copies or _copies[draft][0] != state:
                _copies.pop(draft, None)  # free the stale copy before building the next
                # Int8 kernels raise on NaN, where a broken draft should only cost speed.
                quantize = quantize and all(
                    weight.sum().isfinite() for weight in draft.parameters()
                )
                _copies[draft] = (state, LeanForward(draft, quantize))
            return _copies[draft][1]


def _has_lean_form(draft: Any) -> bool:
    config = draft.config
    return (
        config.model_type in _LEAN_FAMILIES
        and is_tested(draft)
        and config.hidden_act == "silu"
        and all(_is_untouched(module) for module in draft.modules())
        and len({(weight.device, weight.dtype) for weight in draft.parameters()}) == 1
        and all(type(weight) is nn.Parameter for weight in draft.parameters())
    )


def _is_untouched(module: nn.Module) -> bool:
    stock_class = type(module) in _PLAIN_MODULES or type(module).__module__.startswith(
        ("transformers.models.", "transformers.activations")
    )
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    # transformers leaves its own idle hooks behind after a call with `output_hidden_states`.
    own_hooks = all(getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks)
    return stock_class and own_hooks and "forward" not in vars(module)


def _fingerprint(model: nn.Module) -> list[tuple[int, int]]:
    """Reads every weight, because edits through `.data` leave no other trace."""
    addresses, sums = [], []
    for weight in model.parameters():
        raw = weight.detach().reshape(-1).view(torch.uint8)
        aligned = len(raw) % 8 == 0 and raw.storage_offset() % 8 == 0
        words = raw.view(torch.int64) if aligned else raw
        addresses.append(weight.data_ptr())
        sums.append(words.sum() + words[::61].sum())  # the stride catches reordered rows
    return list(zip(addresses, torch.stack(sums).tolist(), strict=True))
