"""Turns the modules that `generate` needs into flat siblings, which is all that the Hub loads."""

import re
from importlib import resources

_ENTRY = "strategy.custom_generate.generate"
_OWN_IMPORT = re.compile(r"^from hf_ahsd\.([\w.]+) import ", re.MULTILINE)


def flattened_sources() -> dict[str, str]:
    """Source code by file name. Only the imports differ from the package's."""
    sources: dict[str, str] = {}
    waiting = [_ENTRY]
    while waiting:
        module = waiting.pop()
        if (name := f"{_flat_name(module)}.py") not in sources:
            file = resources.files("hf_ahsd").joinpath(f"{module.replace('.', '/')}.py")
            source = file.read_text(encoding="utf-8")
            waiting += _OWN_IMPORT.findall(source)
            sources[name] = _OWN_IMPORT.sub(lambda at: f"from .{_flat_name(at[1])} import ", source)
    return sources


def _flat_name(module: str) -> str:
    return "generate" if module == _ENTRY else module.replace(".", "_")
