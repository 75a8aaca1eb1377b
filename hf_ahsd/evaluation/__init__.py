"""Measures what AHSD gains and loses against plain greedy decoding. Needs the `eval` extra."""

from hf_ahsd.evaluation.harness import evaluate

__all__ = ["evaluate"]
