"""Adaptive Hybrid Speculative Decoding, for `custom_generate=`.

The modules of the hf_ahsd package follow this loader as text, so that there is one file to fetch.
They import one another from here, whether or not the package is installed too.
"""

import builtins
import sys
from types import ModuleType
from typing import Any

SOURCES: dict[str, str] = {}
_loaded: dict[str, ModuleType] = {}


def load(name: str) -> Any:
    if name not in _loaded:
        module = ModuleType(f"{__name__}.{name}")
        sys.modules[module.__name__] = module  # where dataclasses and pickles look for it
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}
        exec(compile(SOURCES[name][1:], f"hf_ahsd.{name}", "exec"), vars(module))
        _loaded[name] = module
    return _loaded[name]


def _import(name: str, *arguments: Any) -> Any:
    package, _, module = name.partition(".")
    return load(module) if package == "hf_ahsd" else builtins.__import__(name, *arguments)
