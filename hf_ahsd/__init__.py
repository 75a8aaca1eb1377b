"""Adaptive Hybrid Speculative Decoding for Hugging Face `generate`."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hf_ahsd.bulk.collator import LengthBucketCollator
    from hf_ahsd.bulk.generate_batch import generate_batch
    from hf_ahsd.config import AHSDConfig
    from hf_ahsd.integration.candidate_generator import AHSDCandidateGenerator
    from hf_ahsd.integration.enable import enable
    from hf_ahsd.integration.entry import generate
    from hf_ahsd.method.gate import ConfidenceGate
    from hf_ahsd.models.packing import pack_weights
    from hf_ahsd.stats import AHSDStats

__version__ = "0.1.0"

#: The folder to pass as `custom_generate=`.
STRATEGY = str(Path(__file__).parent / "strategy")

# Imported on first use, so that the command line starts without loading torch.
_MODULES = {
    "AHSDCandidateGenerator": "integration.candidate_generator",
    "AHSDConfig": "config",
    "AHSDStats": "stats",
    "ConfidenceGate": "method.gate",
    "LengthBucketCollator": "bulk.collator",
    "enable": "integration.enable",
    "generate": "integration.entry",
    "generate_batch": "bulk.generate_batch",
    "pack_weights": "models.packing",
}

__all__ = [
    "STRATEGY",
    "AHSDCandidateGenerator",
    "AHSDConfig",
    "AHSDStats",
    "ConfidenceGate",
    "LengthBucketCollator",
    "enable",
    "generate",
    "generate_batch",
    "pack_weights",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'hf_ahsd' has no attribute {name!r}")
    return getattr(importlib.import_module(f"hf_ahsd.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
