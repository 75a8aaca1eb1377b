"""Adaptive Hybrid Speculative Decoding for Hugging Face `generate`."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hf_ahsd.quantize.registration import register_quantizers
from hf_ahsd.quantize.text_writer import register_text_writer
from hf_ahsd.support.version import __version__ as __version__

if TYPE_CHECKING:
    from hf_ahsd.config import AHSDConfig as AHSDConfig
    from hf_ahsd.drafts.heads.block import BlockDraft as BlockDraft
    from hf_ahsd.drafts.heads.eagle3 import Eagle3Draft as Eagle3Draft
    from hf_ahsd.drafts.heads.mtp import MtpDraft as MtpDraft
    from hf_ahsd.drafts.loading import load_draft as load_draft
    from hf_ahsd.engine.accept.gate import ConfidenceGate as ConfidenceGate
    from hf_ahsd.frontend.bulk.collator import LengthBucketCollator as LengthBucketCollator
    from hf_ahsd.frontend.bulk.generate_batch import generate_batch as generate_batch
    from hf_ahsd.frontend.routes.candidate_generator import (
        AHSDCandidateGenerator as AHSDCandidateGenerator,
    )
    from hf_ahsd.frontend.routes.enable import enable as enable
    from hf_ahsd.frontend.routes.generate import generate as generate
    from hf_ahsd.io.loading.target import load as load
    from hf_ahsd.quantize.configs import Int4Config as Int4Config
    from hf_ahsd.quantize.configs import Int8Config as Int8Config
    from hf_ahsd.quantize.packing import pack_weights as pack_weights
    from hf_ahsd.stats import AHSDStats as AHSDStats


#: The folder to pass as `custom_generate=`.
STRATEGY = str(Path(__file__).parent / "frontend" / "strategy")

# Imported on first use, so that the command line starts without loading torch.
_MODULES = {
    "AHSDCandidateGenerator": "frontend.routes.candidate_generator",
    "AHSDConfig": "config",
    "AHSDStats": "stats",
    "ConfidenceGate": "engine.accept.gate",
    "BlockDraft": "drafts.heads.block",
    "Eagle3Draft": "drafts.heads.eagle3",
    "MtpDraft": "drafts.heads.mtp",
    "Int4Config": "quantize.quantizer",
    "Int8Config": "quantize.quantizer",
    "LengthBucketCollator": "frontend.bulk.collator",
    "enable": "frontend.routes.enable",
    "generate": "frontend.routes.generate",
    "generate_batch": "frontend.bulk.generate_batch",
    "load": "io.loading.target",
    "load_draft": "drafts.loading",
    "pack_weights": "quantize.packing",
}

__all__ = ["STRATEGY", *_MODULES]

register_quantizers()
register_text_writer(
    lambda: importlib.import_module("hf_ahsd.frontend.calibration_text").write_text
)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'hf_ahsd' has no attribute {name!r}")
    return getattr(importlib.import_module(f"hf_ahsd.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
