"""Registers int8 and int4 with transformers, without importing it before the user does."""

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn

_THEIRS, _OURS = "transformers.quantizers.auto", "hf_ahsd.quantize.quantizer"


def register_quantizers() -> None:
    if _THEIRS in sys.modules:
        importlib.import_module(_OURS)
    else:
        sys.meta_path.insert(0, _AfterImport())


def mark_as_quantized(model: "nn.Module", precision: str, source_files: Sequence[object]) -> None:
    """Let a model that was packed in memory be saved as one that was loaded quantized."""
    # Not before, or an exported folder's copy of the package would register our formats again.
    importlib.import_module(_OURS).attach_quantizer(model, precision, source_files)


class _AfterImport:
    """An import hook that imports our quantizer right after transformers' table of them."""

    _is_searching = False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != _THEIRS or self._is_searching:
            return None
        self._is_searching = True  # the search asks this hook again
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        execute = spec.loader.exec_module

        def execute_and_register(module: "nn.Module") -> None:
            execute(module)
            importlib.import_module(_OURS)

        spec.loader.exec_module = execute_and_register
        return spec
