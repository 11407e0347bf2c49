"""Writing a file so that it is whole or absent, and keeping a folder to one writer."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from .errors import UserError

LOCK, PARTIAL = ".lock", ".partial"
_LONGEST_WAIT = 600  # seconds


class Busy(UserError):
    """Another process holds the folder."""


def write_whole(path: Path, content: bytes | Iterable[bytes | memoryview]) -> None:
    """Replace `path` in one step. After a crash or an error it holds the old content or the new."""
    partial = path.with_name(path.name + PARTIAL)
    try:
        with partial.open("wb") as file:
            file.writelines([content] if isinstance(content, bytes) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def locked(folder: Path, wait: bool) -> Iterator[None]:
    """Make `folder` and hold it. The system lets go of it when a process dies."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / LOCK).acquire(_LONGEST_WAIT, blocking=wait)
    except Timeout:
        raise Busy(
            f"{folder} is in use by another process; if none is running, remove {folder / LOCK}"
        ) from None
    with held:
        yield
