"""Chooses how a target's passes run."""

from typing import Any

from hf_ahsd.models.fused import FusedForward, can_fuse
from hf_ahsd.models.lanes import Forward
from hf_ahsd.models.stock import StockForward
from hf_ahsd.models.whisper import WhisperForward


def best_forward(model: Any) -> Forward:
    return FusedForward(model) if can_fuse(model) else stock_forward(model)


def stock_forward(model: Any) -> StockForward:
    return WhisperForward(model) if model.config.model_type == "whisper" else StockForward(model)
