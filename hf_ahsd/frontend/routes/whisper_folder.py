"""On the `custom_generate=` route, Whisper's own `generate` runs before and after AHSD."""

import contextvars
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedModel
from transformers.generation.utils import GenerateEncoderDecoderOutput

from hf_ahsd.frontend.planning.settings import generation_setting
from hf_ahsd.stats import AHSDStats
from hf_ahsd.support.aliases import Keywords

_SETTING = "begin_suppress_tokens"
_latest_stats = contextvars.ContextVar[AHSDStats | None]("latest_stats", default=None)


@dataclass
class WhisperOutput(GenerateEncoderDecoderOutput):
    """Whisper takes an output apart, and builds a new one of the same class."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.ahsd_stats = _latest_stats.get()


def undo_assisted_set_up(model: PreTrainedModel, arguments: Keywords) -> Keywords:
    """Undoes what Whisper does on seeing a draft: it marks its config, and drops a rule."""
    if (config := getattr(arguments.get("assistant_model"), "generation_config", None)) is not None:
        vars(config).pop("force_unique_generate_call", None)
    if "assistant_model" not in arguments:
        return arguments
    return arguments | {_SETTING: generation_setting(model, _users_arguments(model), _SETTING)}


def _users_arguments(model: PreTrainedModel) -> Keywords:
    """Whisper has overwritten the setting by now. Only the decorator around it still has it."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__") == "transformers.utils.deprecation":
            (owner, *positional), named = frame.f_locals["args"], frame.f_locals["kwargs"]
            if owner is model and _is_whispers(frame.f_locals["func"]):
                return dict(zip(("inputs", "generation_config"), positional, strict=False)) | named
    raise ValueError(
        f"With `custom_generate=` and a draft, Whisper hides the call's `{_SETTING}` from AHSD. "
        "Use `hf_ahsd.enable` instead."
    )


def _is_whispers(function: Callable[..., object]) -> bool:
    return bool(function.__qualname__ == "WhisperGenerationMixin.generate")


def keep_statistics(output: Any, stats: AHSDStats) -> Any:
    _latest_stats.set(stats)
    return WhisperOutput(**output) if type(output) is GenerateEncoderDecoderOutput else output
