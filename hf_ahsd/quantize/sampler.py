"""The function with which a model writes the text that int4 is fitted to.

It decodes with the engine, which stands above this package. transformers builds our quantizer
with no room for an argument, so `import hf_ahsd` registers the function here.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

#: It takes a model, the texts to go on from by their seeds, and the number of tokens to add.
#: It gives each seed with the new tokens.
Sampler = Callable[[Any, Mapping[int, list[int]], int], Iterator[tuple[int, list[int]]]]

_loaders: list[Callable[[], Sampler]] = []


def register_sampler(load: Callable[[], Sampler]) -> None:
    _loaders.append(load)


def registered_sampler() -> Sampler:
    return _loaders[-1]()
