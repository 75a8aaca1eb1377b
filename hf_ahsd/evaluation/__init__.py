"""Measures what AHSD gains and loses against plain greedy decoding. Needs the `eval` extra."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hf_ahsd.evaluation.harness import evaluate

__all__ = ["evaluate"]


def __getattr__(name: str) -> object:
    """Imports `evaluate` on first use, so that stored results can be read without the extra."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("hf_ahsd.evaluation.harness"), name)
