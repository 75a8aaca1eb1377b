"""On the `custom_generate=` route, Whisper's own `generate` runs before and after AHSD."""

import contextvars
import traceback
import warnings
from dataclasses import dataclass
from typing import Any

from transformers.generation.utils import GenerateEncoderDecoderOutput

from hf_ahsd.hf.planning.settings import generation_setting
from hf_ahsd.stats import AHSDStats

_SETTING = "begin_suppress_tokens"
_LOST_SETTING = (
    f"With `custom_generate=` and a draft, Whisper in this transformers hides the call's own "
    f"`{_SETTING}` from AHSD, which uses the model's. `hf_ahsd.enable` has no such limit."
)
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
    if (given := _users_arguments(model)) is None:
        warnings.warn(_LOST_SETTING, stacklevel=2)
    return arguments | {_SETTING: generation_setting(model, given or {}, _SETTING)}


def _users_arguments(model: Any) -> dict[str, Any] | None:
    """Whisper has overwritten the setting by now. Only the decorator around it still has it."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__") == "transformers.utils.deprecation":
            (owner, *positional), named = frame.f_locals["args"], frame.f_locals["kwargs"]
            if owner is model and _is_whispers(frame.f_locals["func"]):
                return dict(zip(("inputs", "generation_config"), positional, strict=False)) | named
    return None


def _is_whispers(function: Any) -> bool:
    return bool(function.__qualname__ == "WhisperGenerationMixin.generate")


def keep_statistics(output: Any, stats: AHSDStats) -> Any:
    _latest_stats.set(stats)
    return WhisperOutput(**output) if type(output) is GenerateEncoderDecoderOutput else output
