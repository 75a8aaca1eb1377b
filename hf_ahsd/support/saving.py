"""Writes files so that none of the user's is replaced, and a failure leaves the old ones whole."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from filelock import FileLock

_STAGING = ".hf-ahsd-saving-"

#: Whether an existing file is one that the command wrote, and so may write again.
IsOurs = Callable[[Path], bool]
#: Pieces of text, or a function that writes to the path that it is given.
Content = Iterable[str] | Callable[[Path], object]


def cache_folder() -> Path:
    """The folder for what can be worked out again."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(os.environ.get("HF_AHSD_CACHE") or Path(home, "hf_ahsd"))


def check_replaceable(path: Path, is_ours: IsOurs) -> None:
    if not path.exists():
        return
    if not path.is_file():
        raise ValueError(f"{path} is a folder or a device. Choose another place for the output.")
    if path.stat().st_size and not is_ours(path):
        raise ValueError(
            f"{path} has been edited, or was not written by this command. Move it away, or choose "
            "another place for the output."
        )
    if not os.access(path, os.W_OK):
        raise ValueError(f"{path} is read-only.")


def save_files(contents: Mapping[Path, Content], is_ours: IsOurs, like: Path | None = None) -> None:
    """No file is replaced until all are on the disk.

    A link is followed. A file keeps its permissions, and a new one takes those of `like`.
    """
    for path in contents:
        check_replaceable(path, is_ours)
    with contextlib.ExitStack() as held:
        staged = {}
        for path, content in contents.items():
            final = path.resolve()
            with naming(path):
                staged[final] = held.enter_context(staging_folder(final.parent)) / "file"
                _write(staged[final], content, final if final.exists() else like)
        for final, file in staged.items():
            with naming(final):
                file.replace(final)


@contextlib.contextmanager
def staging_folder(parent: Path) -> Iterator[Path]:
    """A hidden folder for files that are not whole yet. Those of killed runs are removed first."""
    parent.mkdir(parents=True, exist_ok=True)
    for lock in parent.glob(f"{_STAGING}*.lock"):
        with contextlib.suppress(OSError), _held_until_removed(lock.with_suffix(""), timeout=0):
            pass  # the lock was free, so its owner is dead
    folder = parent / f"{_STAGING}{secrets.token_hex(8)}"
    with _held_until_removed(folder, timeout=-1):
        folder.mkdir()
        yield folder


@contextlib.contextmanager
def _held_until_removed(folder: Path, timeout: float) -> Iterator[None]:
    """Raises TimeoutError if another holds it."""
    lock = FileLock(f"{folder}.lock", timeout)
    lock.acquire()
    try:
        yield
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        lock.release()
        Path(lock.lock_file).unlink(missing_ok=True)


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """The error of a full disk names no file."""
    try:
        yield
    except OSError as error:
        raise OSError(
            error.errno, f"{path} cannot be written: {error.strerror or error}"
        ) from error


def _write(path: Path, content: Content, like: Path | None) -> None:
    if like is not None and like.exists():
        path.touch(0o600, exist_ok=False)
        with contextlib.suppress(OSError, AttributeError):  # only its members may set a group
            os.chown(path, -1, like.stat().st_gid)
        shutil.copymode(like, path)
    with path.open("a", encoding="utf-8", newline="") as file:
        if callable(content):
            content(path)
        else:
            file.writelines(content)
        file.flush()
        os.fsync(file.fileno())
