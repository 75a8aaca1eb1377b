"""A JSON Lines file that is written as a run goes, survives a kill, and has several writers."""

import contextlib
import datetime
import glob
import json
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from filelock import FileLock, Timeout

Entry = dict[str, Any]

_VERSION = 1
_LONGEST_FAILED_PROMPT = 100_000
_LONGEST_WAIT_FOR_A_PEER = datetime.timedelta(days=7)


def join_processes(device: str | None) -> PartialState:
    """This process's place among those that `accelerate launch` or `torchrun` started."""
    # On CPUs, accelerate only forms a group if it is told that there is no accelerator.
    cpu = device == "cpu" or not torch.accelerator.is_available()
    return PartialState(cpu=cpu, timeout=_LONGEST_WAIT_FOR_A_PEER)


def shortened(prompt: Any) -> Any:
    """For the entry of a row that failed, perhaps through its size."""
    text = prompt if isinstance(prompt, str) else repr(prompt)
    return f"{text[:_LONGEST_FAILED_PROMPT]} ..." if len(text) > _LONGEST_FAILED_PROMPT else prompt


class Journal:
    """Entries have a key, by default their "index". A file beside them holds their settings.

    The first process appends to `path` and each other to a part of its own. Entries travel between
    processes through accelerate, so machines need not share a file system.
    """

    def __init__(
        self,
        path: Path,
        kind: str,
        settings: Mapping[str, Any],
        state: PartialState,
        key: Callable[[Entry], int] = operator.itemgetter("index"),
    ) -> None:
        self._path = path = path.resolve() if path.is_symlink() else path
        self._key = key
        self._state = state
        self._header_path = path.with_name(f"{path.name}.run.json").resolve()
        self._header = {
            "format": kind,
            "version": _VERSION,
            "settings": json.loads(json.dumps(settings)),
        }
        part = path.with_name(f"{path.name}.part-{state.process_index}")
        self._own_path = path if state.is_main_process else part
        self.entries: dict[int, Entry] = {}

    @contextlib.contextmanager
    def open(self) -> Iterator["Journal"]:
        """Take up what an earlier run left. On a clean exit, `path` has every entry in order."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(_private(self._own_path, "lock"), timeout=0)
        try:
            lock.acquire()
        except Timeout as error:
            raise ValueError(f"Another run is writing to {self._path}.") from error
        try:
            self._check_header()
            self._merge()
            with self._own_path.open("a", encoding="utf-8") as self._file:
                yield self
            self._merge()
        finally:
            lock.release()
            Path(lock.lock_file).unlink(missing_ok=True)

    def share_of(self, groups: Sequence[Any]) -> list[Any]:
        """This process's part of the work, dealt in turn, since files often sort their rows."""
        count = self._state.num_processes
        dealt = [group for first in range(count) for group in groups[first::count]]
        with self._state.split_between_processes(dealt) as share:
            return list(share)

    def add(self, entry: Entry) -> None:
        self._file.write(_line(entry))
        self._file.flush()

    def _parts(self) -> list[Path]:
        return list(self._path.parent.glob(f"{glob.escape(self._path.name)}.part-*[0-9]"))

    def _check_header(self) -> None:
        if any(path.exists() and path.stat().st_size for path in [self._path, *self._parts()]):
            self._compare(self._read_header())
        elif self._header_path.exists():
            self._read_header()  # only one of ours may be replaced
        self._state.wait_for_everyone()
        if self._state.is_local_main_process:
            _replace(self._header_path, [json.dumps(self._header, indent=1) + "\n"], self._state)

    def _read_header(self) -> Entry:
        try:
            header: Entry = json.loads(self._header_path.read_bytes())
            if header["format"] != self._header["format"] or type(header["settings"]) is not dict:
                raise ValueError("another command wrote it")
        except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
            raise ValueError(
                f"{self._path} or {self._header_path.name} exists, and the latter does not say "
                "that this command wrote it. Choose another --output."
            ) from error
        if (version := header.get("version")) != _VERSION:
            raise ValueError(f"{self._path} has format version {version}. Upgrade hf_ahsd.")
        return header

    def _compare(self, header: Entry) -> None:
        old, new = header["settings"], self._header["settings"]
        changes = [
            "the data has changed"
            if name == "data"
            else f"{name} was {old.get(name)!r}, not {value!r}"
            for name, value in new.items()
            if old.get(name) != value
        ]
        if changes:
            raise ValueError(
                f"Cannot resume {self._path} with other settings: {'; '.join(changes)}. "
                "Use the same settings, or choose another --output."
            )

    def _merge(self) -> None:
        state = self._state
        state.wait_for_everyone()
        paths = [self._path, *self._parts()] if state.is_local_main_process else []
        found = gather_object([entry for path in paths for entry in _read_entries(path)])
        self.entries = dict(sorted({self._key(entry): entry for entry in found}.items()))
        if state.is_main_process:
            _replace(self._path, map(_line, self.entries.values()), state)
        state.wait_for_everyone()  # parts go only once their entries are safe
        if state.is_local_main_process:
            for part in self._parts():
                part.unlink(missing_ok=True)
        state.wait_for_everyone()


def _line(entry: Entry) -> str:
    return json.dumps(entry) + "\n"


def _read_entries(path: Path) -> Iterator[Entry]:
    if not path.exists():
        return
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                entry = json.loads(line) if line.strip() else None
                if entry is not None:
                    _check_entry(entry)
                    yield entry
            except (ValueError, KeyError, TypeError, RecursionError) as error:
                if line.endswith(b"\n"):  # a kill can only tear the last line, which is run again
                    raise ValueError(
                        f"Line {number} of {path} is damaged. Delete it to run its row again."
                    ) from error


def _check_entry(entry: Entry) -> None:
    is_whole = entry["error"] is not None or "tokens" in entry or "outputs" in entry
    if not (is_whole and all(isinstance(n, int) for n in (entry["index"], entry.get("sample", 0)))):
        raise ValueError("a field is missing")


def _private(path: Path, purpose: str) -> Path:
    """A name beside the path that no other program would use."""
    return path.with_name(f".{path.name}.hf-ahsd-{purpose}")


def _replace(path: Path, lines: Iterable[str], state: PartialState) -> None:
    draft = _private(path, f"draft-{state.process_index}")
    with draft.open("w", encoding="utf-8") as file:
        file.writelines(lines)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
