"""An exclusive writer lock per directory. The OS releases it when its process exits."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from sensorpca.util.errors import UserError

_LOCK_NAME = "sensorpca.lock"


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    directory.mkdir(parents=True, exist_ok=True)
    try:
        # The timeout outlasts the brief shared lock that `is_locked` takes.
        lock = FileLock(directory / _LOCK_NAME).acquire(timeout=1)
    except Timeout:
        raise UserError(f"another sensorpca is already running on {directory}") from None
    with lock:
        yield


def is_locked(directory: Path) -> bool | None:
    """Whether a process holds the lock, or None if the lock file is not accessible."""
    if not (directory / _LOCK_NAME).exists():
        return False
    try:
        _try_lock(directory / _LOCK_NAME)
    except Timeout, BlockingIOError:
        return True
    except OSError:
        return None
    return False


def _try_lock(path: Path) -> None:
    if sys.platform == "win32":
        with FileLock(path, blocking=False):
            return
    import fcntl

    # Call flock directly, since FileLock needs write access to the file.
    with path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
