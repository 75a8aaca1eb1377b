"""Writes the exported folder. It replaces only files that an export wrote and nobody changed."""

import hashlib
import json
import re
from importlib import resources
from pathlib import Path

from hf_ahsd import __version__
from hf_ahsd.cli.export.card import render_card
from hf_ahsd.config import Divergence
from hf_ahsd.evaluation.results.file import load_results
from hf_ahsd.support.saving import save_files

_MANIFEST = "hf_ahsd_export.json"
_HEADER = {"format": "hf-ahsd-export", "version": 1}
_REQUIREMENTS = "torch>=2.7\ntransformers>=5.27\n"
_ENTRY = "frontend.strategy.custom_generate.generate"
_OWN_IMPORT = re.compile(r"^from hf_ahsd\.([\w.]+) import ", re.MULTILINE)


def export(
    folder: Path, results: Path | None = None, repo_id: str | None = None, budget: Divergence = 0
) -> None:
    measured = load_results(results) if results else None
    card = render_card(repo_id or folder.resolve().name, measured, budget)
    code = {"generate.py": bundled_source(), "requirements.txt": _REQUIREMENTS}
    texts = {"README.md": card} | {f"custom_generate/{name}": code[name] for name in sorted(code)}
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file. Export to a folder.")

    ours, manifest_path = _unchanged_files(folder), folder / _MANIFEST
    digests = {name: _digest(text.encode()) for name, text in texts.items()}
    manifest = _HEADER | {"hf_ahsd": __version__, "files": digests}
    contents = {folder / name: [text] for name, text in texts.items()}
    contents[manifest_path] = [json.dumps(manifest, indent=1), "\n"]

    def is_ours(path: Path) -> bool:
        return path in {*ours, manifest_path} or _digest(path.read_bytes()) in digests.values()

    save_files(contents, is_ours)
    for outdated in ours - contents.keys():
        outdated.unlink()


def _unchanged_files(folder: Path) -> set[Path]:
    if not (path := folder / _MANIFEST).exists():
        return set()
    try:
        manifest = json.loads(path.read_bytes())
        if any(manifest[key] != value for key, value in _HEADER.items()):
            raise ValueError("another format or version")
        digests = dict(manifest["files"])
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or from a newer hf_ahsd: {error!r}.") from error
    # The folder is listed, and not the manifest, whose names could point anywhere.
    present = [*folder.glob("README.md"), *folder.glob("custom_generate/*.*")]
    return {
        file
        for file in present
        if file.is_file()
        and digests.get(file.relative_to(folder).as_posix()) == _digest(file.read_bytes())
    }


def _digest(content: bytes) -> str:
    # A checkout on Windows changes the line ends, which is no edit.
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()


def bundled_source() -> str:
    """The modules that `generate` needs, unchanged, in one file.

    transformers fetches each further file on its own, with a warning. After a download that was
    cut off, it never looks for the missing ones again.
    """
    package, sources, waiting = resources.files("hf_ahsd"), {}, [_ENTRY]
    while waiting:
        if (module := waiting.pop()) not in sources:
            file = package.joinpath(f"{module.replace('.', '/')}.py")
            sources[module] = file.read_text(encoding="utf-8")
            waiting += _OWN_IMPORT.findall(sources[module])
    listed = "".join(
        f"SOURCES[{name!r}] = r'''\n{sources[name]}'''\n\n" for name in sorted(sources)
    )
    loader = package.joinpath("cli/export/loader.py").read_text(encoding="utf-8")
    return f"{loader}\n\n{listed}generate = find_generate({_ENTRY!r})\n"
