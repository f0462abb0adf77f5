"""Atomic output: validate every target path, write temporary files, and rename them on success.

The temporary files are in a hidden, locked directory next to their targets. That makes the rename
atomic, and lets a later run distinguish a killed process's files from a running one's.
"""

import errno
import json
import os
import re
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from sensorpca.store.files.manifest import (
    Manifest,
    OutputType,
    compute_checksum,
    find_overwrite_error,
    get_manifest_path,
)
from sensorpca.store.lock import is_locked, lock_directory
from sensorpca.util.errors import UserError

_TEMPORARY_PREFIX = ".sensorpca-draft-"
_LOCK_GRACE_SECONDS = 60
_DESCRIPTOR_PATTERN = re.compile(r"/(?:dev|proc/\d+)/fd/(\d+)")
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_STOP_SIGNALS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]


class AtomicWriter:
    """The output files of one run. Created by `write_atomically`."""

    def __init__(self, inputs: Iterable[Path | None], cleanup: ExitStack) -> None:
        self._inputs = {
            _get_file_identity(path): path for path in inputs if path and path.is_file()
        }
        self._cleanup = cleanup
        self._output_types: dict[Path, OutputType] = {}
        self._validated_versions: dict[Path, tuple[int, ...]] = {}  # existing files, when validated
        self._temporary_directories: dict[Path, Path] = {}
        self._temporary_paths: dict[Path, Path] = {}
        self._sources: dict[Path, str] = {}
        self._obsolete_paths: list[Path] = []
        self._created_directories: set[Path] = set()

    def add_targets(self, targets: Mapping[Path, OutputType]) -> None:
        """Register output paths with their types. Raises UserError if one cannot be written."""
        for path, output_type in targets.items():
            if self._output_types.get(path) != output_type:
                self._validate_target(path, output_type)
                if not is_stream(path) and _resolve_path(path) in map(
                    _resolve_path, self._output_types
                ):
                    raise UserError(f"{path} is given for two outputs: choose another name")
                self._output_types[path] = output_type
        for path in targets:
            if not is_stream(path):
                self.get_temporary_directory(_resolve_path(path).parent)

    def set_source(self, path: Path, source: str) -> None:
        """Set the source id for the manifest of `path`."""
        self._sources[path] = source

    def mark_obsolete(self, paths: Iterable[Path], output_type: OutputType) -> None:
        """Delete `paths` on commit, if sensorpca wrote them and this run does not replace them."""
        for path in paths:
            if (
                path.is_file()
                and path.stat().st_size
                and not find_overwrite_error(_resolve_path(path), output_type)
            ):
                self._reject_input_path(path)
                self._validated_versions[path] = _get_file_version(path)
                self._obsolete_paths.append(path)

    def lock_directory(self, directory: Path) -> None:
        """Lock `directory` against other runs and daemons until after the commit."""
        self.get_temporary_directory(directory)
        if _resolve_path(directory) in self._created_directories:
            self._cleanup.callback(_remove_unused_lock, directory)
        self._cleanup.enter_context(lock_directory(directory))

    def open_file(self, path: Path) -> BinaryIO:
        """Open the temporary file of a registered `path`. A pipe or device is opened directly."""
        if not is_stream(path):
            return self.get_temporary_path(path).open("wb")
        if hasattr(signal, "siginterrupt"):
            # Polars sets SA_RESTART on SIGINT, so Ctrl-C would not interrupt a blocked open().
            signal.siginterrupt(signal.SIGINT, True)
        if (descriptor := _find_descriptor(path)) is not None:
            return os.fdopen(os.dup(descriptor), "wb")  # reopening would lose the shell's O_APPEND
        return path.open("wb")

    def get_temporary_path(self, path: Path) -> Path:
        """Return the temporary path of `path`, for writers such as SQLite that need a file name."""
        real_path = _resolve_path(path)
        return self._temporary_paths.setdefault(
            path, self.get_temporary_directory(real_path.parent) / real_path.name
        )

    def get_temporary_directory(self, directory: Path) -> Path:
        """Return a temporary directory in `directory`, which is removed on success or failure."""
        if (directory := _resolve_path(directory)) not in self._temporary_directories:
            self._created_directories |= {directory} if not directory.exists() else set()
            try:
                self._temporary_directories[directory] = self._cleanup.enter_context(
                    _create_temporary_directory(directory)
                )
            except OSError as error:
                raise UserError(f"cannot write in {directory}: {error.strerror}") from None
        return self._temporary_directories[directory]

    def _commit(self) -> None:
        """Rename the temporary files, after every step that is slow or needs disk space."""
        manifest_renames, file_renames = [], []
        for path, temporary_path in self._temporary_paths.items():
            real_path = _resolve_path(path)
            output_type = self._output_types[path]
            self._validate_target(path, output_type)  # the target may have been created or modified
            existing = [real_path] if real_path.is_file() else []
            if output_type.code is not None:
                checksums = sorted({compute_checksum(file) for file in (temporary_path, *existing)})
                manifest = Manifest(output_type.code, checksums, self._sources.get(path))
                get_manifest_path(temporary_path).write_text(json.dumps(manifest._asdict()) + "\n")
                _finalize_file(get_manifest_path(temporary_path), target=real_path)
                manifest_renames.append(
                    (get_manifest_path(temporary_path), get_manifest_path(real_path))
                )
            _finalize_file(temporary_path, target=real_path)
            file_renames.append((temporary_path, real_path))
        obsolete_paths = [
            path
            for path in self._obsolete_paths
            if path not in self._temporary_paths
            and path.exists()
            and _get_file_version(path) == self._validated_versions[path]
        ]
        with _defer_signals([signal.SIGINT, *_STOP_SIGNALS], lambda: None):
            for temporary_path, real_path in (*manifest_renames, *file_renames):
                temporary_path.replace(real_path)
            for path in obsolete_paths:
                path.unlink()
                get_manifest_path(path).unlink(missing_ok=True)

    def _validate_target(self, path: Path, output_type: OutputType) -> None:
        if path.is_dir():
            raise UserError(f"{path} is a folder, where a file is to be written: choose another")
        if not path.is_file() or self._validated_versions.get(path) == _get_file_version(path):
            return
        self._reject_input_path(path)
        if is_stream(path):
            return
        version = _get_file_version(path)
        if reason := find_overwrite_error(_resolve_path(path), output_type) or (
            not os.access(path, os.W_OK) and "it is read-only"
        ):
            raise UserError(
                f"{path} would be overwritten, but {reason}:"
                " move or delete it, or choose another place for the output"
            )
        self._validated_versions[path] = version

    def _reject_input_path(self, path: Path) -> None:
        if input_path := self._inputs.get(_get_file_identity(path)):
            description = "an input" if input_path == path else f"the input {input_path}"
            raise UserError(
                f"{path} would be overwritten, but it is {description}:"
                " choose another place for the output"
            )


@contextmanager
def write_atomically(
    targets: Mapping[Path, OutputType], inputs: Iterable[Path | None] = ()
) -> Iterator[AtomicWriter]:
    """Validate `targets` on entry, and replace them if the block exits without an exception.

    Enter before any expensive work. No file in `inputs` may be overwritten.
    """

    def raise_exit() -> None:
        raise SystemExit(1)

    fatal_signals = [
        number for number in _STOP_SIGNALS if signal.getsignal(number) == signal.SIG_DFL
    ]
    with _defer_signals(fatal_signals, raise_exit), ExitStack() as cleanup:
        outputs = AtomicWriter(inputs, cleanup)
        try:
            outputs.add_targets(targets)
            yield outputs
            outputs._commit()
        except Exception as error:
            # Polars raises its own exception types, with the strerror text but no errno.
            causes = [
                message for message in map(os.strerror, _DISK_FULL_ERRNOS) if message in str(error)
            ]
            if not (outputs._output_types and causes):
                raise
            common_path = os.path.commonpath(map(_resolve_path, outputs._output_types))
            raise UserError(
                f"{causes[0]} while making {common_path}. Earlier results are as they were"
            ) from None


def is_stream(path: Path) -> bool:
    """Whether `path` is a pipe, a device or an inherited file descriptor."""
    return _find_descriptor(path) is not None or (path.exists() and not path.is_file())


def is_stdout(path: Path) -> bool:
    return _find_descriptor(path) == 1


def _find_descriptor(path: Path) -> int | None:
    """Return the file descriptor that a path such as /dev/stdout or /dev/fd/3 refers to."""
    visited = set()
    while (path := _resolve_path(path.parent) / path.name) not in visited:
        visited.add(path)
        if match := _DESCRIPTOR_PATTERN.fullmatch(str(path)):
            return int(match[1])
        if not path.is_symlink():
            return None
        path = path.parent / path.readlink()
    raise UserError(f"{path} is a link that leads back to itself")


@contextmanager
def _create_temporary_directory(directory: Path) -> Iterator[Path]:
    created_directories = [
        ancestor for ancestor in (directory, *directory.parents) if not ancestor.exists()
    ]
    directory.mkdir(parents=True, exist_ok=True)
    _remove_orphaned_directories(directory)
    temporary_directory = Path(tempfile.mkdtemp(prefix=_TEMPORARY_PREFIX, dir=directory))
    try:
        with lock_directory(temporary_directory):
            (temporary_directory / "files").mkdir()
            yield temporary_directory / "files"
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)
        with suppress(OSError):  # they are empty only after a failed run
            for ancestor in created_directories:
                ancestor.rmdir()


def _remove_unused_lock(directory: Path) -> None:
    """Delete the lock file if it is the only file, so that a failed run leaves no directory."""
    remaining_paths = [
        path for path in directory.iterdir() if not path.name.startswith(_TEMPORARY_PREFIX)
    ]
    if (
        len(remaining_paths) == 1
        and remaining_paths[0].suffix == ".lock"
        and not is_locked(directory)
    ):
        remaining_paths[0].unlink(missing_ok=True)


def _remove_orphaned_directories(directory: Path) -> None:
    """Remove the temporary directories of killed processes."""
    for candidate in directory.glob(f"{_TEMPORARY_PREFIX}*"):
        with suppress(OSError):  # owned by another user, or already removed
            age_seconds = time.time() - candidate.stat().st_mtime
            was_locked = (candidate / "files").exists() or age_seconds > _LOCK_GRACE_SECONDS
            if was_locked and is_locked(candidate) is False:
                shutil.rmtree(candidate)


def _finalize_file(temporary_path: Path, target: Path) -> None:
    """Sync a temporary file to disk, and copy the owner and permissions of an existing `target`."""
    with temporary_path.open("ab") as file:
        os.fsync(file.fileno())
    if target.is_file():
        target_status = target.stat()
        for user_id in (-1, target_status.st_uid) if hasattr(os, "chown") else ():
            with suppress(OSError):  # only root may change the owner
                os.chown(temporary_path, user_id, target_status.st_gid)
        with suppress(OSError):  # some network drives have no permissions
            shutil.copymode(target, temporary_path)


@contextmanager
def _defer_signals(signals: list[signal.Signals], on_signal: Callable[[], None]) -> Iterator[None]:
    """Defer `signals` until the block exits. The first one received calls `on_signal` at once."""
    received: list[int] = []

    def handle_signal(number: int, _: object) -> None:
        received.append(number)
        if len(received) == 1:
            on_signal()

    is_main_thread = threading.current_thread() is threading.main_thread()
    previous_handlers = {
        number: signal.signal(number, handle_signal) for number in signals if is_main_thread
    }
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])


def _resolve_path(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _get_file_identity(path: Path) -> tuple[int, int]:
    """Return the device and inode, which are the same for every link to a file."""
    status = path.stat()
    return status.st_dev, status.st_ino


def _get_file_version(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
