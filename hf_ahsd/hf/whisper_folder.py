"""On the `custom_generate=` route, Whisper's own `generate` runs before and after AHSD."""

import contextvars
from dataclasses import dataclass
from typing import Any

from transformers.generation.utils import GenerateEncoderDecoderOutput

from hf_ahsd.stats import AHSDStats

_latest_stats = contextvars.ContextVar[AHSDStats | None]("latest_stats", default=None)


@dataclass
class WhisperOutput(GenerateEncoderDecoderOutput):
    """Whisper takes an output apart, and builds a new one of the same class."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.ahsd_stats = _latest_stats.get()


def undo_assisted_set_up(model: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """On seeing a draft, Whisper marks its config, and drops a rule that plain decoding follows."""
    if (config := getattr(arguments.get("assistant_model"), "generation_config", None)) is not None:
        vars(config).pop("force_unique_generate_call", None)
    if "assistant_model" not in arguments:
        return arguments
    return arguments | {"begin_suppress_tokens": model.generation_config.begin_suppress_tokens}


def keep_statistics(output: Any, stats: AHSDStats) -> Any:
    _latest_stats.set(stats)
    return WhisperOutput(**output) if type(output) is GenerateEncoderDecoderOutput else output
