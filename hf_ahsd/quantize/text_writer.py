"""The function with which a model writes the text that int4 is fitted to.

It decodes with the engine, which stands above this package. transformers builds our quantizer
with no room for an argument, so `import hf_ahsd` registers the function here.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # importing hf_ahsd loads neither
    from torch import Tensor
    from transformers import PreTrainedModel

    from hf_ahsd.quantize.configs import Int4Config

#: It takes a model, a config and a number of rows, and gives [rows, length] token ids.
TextWriter = Callable[["PreTrainedModel", "Int4Config", int], "Tensor"]

_loaders: list[Callable[[], TextWriter]] = []


def register_text_writer(load: Callable[[], TextWriter]) -> None:
    _loaders.append(load)


def text_writer() -> TextWriter:
    return _loaders[-1]()
