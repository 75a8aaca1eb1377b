"""A JSON Lines file that is written as a run goes, survives a kill, and has several writers."""

import contextlib
import datetime
import glob
import json
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from filelock import FileLock, Timeout

from hf_ahsd.support.saving import check_replaceable, naming, save_files

Entry = dict[str, Any]

_VERSION = 2
_ENTRY_OPENING = b'{"index": '
_LONGEST_FAILED_PROMPT = 100_000
_LONGEST_WAIT_FOR_A_PEER = datetime.timedelta(days=7)


class StoredRun(NamedTuple):
    version: int
    settings: dict[str, Any]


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
        state: PartialState,
        key: Callable[[Entry], int] = operator.itemgetter("index"),
    ) -> None:
        check_replaceable(path, lambda _: True)  # the header tells, once the lock is held
        self._path = path.resolve() if path.is_symlink() else path
        self._header_path = self._beside(".run.json")
        self._kind = kind
        self._state = state
        self._key = key
        part = self._beside(f".hf-ahsd-part-{state.process_index}")
        self._own_path = self._path if state.is_main_process else part
        self.entries: dict[int, Entry] = {}

    def stored_run(self) -> StoredRun | None:
        """The run that is to be resumed, as the first process sees it."""
        stored: StoredRun | None = gather_object([self._read_stored_run()])[0]
        return stored

    @contextlib.contextmanager
    def open(self, settings: Mapping[str, Any], assumed: Mapping[str, Any]) -> Iterator["Journal"]:
        """Take up what an earlier run left. On a clean exit, `path` has every entry in order.

        `assumed` are the earlier run's settings where its format did not record them.
        """
        self._path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self._own_path.with_name(f".{self._own_path.name}.hf-ahsd-lock"), timeout=0)
        try:
            lock.acquire()
        except Timeout as error:
            raise ValueError(f"Another run is writing to {self._path}.") from error
        try:
            if stored := self._read_stored_run():
                self._compare({**stored.settings, **assumed}, json.loads(json.dumps(settings)))
            self._merge()
            if self._state.is_local_main_process:
                header = {"format": self._kind, "version": _VERSION, "settings": settings}
                self._save(self._header_path, [json.dumps(header, indent=1), "\n"])
            if not self._own_path.exists():
                self._save(self._own_path, [])
            self._state.wait_for_everyone()  # no entry is written before its header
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
        """It replaces an earlier entry with the same key."""
        with naming(self._own_path), self._own_path.open("a", encoding="utf-8") as file:
            file.write(_line(entry))

    def _beside(self, suffix: str) -> Path:
        return self._path.with_name(self._path.name + suffix)

    def _save(self, path: Path, lines: Iterable[str]) -> None:
        save_files({path: lines}, is_ours=lambda _: True, like=self._path)

    def _parts(self) -> list[Path]:
        def numbered(suffix: str) -> list[Path]:
            found = self._path.parent.glob(f"{glob.escape(self._path.name)}{suffix}*")
            return [each for each in found if each.name.rpartition(suffix)[2].isdecimal()]

        parts = numbered(".hf-ahsd-part-")
        if self._header_path.exists() and self._read_header().version == 1:
            parts += filter(_is_part_of_version_1, numbered(".part-"))
        return parts

    def _read_stored_run(self) -> StoredRun | None:
        """Raises ValueError unless every file in the way is ours."""
        if any(path.exists() and path.stat().st_size for path in [self._path, *self._parts()]):
            return self._read_header()
        return None

    def _read_header(self) -> StoredRun:
        try:
            header = json.loads(self._header_path.read_bytes())
            if header["format"] != self._kind or type(header["settings"]) is not dict:
                raise ValueError("another command wrote it")
        except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
            raise ValueError(
                f"{self._path} or {self._header_path.name} exists, and the latter does not say "
                "that this command wrote it. Choose another --output."
            ) from error
        if (version := header.get("version")) not in range(1, _VERSION + 1):
            raise ValueError(f"{self._path} has format version {version}. Upgrade hf_ahsd.")
        return StoredRun(version, header["settings"])

    def _compare(self, old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
        changes = [
            f"the {name.removesuffix('_checksum')} has changed"
            if name == "data" or name.endswith("_checksum")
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
            self._save(self._path, map(_line, self.entries.values()))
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
                if not _is_torn(line, error):
                    raise ValueError(
                        f"Line {number} of {path} is damaged, or is not from this command. Delete "
                        "it to run its row again, or choose another --output."
                    ) from error


def _check_entry(entry: Entry) -> None:
    is_whole = entry["error"] is not None or "tokens" in entry or "outputs" in entry
    if not (is_whole and all(isinstance(n, int) for n in (entry["index"], entry.get("sample", 0)))):
        raise ValueError("a field is missing")


def _is_torn(line: bytes, error: Exception) -> bool:
    """Whether it is the start of an entry, as a kill leaves one. A power cut may add zeros."""
    opens_an_entry = _ENTRY_OPENING.startswith(line.rstrip(b"\0")[: len(_ENTRY_OPENING)])
    is_json = not isinstance(error, json.JSONDecodeError | UnicodeDecodeError)
    return opens_an_entry and not is_json and not line.endswith(b"\n")


def _is_part_of_version_1(path: Path) -> bool:
    """Those had names that users give to files too, so only their content tells."""
    if not path.is_file() or path.with_name(f"{path.name}.run.json").exists():
        return False
    try:
        writers = {entry.get("process") for entry in _read_entries(path)}
    except ValueError:
        return False
    return writers - {None} == {int(path.name.rpartition("-")[2])}
