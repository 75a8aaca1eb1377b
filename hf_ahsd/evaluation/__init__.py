"""Measures what AHSD gains and loses against plain greedy decoding. Needs the `eval` extra."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hf_ahsd.evaluation.harness import evaluate

__all__ = ["evaluate"]


def __getattr__(name: str) -> Any:
    """On first use, since `hf-ahsd quantize` recounts text without that extra."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module("hf_ahsd.evaluation.harness").evaluate
