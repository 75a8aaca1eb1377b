"""Finds the GGUF files that a name stands for, on this machine or on the Hub."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub

_MAGIC = b"GGUF"
_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_USUAL_TYPE = "Q4_K_M"
#: Files beside a model that hold its vision tower, a draft head or calibration data.
_COMPANIONS = re.compile(
    r"(^|[-_./])(mmproj|imatrix\.gguf$)|(^|/)(mtp|eagle3|dflash)-", re.IGNORECASE
)


def gguf_files(name: str, **hub_options: Any) -> list[Path]:
    """All the parts of a GGUF model, downloaded if need be. Any other model has none.

    The name is a file, `OWNER/NAME/FILE.gguf`, or a folder or a repository with perhaps `:TYPE`.
    """
    path = Path(name)
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(_MAGIC)) != _MAGIC:
                raise ValueError(f"{name} is no GGUF file. Any other model is named by its folder.")
        return [_existing(path.with_name(each)) for each in _parts(path.name)]
    if path.suffix.lower() == ".gguf" and not path.is_dir():
        if path.is_absolute() or len(path.parts) < 3 or path.parent.exists():
            raise ValueError(f"There is no file {name}. For one on the Hub, write OWNER/NAME:TYPE.")
        return _download("/".join(path.parts[:2]), "/".join(path.parts[2:]), hub_options)

    tagged = None if path.exists() else re.fullmatch(r"(.+):([\w.-]+)", name)
    place, tag = tagged.groups() if tagged else (name, None)
    if (folder := Path(place)).is_dir():
        if tag is None and ((folder / "config.json").exists() or not _listed(folder)):
            return []
        return gguf_files(str(folder / _choose(place, _listed(folder), tag)))
    if tag is None and not place.lower().endswith("gguf"):
        return []
    repository = re.sub(r"^(hf|huggingface)\.co/", "", place)  # as Ollama writes it
    return _download(repository, _choose(place, _on_hub(repository, hub_options), tag), hub_options)


def _parts(file: str) -> list[str]:
    if (part := _PART.search(file)) is None:
        return [file]
    return [_PART.sub(f"-{at:05}-of-{part[1]}", file) for at in range(1, int(part[1]) + 1)]


def _existing(part: Path) -> Path:
    if not part.is_file():
        raise ValueError(f"The model is split into several files, and {part} is missing.")
    return part


def _listed(folder: Path) -> list[str]:
    return [file.relative_to(folder).as_posix() for file in folder.rglob("*.gguf")]


def _on_hub(repository: str, options: dict[str, Any]) -> list[str]:
    """The repository's files. With no network, those of them that are on this machine."""
    revision, failure = options.get("revision"), None
    if not options.get("local_files_only"):
        try:
            token = options.get("token")
            return huggingface_hub.list_repo_files(repository, revision=revision, token=token)
        except Exception as error:  # each HTTP library has exceptions of its own
            failure = error
    try:
        cached: dict[str, Any] = {"revision": revision, "cache_dir": options.get("cache_dir")}
        folder = huggingface_hub.snapshot_download(repository, local_files_only=True, **cached)
    except OSError as error:
        cause = failure or "It may not be downloaded."
        raise OSError(f"{repository} is not on this machine. {cause}") from error
    return _listed(Path(folder))


def _choose(place: str, files: Sequence[str], tag: str | None) -> str:
    models = [x for x in files if x.lower().endswith(".gguf") and not _COMPANIONS.search(x)]
    models = sorted({_parts(each)[0] for each in models})
    ending = re.compile(rf"(^|[-_./]){re.escape(tag or _USUAL_TYPE)}\.gguf$", re.IGNORECASE)
    matching = [each for each in models if ending.search(_PART.sub("", each))]
    # Q4_K_M means that very type, and not UD-Q4_K_M beside it.
    plain = [each for each in matching if "-UD-" not in each.upper()] or matching
    if len(chosen := plain or models * (tag is None)) != 1:
        raise ValueError(
            f"{place} has {len(plain) or 'no'} GGUF models of the type {tag or _USUAL_TYPE}. "
            f"Name a type or a file. It has {', '.join(models) or 'none at all'}."
        )
    return chosen[0]


def _download(repository: str, file: str, options: dict[str, Any]) -> list[Path]:
    return [Path(huggingface_hub.hf_hub_download(repository, x, **options)) for x in _parts(file)]
