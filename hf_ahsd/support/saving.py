"""Writes files so that none of the user's is replaced, and a failure leaves the old ones whole."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

#: Whether an existing file is one that the command wrote, and so may write again.
IsOurs = Callable[[Path], bool]
#: Pieces of text, or a function that writes to the path that it is given.
Content = Iterable[str] | Callable[[Path], object]


def cache_folder() -> Path:
    """For what can be worked out again."""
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
    drafts: dict[Path, Path] = {}
    try:
        for path, content in contents.items():
            final = path.resolve()
            drafts[final] = final.with_name(f".hf-ahsd-draft-{secrets.token_hex(8)}")
            with naming(path):
                _write(drafts[final], content, final if final.exists() else like)
        for final, draft in drafts.items():
            with naming(final):
                draft.replace(final)
    finally:
        for draft in drafts.values():
            with contextlib.suppress(OSError):
                draft.unlink()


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
    path.parent.mkdir(parents=True, exist_ok=True)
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
