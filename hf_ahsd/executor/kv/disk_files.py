"""The files of the prefix cache on disk, version 1.

A `.states` file holds the raw bytes of 128 positions, or of one recurrent state. A `.text` file is
a JSON object with a text's tokens and the list of its `.states` files. It is written last, so a
text that can be seen is whole. A file's name begins with the binding, which stands for the model
and the salt, and goes on with the XXH3-128 hash of its own bytes.
"""

import json
import os
import re
import stat
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hf_ahsd.executor.kv.cache import Segment
from hf_ahsd.kernels.products import mapped_zeros
from hf_ahsd.support.hashing import bytes_of_tensor, content_hash

TEXT, STATES = ".text", ".states"
_FOLDER = "prefixes-v1"
_UNFINISHED = "unfinished-"
_OUR_NAME = re.compile(rf"[0-9a-f]{{32}}-[0-9a-f]{{32}}({TEXT}|{STATES})|{_UNFINISHED}\w+")


class StoredTensor(NamedTuple):
    name: str
    dtype: str
    shape: list[int]
    device: str


class StoredSegment(NamedTuple):
    file: str
    size: int
    tensors: list[StoredTensor]

    @classmethod
    def of(cls, segment: Segment, binding: str) -> "StoredSegment":
        digest = content_hash(map(bytes_of_tensor, segment.values()))
        tensors = [
            StoredTensor(name, str(x.dtype).removeprefix("torch."), list(x.shape), str(x.device))
            for name, x in segment.items()
        ]
        return cls(f"{binding}-{digest}{STATES}", sum(x.nbytes for x in segment.values()), tensors)


@dataclass(frozen=True)
class StoredText:
    tokens: list[int]
    #: So that a file which was renamed is not taken for another model's.
    binding: str
    #: As in a `Snapshot`.
    shortest: int
    first_feature: int
    states: dict[int, StoredSegment]
    checkpoints: dict[int, StoredSegment]

    @property
    def files(self) -> dict[str, int]:
        """Its `.states` files, with their sizes."""
        return {x.file: x.size for x in (*self.states.values(), *self.checkpoints.values())}

    def encoded(self) -> bytes:
        return json.dumps(vars(self), separators=(",", ":")).encode()

    def cut_to(self, length: int) -> "StoredText":
        """`length` ends a segment."""
        return replace(
            self,
            tokens=self.tokens[:length],
            states={at: each for at, each in self.states.items() if at < length},
            checkpoints={at: each for at, each in self.checkpoints.items() if at <= length},
        )

    def covers(self, other: "StoredText") -> bool:
        """Whether every row that can start from the other can start from this one."""
        return (
            other.binding == self.binding
            and other.tokens == self.tokens[: len(other.tokens)]
            and self.shortest <= other.shortest
            and self.checkpoints.keys() >= other.checkpoints.keys()
        )


class PrefixFolder:
    """Readers raise `OSError` for a file that is gone, and delete one that is damaged."""

    def __init__(self, parent: Path) -> None:
        """The files get a folder of their own, so that nothing else in `parent` is ever touched."""
        self.path = parent / _FOLDER
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        found = self.path.lstat()
        if stat.S_ISLNK(found.st_mode) or (os.name == "posix" and found.st_uid != os.getuid()):
            raise ValueError(
                f"{self.path} is a link, or another user's. The prefix cache holds your prompts, "
                "so it needs a folder of your own."
            )
        self.path.chmod(0o700)

    def names(self) -> list[str]:
        return [each.name for each in self.path.iterdir() if _OUR_NAME.fullmatch(each.name)]

    def read_text(self, name: str) -> StoredText:
        content = (self.path / name).read_bytes()
        self._check(name, [content])
        fields = json.loads(content)
        for kind in ("states", "checkpoints"):
            fields[kind] = {
                int(at): StoredSegment(file, size, [StoredTensor(*each) for each in tensors])
                for at, (file, size, tensors) in fields[kind].items()
            }
        return StoredText(**fields)

    def read_segment(self, stored: StoredSegment) -> Segment:
        tensors = [mapped_zeros(x.shape, getattr(torch, x.dtype)) for x in stored.tensors]
        with (self.path / stored.file).open("rb") as file:
            for tensor in tensors:
                file.readinto(bytes_of_tensor(tensor).data)
        self._check(stored.file, map(bytes_of_tensor, tensors))
        return {x.name: each.to(x.device) for x, each in zip(stored.tensors, tensors, strict=True)}

    def write_text(self, text: StoredText) -> str:
        content = text.encoded()
        self._write(name := f"{text.binding}-{content_hash([content])}{TEXT}", [content])
        return name

    def write_segment(self, name: str, tensors: Iterable[Tensor]) -> None:
        self._write(name, map(bytes_of_tensor, tensors))

    def remove(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)

    def _check(self, name: str, content: Iterable[bytes | np.ndarray]) -> None:
        if not Path(name).stem.endswith(content_hash(content)):
            self.remove(name)  # or a writer would take it for whole
            raise OSError(f"{name} is damaged.")

    def _write(self, name: str, content: Iterable[bytes | np.ndarray]) -> None:
        descriptor, unfinished = tempfile.mkstemp(prefix=_UNFINISHED, dir=self.path)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.writelines(x if isinstance(x, bytes) else x.data for x in content)
            Path(unfinished).replace(self.path / name)
        finally:
            Path(unfinished).unlink(missing_ok=True)
