"""The prefix cache on disk, which processes share. A failure there loses only cache."""

import contextlib
import hashlib
import json
import logging
import os
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from hf_ahsd.executor.kv.cache import SEGMENT_LENGTH, Segments, Snapshot, longest_start
from hf_ahsd.executor.kv.disk_files import TEXT, PrefixFolder, StoredSegment, StoredText
from hf_ahsd.support.arithmetic import round_up
from hf_ahsd.support.devices import working_on
from hf_ahsd.support.tokens import common_length

_MOST_TEXTS = 1024  # each is compared with every new prompt
_MOST_WAITING_BYTES = 2**30  # texts that end while so much waits for the disk are not stored
_LOCK_SECONDS = 60

_log = logging.getLogger("hf_ahsd")


class DiskMatch(NamedTuple):
    length: int = 0
    #: Where the tokens part from the last of the texts.
    parts_at: int = 0
    #: What `KVCache.assemble` takes, if there is a match.
    stored: tuple[Segments, int, int] | None = None


def binding_of(fingerprint: str, salt: str | None) -> str:
    return hashlib.sha256(json.dumps([fingerprint, salt]).encode()).hexdigest()[:32]


class DiskCache:
    """Readers take no lock. Writers take turns, in the background, and make room first."""

    def __init__(self, path: Path, most_bytes: int) -> None:
        self.most_bytes = most_bytes
        self._folder = PrefixFolder(path)
        #: A file never changes, so each is read once.
        self._known: dict[str, StoredText] = {}
        # Python waits for this thread as it exits.
        self._writer = ThreadPoolExecutor(1, "hf-ahsd-prefix-cache")
        self._waiting: dict[Future[None], int] = {}
        self._warnings: set[str] = set()

    def find(self, binding: str, tokens: Sequence[int], least: int) -> DiskMatch:
        """The longest prefix of the tokens that is stored. It is read if it has `least` tokens."""
        texts = {name: x for name, x in self._texts(binding).items() if x.binding == binding}
        common = {name: common_length(text.tokens, tokens) for name, text in texts.items()}
        usable = {
            name: longest_start(common[name], text.shortest, text.checkpoints)
            for name, text in texts.items()
        }
        parts_at = max(common.values(), default=0)
        for name in sorted(usable, key=usable.__getitem__, reverse=True):
            if usable[name] < least:
                break
            with contextlib.suppress(OSError):  # damaged, or dropped by another process just now
                stored = self._read(texts[name], usable[name])
                self._touch(name)
                return DiskMatch(usable[name], parts_at, stored)
        return DiskMatch(0, parts_at)

    def add(self, binding: str, tokens: list[int], snapshot: Snapshot) -> None:
        """Returns at once."""
        waiting = {each: size for each, size in list(self._waiting.items()) if not each.done()}
        if sum(waiting.values()) <= _MOST_WAITING_BYTES:
            with contextlib.suppress(RuntimeError):  # Python is exiting
                writing = self._writer.submit(self._store, binding, tokens, snapshot)
                waiting[writing] = sum(tensor.nbytes for tensor in snapshot.tensors)
        self._waiting = waiting

    def flush(self) -> None:
        """Wait until all that has been added is written."""
        wait(self._waiting)

    def _texts(self, binding: str = "") -> dict[str, StoredText]:
        names, texts = [], {}
        with contextlib.suppress(OSError):
            names = self._folder.names()
        for name in names:
            if name.startswith(binding) and name.endswith(TEXT):
                with contextlib.suppress(OSError):
                    texts[name] = self._known.get(name) or self._folder.read_text(name)
        present = set(names)
        self._known = {name: x for name, x in self._known.items() if name in present} | texts
        return texts

    def _read(self, text: StoredText, length: int) -> tuple[Segments, int, int]:
        read = self._folder.read_segment
        states = {at: read(each) for at, each in text.states.items() if at < length}
        checkpoints = {length: read(text.checkpoints[length])} if text.checkpoints else {}
        covered = min(round_up(length, SEGMENT_LENGTH), len(text.tokens))
        return Segments(states, checkpoints), covered, text.first_feature

    def _touch(self, name: str) -> None:
        with contextlib.suppress(OSError):  # a read-only disk still serves
            os.utime(self._folder.path / name, ns=(now := time.time_ns(), now))

    def _store(self, binding: str, tokens: list[int], snapshot: Snapshot) -> None:
        try:
            with contextlib.ExitStack() as held:
                if (device := snapshot.tensors[0].device).type != "cpu":
                    held.enter_context(working_on(device))
                segments = snapshot.segments()
                states, checkpoints = (
                    {at: StoredSegment.of(each, binding) for at, each in sorted(part.items())}
                    for part in segments
                )
                text = StoredText(
                    tokens, binding, snapshot.shortest, snapshot.first_feature, states, checkpoints
                )
                if (fitting := self._fitting(text)) is not None:
                    with FileLock(self._folder.path / "lock", _LOCK_SECONDS, mode=0o600):
                        self._write(fitting, segments)
        except (OSError, MemoryError) as error:
            self._warn_once(f"A text was not stored in {self._folder.path}: {error}")

    def _fitting(self, text: StoredText) -> StoredText | None:
        """Of a text that is too large, the start is still of use."""
        while _size(text) > self.most_bytes:
            self._warn_once(f"The {self.most_bytes} bytes for prefixes on disk cannot hold a text.")
            shorter = (len(text.tokens) - 1) // SEGMENT_LENGTH * SEGMENT_LENGTH
            if not longest_start(shorter, text.shortest, text.checkpoints):
                return None
            text = text.cut_to(shorter)
        return text

    def _write(self, new: StoredText, segments: Segments) -> None:
        """Under the lock, any file that no text names was left by a process that was killed."""
        texts, present = self._texts(), set(self._folder.names())
        whole = {name: text for name, text in texts.items() if text.files.keys() <= present}
        if covering := [name for name, text in whole.items() if text.covers(new)]:
            self._touch(covering[0])
            return
        kept = self._latest_that_fit({k: v for k, v in whole.items() if not new.covers(v)}, new)
        needed = {*kept, *new.files, *(file for name in kept for file in texts[name].files)}
        for name in sorted(present - needed, key=lambda name: name not in texts):
            self._folder.remove(name)
        for stored, part in zip((new.states, new.checkpoints), segments, strict=True):
            for at, each in stored.items():
                if each.file not in present:
                    self._folder.write_segment(each.file, part[at].values())
        self._touch(self._folder.write_text(new))

    def _latest_that_fit(self, texts: dict[str, StoredText], new: StoredText) -> list[str]:
        used = {name: (self._folder.path / name).stat() for name in texts}
        files, size = set(new.files), _size(new)
        kept: list[str] = []
        for name in sorted(used, key=lambda name: used[name].st_mtime_ns, reverse=True):
            own = texts[name].files
            size += used[name].st_size + sum(own[file] for file in own.keys() - files)
            if size > self.most_bytes or len(kept) + 1 >= _MOST_TEXTS:
                break
            kept.append(name)
            files |= own.keys()
        return kept

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            _log.warning(message)


def _size(text: StoredText) -> int:
    return len(text.encoded()) + sum(text.files.values())
