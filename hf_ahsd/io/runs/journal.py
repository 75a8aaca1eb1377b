"""A run's entries on disk. They survive a kill, have several writers, and are never dropped."""

import contextlib
import datetime
import functools
import glob
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from filelock import FileLock, Timeout

from hf_ahsd.io.runs.entries import (
    JSON_LINES,
    Entry,
    as_line,
    format_named_by,
    read_entries,
    write_entries,
)
from hf_ahsd.io.runs.keys import KEY, digest
from hf_ahsd.support.aliases import Json
from hf_ahsd.support.saving import Content, check_replaceable, naming, save_files

_VERSION = 3
_LONGEST_FAILED_PROMPT = 100_000
_LONGEST_WAIT_FOR_A_PEER = datetime.timedelta(days=7)


class StoredRun(NamedTuple):
    version: int
    settings: Json
    #: It stands for the settings in the key of each entry.
    settings_key: str
    file_format: str

    def key(self, *content: Any) -> str:
        return digest(self.settings_key, *content)


def join_processes(device: str | None) -> PartialState:
    """This process's place among those that `accelerate launch` or `torchrun` started."""
    # On CPUs, accelerate only forms a group if it is told that there is no accelerator.
    cpu = device == "cpu" or not torch.accelerator.is_available()
    return PartialState(cpu=cpu, timeout=_LONGEST_WAIT_FOR_A_PEER)


def shortened(prompt: object) -> Any:
    """A prompt cut down for the entry of a row that failed, perhaps through its size."""
    text = prompt if isinstance(prompt, str) else repr(prompt)
    return f"{text[:_LONGEST_FAILED_PROMPT]} ..." if len(text) > _LONGEST_FAILED_PROMPT else prompt


class Journal:
    """`path` has the entries for the present data. Files beside it have the rest, and the settings.

    Each process appends to a part of its own, or the first to `path` if that is plain text. Entries
    travel between processes through accelerate, so machines need not share a file system.
    """

    #: The run that is open.
    run: StoredRun

    def __init__(self, path: Path, kind: str, state: PartialState) -> None:
        check_replaceable(path, lambda _: True)  # the header tells, once the lock is held
        self._name = path
        self._path = path.resolve() if path.is_symlink() else path
        self._header_path = self._beside(".run.json")
        self._own_part = self._beside(f".hf-ahsd-part-{state.process_index}")
        self.unused_path = self._beside(".hf-ahsd-unused")
        self._kind = kind
        self._state = state
        #: Every finished entry by its key, and the failures of this run.
        self.entries: dict[str, Entry] = {}
        #: The finished entries of a format that had no keys, in their order.
        self.keyless: list[Entry] = []
        self.unused_count = 0

    def stored_run(self) -> StoredRun | None:
        """The run that is to be resumed, as the first process sees it."""
        stored: StoredRun | None = gather_object([self._read_stored_run()])[0]
        return stored

    @contextlib.contextmanager
    def open(
        self,
        settings: Mapping[str, Any],
        assumed: Mapping[str, Any],
        free: Collection[str],
        redo: bool,
    ) -> Iterator[None]:
        """Take up what earlier runs left. Nothing is written before `arrange`.

        `assumed` are their settings where their format did not record them. Those that are not
        `free` change the answers, so they may differ only with `redo`.
        """
        with self._locked():
            stored = self.stored_run()
            self.run = self._continued(
                stored, json.loads(json.dumps(settings)), assumed, free, redo
            )
            self.collect(keeps_failures=False)
            if self.keyless and stored and stored.version == _VERSION:
                raise ValueError(
                    f"{self._path} has lost its {KEY} column. Choose another --output."
                )
            if stored is None:  # no entry is written before its header
                self._save_header()
            yield

    def share_of(self, groups: Sequence[Any]) -> list[Any]:
        """This process's part of the work, dealt in turn, since files often sort their rows."""
        count = self._state.num_processes
        dealt = [group for first in range(count) for group in groups[first::count]]
        with self._state.split_between_processes(dealt) as share:
            return list(share)

    def add(self, entry: Entry) -> None:
        """Stores an entry, in place of an earlier one with the same key."""
        is_appendable = self._state.is_main_process and self.run.file_format == JSON_LINES
        if not (path := self._path if is_appendable else self._own_part).exists():
            self._save(path, [])
        with naming(path), path.open("a", encoding="utf-8") as file:
            file.write(as_line(entry))

    def collect(self, keeps_failures: bool = True) -> None:
        """Read what all processes have stored."""
        self._state.wait_for_everyone()
        found = []
        if self._state.is_local_main_process:
            found = read_entries(self.unused_path) + read_entries(self._path, self.run.file_format)
            found += [entry for part in self._parts() for entry in read_entries(part)]
        found = [each for each in gather_object(found) if keeps_failures or not each["error"]]
        self.entries = {each[KEY]: each for each in found if KEY in each}
        places = {(each["index"], each.get("sample", 0)): each for each in found if KEY not in each}
        self.keyless = [places[place] for place in sorted(places)]

    def arrange(self, rows: Sequence[Entry]) -> None:
        """Make these entries the content of `path`, and set all other finished ones aside."""
        state, used = self._state, {row[KEY] for row in rows}
        unused = [each for key, each in self.entries.items() if not (key in used or each["error"])]
        self.unused_count = len(unused)
        if state.is_main_process:
            # Entries move both ways, and each has to be in a file whenever a kill comes.
            if unused:
                leaving = [each for each in read_entries(self.unused_path) if each[KEY] in used]
                self._save(self.unused_path, map(as_line, leaving + unused))
            self._save(self._path, functools.partial(write_entries, rows, self.run.file_format))
            if not unused:
                self.unused_path.unlink(missing_ok=True)
            elif leaving:
                self._save(self.unused_path, map(as_line, unused))
        state.wait_for_everyone()  # parts go only once their entries are safe
        if state.is_local_main_process:
            for part in self._parts():
                part.unlink(missing_ok=True)
        self._save_header()

    def _continued(
        self,
        stored: StoredRun | None,
        settings: Json,
        assumed: Mapping[str, Any],
        free: Collection[str],
        redo: bool,
    ) -> StoredRun:
        binding = {name: value for name, value in settings.items() if name not in free}
        key = digest({name: value for name, value in binding.items() if value is not None})
        if stored is not None:
            if not (changes := _changes(stored.settings | dict(assumed), binding)):
                key = stored.settings_key
            elif not redo:
                raise ValueError(
                    f"{self._path} was written with other settings: {'; '.join(changes)}. Use the "
                    "same settings or another --output, or pass --redo to answer every row again."
                )
        file_format = stored.file_format if stored else format_named_by(self._name)
        return StoredRun(_VERSION, settings, key, file_format)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        own = self._path if self._state.is_main_process else self._own_part
        own.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(own.with_name(f".{own.name}.hf-ahsd-lock"), timeout=0)
        try:
            lock.acquire()
        except Timeout as error:
            raise ValueError(f"Another run is writing to {self._path}.") from error
        try:
            yield
        finally:
            lock.release()
            Path(lock.lock_file).unlink(missing_ok=True)

    def _beside(self, suffix: str) -> Path:
        return self._path.with_name(self._path.name + suffix)

    def _save(self, path: Path, content: Content) -> None:
        save_files({path: content}, is_ours=lambda _: True, like=self._path)

    def _save_header(self) -> None:
        if self._state.is_local_main_process:
            header = {"format": self._kind, **self.run._asdict()}
            self._save(self._header_path, [json.dumps(header, indent=1), "\n"])
        self._state.wait_for_everyone()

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
        paths = [self._path, self.unused_path, *self._parts()]
        if any(path.exists() and path.stat().st_size for path in paths):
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
        # Before version 3, a file of any name held plain JSON Lines.
        key = header.get("settings_key") or digest(header["settings"])
        return StoredRun(version, header["settings"], key, header.get("file_format", JSON_LINES))


def _changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return [
        f"the {name.removesuffix('_checksum')} has changed"
        if name.endswith("_checksum")
        else f"{name} was {old.get(name)!r}, not {value!r}"
        for name, value in new.items()
        if old.get(name) != value
    ]


def _is_part_of_version_1(path: Path) -> bool:
    """Whether it is a part of such a run.

    Users give files those names too, so the content tells.
    """
    if not path.is_file() or path.with_name(f"{path.name}.run.json").exists():
        return False
    try:
        writers = {entry.get("process") for entry in read_entries(path)}
    except ValueError:
        return False
    return writers - {None} == {int(path.name.rpartition("-")[2])}
