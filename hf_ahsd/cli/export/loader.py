"""Adaptive Hybrid Speculative Decoding, for `custom_generate=`.

Where the hf_ahsd package is installed, that does the work. For other places, its modules follow
this loader as text, so that there is one file to fetch.
"""

import builtins
import importlib.util
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

SOURCES: dict[str, str] = {}
_loaded: dict[str, ModuleType] = {}


def find_generate(entry: str) -> Callable[..., Any]:
    """The `generate` of the installed package, or else that of the module `entry` in this file."""
    package = importlib.util.find_spec("hf_ahsd")
    # Any folder of that name is found too, but has no origin.
    if package is None or package.origin is None:
        return load(entry).generate
    # `STRATEGY` is public, so this holds for whichever release is installed.
    strategy = Path(importlib.import_module("hf_ahsd").STRATEGY)
    return runpy.run_path(str(strategy / "custom_generate" / "generate.py"))["generate"]


def load(name: str) -> ModuleType:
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
