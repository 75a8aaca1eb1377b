"""What a user passes as `quantization_config`, and what a quantized folder says about itself."""

import operator
from collections.abc import Sequence
from typing import Any, ClassVar

from transformers.utils.quantization_config import QuantizationConfigMixin

from hf_ahsd.support.aliases import Json

FORMAT_VERSION = 1
METHOD_PREFIX = "hf_ahsd_"
_REQUIRES = "the Python package hf_ahsd, which must be imported before this model is loaded"


class _Config(QuantizationConfigMixin):
    precision: ClassVar[str]
    #: Those of a saved model's matrices, whose bytes are padded. Older folders do not list them.
    shapes: Sequence[list[int]] = ()

    def __init__(self) -> None:
        self.quant_method = METHOD_PREFIX + self.precision
        self.format_version = FORMAT_VERSION
        #: How many quantized tensors a saved model has, so that a missing one is noticed.
        self.tensors = 0

    @classmethod
    def from_dict(cls, content: Json, **_: object) -> "_Config":
        if (version := content.get("format_version")) != FORMAT_VERSION:
            raise ValueError(
                f"This {cls.precision} model has format version {version}, and this hf_ahsd reads "
                f"version {FORMAT_VERSION}. Upgrade hf_ahsd."
            )
        config = cls()
        config.tensors = content.get("tensors", 0)
        config.shapes = content.get("shapes", ())
        return config

    def to_dict(self) -> Json:
        """The config as it is saved, without the calibration text, which may be private."""
        kept = ("quant_method", "format_version", "tensors", "shapes")
        return {name: getattr(self, name) for name in kept} | {"requires": _REQUIRES}


class Int8Config(_Config):
    """Pass it to `from_pretrained` as `quantization_config=`, to load a model in int8 on a CPU."""

    precision = "int8"


class Int4Config(_Config):
    """Pass it to `from_pretrained` as `quantization_config=`, to load a model in int4 on a CPU.

    The weights are fitted to sample text, which takes minutes the first time. The model writes
    that text itself, with this `seed`. `calibration` gives it texts to start from, as token ids.
    """

    precision = "int4"

    def __init__(self, calibration: Sequence[Sequence[int]] = (), seed: int = 0) -> None:
        super().__init__()
        if type(seed) is not int:
            raise ValueError(f"seed must be a whole number, not {seed!r}.")
        try:
            self.calibration = [list(map(operator.index, text)) for text in calibration]
        except TypeError as error:
            raise ValueError(
                "calibration takes a list of token ids for each text, such as "
                "tokenizer(texts)['input_ids']."
            ) from error
        self.seed = seed


class ImportedConfig(_Config):
    """Of a model from another library's quantized checkpoint, in four-bit blocks and int8."""

    precision = "imported"


#: The precisions that can be asked for, and then all that a folder can have.
CONFIGS: dict[str, type[_Config]] = {"int8": Int8Config, "int4": Int4Config}
SAVED_CONFIGS = CONFIGS | {"imported": ImportedConfig}


def saved_precision(config: Any) -> str | None:
    """The precision of the folder that a config comes from, if hf_ahsd quantized it."""
    method = (getattr(config, "quantization_config", None) or {}).get("quant_method", "")
    return method.removeprefix(METHOD_PREFIX) if method.startswith(METHOD_PREFIX) else None
