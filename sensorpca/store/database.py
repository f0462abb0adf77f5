"""The SQLite file in a state or output directory. Imports little, so that `status` starts fast."""

import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Literal

from sensorpca.util.errors import UserError

FILE_NAME = "sensorpca.db"
FORMAT_VERSION = 4
_APPLICATION_ID = int.from_bytes(b"SPCA")
_MAX_WAL_BYTES = 16 << 20
_MAX_INTEGRITY_CHECK_BYTES = 512 << 20
_CORRUPTION_ADVICE = (
    "It is left as it is: put a backup in its place, or move it away to start afresh."
)

Owner = Literal["run", "replay", "fit"]

_SCHEMA = f"""
BEGIN;
CREATE TABLE meta (key TEXT PRIMARY KEY, json TEXT NOT NULL);
CREATE TABLE journal (id INTEGER PRIMARY KEY AUTOINCREMENT, arrival INTEGER NOT NULL,
                      listening INTEGER NOT NULL, messages BLOB NOT NULL);
CREATE TABLE checkpoint (part INTEGER PRIMARY KEY, piece INTEGER NOT NULL, data BLOB NOT NULL);
CREATE TABLE results (area TEXT, start INTEGER, data BLOB NOT NULL, PRIMARY KEY (area, start));
CREATE TABLE channel_lists (id INTEGER PRIMARY KEY, json TEXT NOT NULL UNIQUE);
CREATE TABLE filled (area TEXT, start INTEGER, channel_list INTEGER NOT NULL, data BLOB NOT NULL,
                     PRIMARY KEY (area, start));
CREATE TABLE hourly (area TEXT, start INTEGER, channel_list INTEGER NOT NULL, data BLOB NOT NULL,
                     PRIMARY KEY (area, start));
CREATE TABLE bases (area TEXT, number INTEGER, since INTEGER NOT NULL, components INTEGER NOT NULL,
                    data BLOB NOT NULL, PRIMARY KEY (area, number));
CREATE TABLE events (id INTEGER PRIMARY KEY, area TEXT NOT NULL, incident TEXT NOT NULL,
                     state TEXT NOT NULL, time INTEGER NOT NULL, data BLOB NOT NULL);
CREATE TABLE outbox (id INTEGER PRIMARY KEY AUTOINCREMENT, topic TEXT NOT NULL,
                     payload BLOB NOT NULL, retain INTEGER NOT NULL);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
"""
_CHANNEL_TABLE_COLUMNS = (
    "area TEXT, start INTEGER, channel_list INTEGER NOT NULL, data BLOB NOT NULL,"
    " PRIMARY KEY (area, start)"
)
# Tables that a store of an older format may lack.
_ADDED_TABLES = {
    "notices": "incident TEXT PRIMARY KEY, is_critical INTEGER NOT NULL, raised INTEGER NOT NULL,"
    " ended INTEGER NOT NULL, ended_at INTEGER, record TEXT NOT NULL, ending TEXT",
    "daily": "area TEXT, start INTEGER, data BLOB NOT NULL, PRIMARY KEY (area, start)",
    "availability": _CHANNEL_TABLE_COLUMNS,
    "forecasts": _CHANNEL_TABLE_COLUMNS,
    "accepted": "id INTEGER PRIMARY KEY, area TEXT NOT NULL, time INTEGER NOT NULL,"
    " data BLOB NOT NULL",
    "readings": _CHANNEL_TABLE_COLUMNS,
    "late_readings": "area TEXT, start INTEGER, received INTEGER NOT NULL, data BLOB NOT NULL,"
    " PRIMARY KEY (area, start)",
    "clock_steps": "entry INTEGER PRIMARY KEY, step INTEGER NOT NULL",
}


class Database:
    """A connection whose writes accumulate in one transaction until `commit`."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self.execute = connection.execute
        self.commit = connection.commit
        self.rollback = connection.rollback

    def get(self, key: str, default: Any = None) -> Any:
        row = self.execute("SELECT json FROM meta WHERE key = ?", (key,)).fetchone()
        return json.loads(row[0]) if row else default

    @property
    def format_version(self) -> int:
        return int(self.execute("PRAGMA user_version").fetchone()[0])

    def get_size_bytes(self) -> int:
        query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        return int(self.execute(query).fetchone()[0])

    def get_file_identity(self) -> tuple[str, int]:
        """Return the path and inode, which distinguish the file from a copy of it."""
        path = self.execute("SELECT file FROM pragma_database_list").fetchone()[0]
        return path, Path(path).stat().st_ino

    def put(self, key: str, value: object) -> None:
        self.execute("REPLACE INTO meta VALUES (?, ?)", (key, json.dumps(value)))


class StorageFullError(UserError):
    """A write failed because of a full disk or an I/O error. Committed data is intact."""


@contextmanager
def open_for_writing(path: Path, owner: Owner | None) -> Iterator[Database]:
    """Open the store at `path`. If `owner` is given, create a missing one and verify its owner."""
    if owner and not path.exists():
        _create_store(path, owner)
    with _connect(path, "rw") as connection:
        database = Database(connection)
        _check_format(connection, path)
        if owner and (stored_owner := database.get("owner")) != owner:
            raise UserError(
                f"{path.parent} belongs to `sensorpca {stored_owner}`: choose another folder"
            )
        # FULL makes a commit survive power loss, as acknowledging a message requires.
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute(f"PRAGMA journal_size_limit = {_MAX_WAL_BYTES}")
        _create_missing_tables(connection, "main" if owner else "temp")
        yield database


@contextmanager
def open_for_reading(directory: Path) -> Iterator[Database]:
    """Open a read-only snapshot, which is isolated from a daemon's concurrent writes."""
    path = find_store_path(directory).resolve()
    # Readers of a write-ahead log share a -shm index file, which a daemon deletes on exit. A user
    # without write access cannot create it, or would create one that the daemon cannot open.
    is_writable = all(os.access(required_path, os.W_OK) for required_path in (path, path.parent))
    is_shared = is_writable or _append_suffix(path, "-shm").exists()
    with _connect(path, "ro") if is_shared else _connect_unshared(path) as connection:
        connection.execute("PRAGMA temp_store = MEMORY")
        connection.execute("BEGIN")
        _check_format(connection, path)
        _create_missing_tables(connection, "temp")
        yield Database(connection)


def find_store_path(directory: Path) -> Path:
    path = directory if directory.is_file() else directory / FILE_NAME
    if not path.is_file():
        raise UserError(f"{directory} is not a daemon's state or a replay's output: no {FILE_NAME}")
    return path


def check_integrity(database: Database) -> None:
    """Run SQLite's quick_check, unless the file is so large that it would delay a restart."""
    if database.get_size_bytes() <= _MAX_INTEGRITY_CHECK_BYTES:
        (result,) = database.execute("PRAGMA quick_check(1)").fetchone()
        if result != "ok":
            raise sqlite3.DatabaseError(result.splitlines()[-1])


def copy_store(source: Database, path: Path) -> None:
    """Copy `source` to `path` with SQLite's backup API, which permits concurrent writes."""
    with _connect(path, "rwc") as copy:
        source.execute("SELECT 1").connection.backup(copy)


def remove_wal_files(path: Path) -> None:
    """Delete the -wal and -shm files of a deleted store, which would corrupt a new one."""
    for suffix in ("-wal", "-shm"):
        _append_suffix(path, suffix).unlink(missing_ok=True)


def _create_store(path: Path, owner: Owner) -> None:
    with _create_atomically(path) as connection:
        connection.executescript(_SCHEMA)
        _create_missing_tables(connection, "main")
        Database(connection).put("owner", owner)
        connection.commit()
        if owner == "run":
            connection.execute("PRAGMA journal_mode = WAL")  # permits concurrent readers


def _create_missing_tables(connection: sqlite3.Connection, schema: Literal["main", "temp"]) -> None:
    """Create the missing tables. In `temp` they let an older store be read without modification."""
    existing_tables = {name for (name,) in connection.execute("SELECT name FROM sqlite_master")}
    for name, columns in _ADDED_TABLES.items():
        if name not in existing_tables:
            connection.execute(f"CREATE TABLE {schema}.{name} ({columns})")


@contextmanager
def _create_atomically(path: Path) -> Iterator[sqlite3.Connection]:
    """Create a database atomically, so that an incomplete store is always a corrupt one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{path.name}.draft")
    temporary_path.unlink(missing_ok=True)
    try:
        with _connect(temporary_path, "rwc") as connection:
            yield connection
        remove_wal_files(path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _append_suffix(path: Path, suffix: str) -> Path:
    return path.with_name(path.name + suffix)


@contextmanager
def _connect_unshared(path: Path) -> Iterator[sqlite3.Connection]:
    """Read a store that no process has open, without locking or creating any file."""
    initial_mtime = path.stat().st_mtime_ns
    # In exclusive mode SQLite keeps the log's index in memory; `immutable` ignores the log.
    options = "&vfs=unix-none" if _append_suffix(path, "-wal").exists() else "&immutable=1"
    try:
        with _connect(path, "ro" + options) as connection:
            connection.execute("PRAGMA locking_mode = EXCLUSIVE")
            yield connection
    finally:
        if path.stat().st_mtime_ns != initial_mtime:
            raise UserError(f"{path} was changed while it was being read: try again")


@contextmanager
def _connect(path: Path, mode: str) -> Iterator[sqlite3.Connection]:
    try:
        uri = f"{path.resolve().as_uri()}?mode={mode}"
        with closing(sqlite3.connect(uri, uri=True, timeout=30)) as connection:
            # On macOS a plain fsync leaves the data in the drive's cache.
            connection.execute("PRAGMA fullfsync = ON")
            yield connection
    except sqlite3.IntegrityError, sqlite3.ProgrammingError:
        raise
    except sqlite3.OperationalError as error:
        if getattr(error, "sqlite_errorcode", 0) & 255 in (
            sqlite3.SQLITE_FULL,
            sqlite3.SQLITE_IOERR,
        ):
            raise StorageFullError(f"cannot write {path}: {error}; is the disk full?") from error
        raise UserError(f"cannot use {path}: {error}") from error
    except sqlite3.DatabaseError as error:
        raise UserError(f"{path} is damaged: {error}. {_CORRUPTION_ADVICE}") from error


def _check_format(connection: sqlite3.Connection, path: Path) -> None:
    if connection.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
        raise UserError(f"{path} is damaged, or no sensorpca store. {_CORRUPTION_ADVICE}")
    if (version := connection.execute("PRAGMA user_version").fetchone()[0]) > FORMAT_VERSION:
        raise UserError(
            f"{path} was written by a newer sensorpca, in format {version}; this one reads up to"
            f" format {FORMAT_VERSION}. It is left as it is: upgrade sensorpca to use it"
        )
