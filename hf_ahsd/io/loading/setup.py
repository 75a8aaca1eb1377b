"""The options that `generate`, `eval` and `calibrate` share, checked before any model loads."""

import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hf_ahsd.config import NO_DRAFT, PRECISIONS, SELF_DRAFT, AHSDConfig, check_count, check_number
from hf_ahsd.support.aliases import Arguments, Json, Keywords
from hf_ahsd.support.pretrained import find_file

_ONLY_FOR_LOADING = ("revision", "adapter", "device", "target_precision")


@dataclass(frozen=True, kw_only=True)
class Setup:
    """A new option defaults to None, so that runs which were begun without it resume."""

    #: Names, or loaded models and a loaded tokenizer.
    model: Any
    draft: Any = None
    tokenizer: Any = None
    adapter: str | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    dtype: str = "auto"
    target_precision: str | None = None
    device: str | None = None

    no_chat_template: bool = False
    system: str | None = None
    #: Each may also be JSON text, or the path of a JSON file.
    tools: Any = None
    chat_template_kwargs: Any = None

    max_new_tokens: int = 256
    stop: Sequence[str] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None

    @classmethod
    def from_options(cls, options: Arguments) -> "Setup":
        return cls(**{each.name: options[each.name] for each in dataclasses.fields(cls)})

    def __post_init__(self) -> None:
        paths = {k: os.fspath(v) for k, v in vars(self).items() if isinstance(v, os.PathLike)}
        vars(self).update(paths)
        vars(self).update(
            draft=None if self.draft == NO_DRAFT else self.draft,
            stop=[self.stop] if isinstance(self.stop, str) else self.stop,
            tools=_read_json("tools", self.tools, list),
            chat_template_kwargs=_read_json(
                "chat-template-kwargs", self.chat_template_kwargs, dict
            ),
        )
        check_count("max_new_tokens", self.max_new_tokens)
        if not all(isinstance(each, str) and each for each in self.stop or ()):
            raise ValueError("--stop takes text that is not empty.")
        self._check_sampling()
        if self.target_precision not in (None, *PRECISIONS):
            choices = " or ".join(map(repr, PRECISIONS))
            raise ValueError(f"target_precision must be {choices}, not {self.target_precision!r}.")
        if self.draft == SELF_DRAFT and self.target_precision:
            raise ValueError("--draft self is an int8 copy, so a quantized target gains nothing.")
        if not isinstance(self.model, str):
            given = [name for name in _ONLY_FOR_LOADING if getattr(self, name)]
            if given := given + ["dtype"] * (self.dtype != "auto"):
                raise ValueError(f"`{given[0]}` is for loading, and the model is loaded already.")
            if not hasattr(self.model, "generate") or self.tokenizer is None:
                raise ValueError("model must be a name, or a loaded model with `tokenizer=`.")

    def _check_sampling(self) -> None:
        if self.temperature is not None:
            check_number("temperature", self.temperature)
            vars(self)["temperature"] = self.temperature or None  # 0 is greedy
        for name in ("top_p", "min_p"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), most=1)
        if self.repetition_penalty is not None:
            check_number("repetition_penalty", self.repetition_penalty)
            if self.repetition_penalty == 0:
                raise ValueError("repetition_penalty must be above 0. At 1 it changes nothing.")
        if self.top_k is not None:
            check_count("top_k", self.top_k, least=0)
        for name in ("top_p", "top_k", "min_p", "seed") if self.temperature is None else ():
            if getattr(self, name) is not None:
                raise ValueError(f"--{name.replace('_', '-')} needs --temperature above 0.")

    @property
    def sampling(self) -> Keywords:
        """The sampling options as `generate` takes them."""
        shares = ("temperature", "top_p", "min_p", "repetition_penalty")
        given = {
            name: float(value) for name in shares if (value := getattr(self, name)) is not None
        }
        cut = {} if self.top_k is None else {"top_k": self.top_k}
        return {**given, **cut, "do_sample": bool(self.temperature)}

    def described(self) -> Json:
        """What a resumed run must keep, as JSON."""
        settings = {name: _describe(value) for name, value in vars(self).items()}
        del settings["trust_remote_code"]
        return settings

    @property
    def tokenizer_source(self) -> tuple[str, str | None]:
        """The name and the revision to load it by. An adapter may bring its own."""
        source = self.tokenizer or self.model
        if self.tokenizer is None and self.adapter:
            if find_file(self.adapter, "tokenizer_config.json"):
                source = self.adapter
        return source, self.revision if source == self.model else None


def _describe(value: object) -> object:
    if isinstance(value, list | tuple):
        return [_describe(each) for each in value]
    if isinstance(value, AHSDConfig):
        return dataclasses.asdict(value)
    if isinstance(value, Mapping):
        return {name: _describe(each) for name, each in value.items()}
    if isinstance(value, os.PathLike):
        return Path(value).name
    if value is None or isinstance(value, str | int | float):
        return value
    names = (getattr(value, name, None) for name in ("name_or_path", "__name__", "name"))
    return next(filter(None, names), type(value).__name__)


def _read_json(option: str, value: object, kind: type) -> Any:
    try:
        if isinstance(value, str):
            is_inline = value.lstrip().startswith(("[", "{"))
            value = json.loads(value if is_inline else Path(value).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"--{option} takes JSON, or the path of a JSON file: {error}") from error
    if value is not None and not isinstance(value, kind):
        raise ValueError(f"--{option} takes a JSON {'array' if kind is list else 'object'}.")
    return value
